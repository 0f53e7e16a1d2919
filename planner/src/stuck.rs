//! Finds the pods that cannot start because of us or of their device, where a new pod could.
//!
//! One with a controller is deleted, so that it is replaced. Any other is told what to do.

use std::time::Duration;

use ahash::HashMap;
use shardgate_core::config::AdmissionMode;
use shardgate_core::pod::STUCK;
use shardgate_core::problem::Problem;
use shardgate_core::reservation::DeviceState;

use crate::objects::{Allocation, PluginMark, Pod};
use crate::room::Rooms;
use crate::timers::{Condition, Timers};
use crate::{Action, Notice, Plan, REMINDER, Snapshot};

/// A Job counts a deleted pod as failed, so a pod first gets time for a short fault to pass.
const STUCK_TIME: Duration = Duration::from_secs(30);
/// The plugin marks one pod a second, and a node can have 110.
const UNMARKED_TIME: Duration = Duration::from_secs(180);
/// Between two attempts to delete one pod.
const RETRY: Duration = Duration::from_secs(10);
/// So that one namespace's deletions do not delay the next plan.
const MAX_PER_NAMESPACE: usize = 16;

/// Why a pod cannot start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Impasse {
    GivenOutWhole,
    DeviceUnusable,
    RoomGivenTwice,
    PluginAway,
    TemplateCameLate,
    /// Its status lists only some of its claims.
    ClaimLost,
    /// Its percentage cannot be extended to a new size of device. It may still get one of the others.
    SizeMissing,
    /// The same, and none of the others is left.
    SizesGone,
}

pub(crate) fn find<'a>(snapshot: &'a Snapshot, rooms: &Rooms<'_>) -> Vec<(&'a Pod, Impasse)> {
    snapshot.pods().filter_map(|pod| Some((pod, impasse(snapshot, rooms, pod)?))).collect()
}

pub(crate) fn resolve<'a>(
    stuck: Vec<(&'a Pod, Impasse)>,
    timers: &mut Timers,
    plan: &mut Plan<'a>,
) {
    let mut replaced = HashMap::<_, usize>::default();
    for (pod, impasse) in stuck {
        let condition = Condition::Stuck(pod.uid.clone(), impasse);
        let wait = if impasse == Impasse::PluginAway { UNMARKED_TIME } else { STUCK_TIME };
        if pod.controller.is_none() || impasse == Impasse::SizeMissing {
            if timers.recurs(condition, wait, REMINDER) {
                plan.notices.push(Notice::Stuck(pod, impasse));
            }
        } else if timers.recurs(condition, wait, RETRY) {
            let count = replaced.entry(&pod.namespace).or_default();
            *count += 1;
            if *count <= MAX_PER_NAMESPACE {
                plan.actions.push(Action::Replace(pod.clone(), impasse));
            }
        }
    }
}

fn impasse(snapshot: &Snapshot, rooms: &Rooms<'_>, pod: &Pod) -> Option<Impasse> {
    let unstarted = pod.unstarted.as_ref()?;
    if unstarted.has_lost_claim {
        return Some(Impasse::ClaimLost);
    }
    if pod.node.is_some() {
        let mut allocations = snapshot.claims_of(pod).flat_map(|claim| &claim.allocations);
        return allocations.find_map(|allocation| on_device(rooms, allocation, unstarted.mark));
    }
    // The chart's policy refuses a claim from a template that the webhook has not copied.
    let is_refused = unstarted.unmade.iter().any(|key| snapshot.templates.get(key).is_some())
        && snapshot.rules_for(pod).is_some_and(|rules| rules.mode == AdmissionMode::Enforce);
    is_refused.then_some(Impasse::TemplateCameLate)
}

fn on_device(rooms: &Rooms<'_>, allocation: &Allocation, mark: PluginMark) -> Option<Impasse> {
    let node = rooms.get(&allocation.node);
    let found = node.and_then(|node| Some(&node.devices[node.position_of(&allocation.device)?]));
    let Some(room) = found else { return Some(Impasse::DeviceUnusable) };
    match mark {
        _ if room.device.has_failed => Some(Impasse::DeviceUnusable),
        // It may be pulling its image, and a cordon lets it run.
        PluginMark::Prepared => None,
        _ if !room.device.is_usable => Some(Impasse::DeviceUnusable),
        _ if room.device.state == DeviceState::Whole => Some(Impasse::GivenOutWhole),
        PluginMark::Unprepared if !room.used.fit_into(room.device) => Some(Impasse::RoomGivenTwice),
        PluginMark::Unprepared => None,
        PluginMark::None => Some(Impasse::PluginAway),
    }
}

impl Impasse {
    /// Its code is the reason of the Event.
    pub fn describe(self) -> Problem<&'static str> {
        let cause = format!("The pod waits, as {}", self.cause());
        Problem::new(STUCK, cause, "delete it, and create it again")
    }

    pub fn cause(self) -> &'static str {
        match self {
            Self::GivenOutWhole => "its device was given out whole just as the pod got a part",
            Self::DeviceUnusable => "its device has failed, or has been taken out of service",
            Self::RoomGivenTwice => "the scheduler gave its room to another pod too",
            Self::PluginAway => "Shardgate's plugin does not answer on its node",
            Self::TemplateCameLate => "its ResourceClaimTemplate was not there when it was created",
            Self::ClaimLost => "Kubernetes has lost track of one of its claims",
            Self::SizeMissing | Self::SizesGone => {
                "its percentage does not cover a size of device that has joined since it was created"
            }
        }
    }
}
