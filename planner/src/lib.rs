//! Decides which `dynamic` devices to reserve for slices, when to give them back, and which pods to
//! evict for a waiting one. It does no I/O and reads no clock.
//!
//! [`plan`] works out each node's `room`, and goes through the `queue` of waiting pods as the
//! scheduler would. That shows which devices are needed, which `holds` keep them, and who the
//! `victims` are. The `lifecycle` then says what that means for the reservations that exist. Pods
//! that are `stuck` get replaced, and claims that lack some of the devices' `sizes` get widened.
//!
//! Admission and the kubectl plugin ask the same code whether a pod would [`fit`].
//!
//! The planner only guesses what the scheduler will do. A wrong guess never gives a device out
//! twice: the scheduler counts the reservations, and the plugin publishes only their devices. So that
//! it costs no pod either, the planner evicts only for a pod whose every constraint it can judge.

mod capacity;
mod constraints;
mod cost;
mod explanations;
pub mod fit;
mod forecast;
mod holds;
mod idle;
mod lifecycle;
mod neighbours;
pub mod objects;
mod occupants;
mod placement;
mod preemption;
mod pursuit;
mod queue;
mod request;
mod room;
mod sizes;
mod status;
mod stuck;
#[cfg(test)]
mod tests;
mod timers;
mod turn;
mod unpinned;
mod victims;
mod waiting;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use shardgate_core::config::{Config, Namespace, ReclaimIdle, Rules};
use shardgate_core::hold::NodeHolds;
use shardgate_core::problem::Problem;
use shardgate_core::view::View;

pub use self::capacity::{Capacity, Pool};
use self::forecast::Forecast;
use self::holds::Holds;
use self::objects::{Budget, Claim, Node, Pod, Reservation, Volume, VolumeClaim};
pub use self::request::{NewReservation, shrunk};
use self::room::Rooms;
pub use self::sizes::Widening;
pub use self::status::{Doubt, Obstacle, Status};
pub use self::stuck::Impasse;
pub use self::timers::Timers;

/// A notice that still holds is repeated after this long, since an Event is kept for an hour.
const REMINDER: Duration = Duration::from_secs(3000);
/// A wait that ends sooner than this is not worth an Event.
const NOTICE_DELAY: Duration = Duration::from_secs(3);

/// The cluster at one moment.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub config: Arc<Config>,
    pub nodes: View<Box<Node>>,
    /// The labels of each.
    pub namespaces: View<BTreeMap<String, String>>,
    /// Those that have not ended and are no reservations, by UID.
    pub pods: View<Box<Pod>>,
    pub reservations: View<Box<Reservation>>,
    /// These four are by namespace and name.
    pub claims: View<Box<Claim>>,
    /// The hand-written ResourceClaimTemplates that ask for our devices.
    pub templates: View<()>,
    pub budgets: View<Budget>,
    pub volume_claims: View<VolumeClaim>,
    pub volumes: View<Volume>,
}

#[derive(Default)]
pub struct Plan<'a> {
    pub actions: Vec<Action>,
    pub notices: Vec<Notice<'a>>,
    /// The pods whose claims the scheduler has found no room for.
    pub waiting: Vec<&'a Pod>,
}

/// It has copies of its objects, so that the snapshot need not be kept while it is carried out.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Reserve(NewReservation),
    /// Gives up the processors and memory that it carried for a waiting pod.
    Shrink(Reservation),
    /// Asks the plugin to withdraw its device.
    Release(Reservation),
    /// Takes that back.
    Keep(Reservation),
    /// Without a grace period, since no claim depends on it.
    Delete(Reservation),
    /// Deletes a pod that cannot start, so that its controller makes another.
    Replace(Pod, Impasse),
    Widen(Widening),
    /// Replaces a node's holds, or removes them.
    Hold(Node, Option<NodeHolds>),
    Evict(Eviction),
}

/// The victims for one waiting pod. Unless all of them can go, none should.
#[derive(Clone, Debug, PartialEq)]
pub struct Eviction {
    pub waiting: Pod,
    pub victims: Vec<(Pod, Ground)>,
}

/// Why a victim may be evicted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ground {
    LowerPriority,
    Idle,
}

/// What a pod's author should be told.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice<'a> {
    Waiting(&'a Pod, Status),
    /// Why it fits no node. The code is the reason of the Event.
    Misfit(&'a Pod, Problem<&'static str>),
    /// It cannot start, and is not ours to replace.
    Stuck(&'a Pod, Impasse),
    /// It has been idle for half of this time.
    Idle(&'a Pod, ReclaimIdle),
}

/// `now` is the Unix time, and must never go back. Nothing is done until all of the snapshot is known.
pub fn plan<'a>(snapshot: &'a Snapshot, timers: &mut Timers, now: Duration) -> Plan<'a> {
    timers.start_pass(now, |uid| snapshot.pods.get(uid).is_some_and(|pod| pod.node.is_none()));
    let mut plan = Plan::default();
    if !snapshot.is_known() {
        return plan;
    }
    let unexplained = explanations::due_pods(snapshot, timers);
    let reclaimable = idle::reclaimable(snapshot, timers, &mut plan.notices);
    let is_quiet = reclaimable.is_empty() && snapshot.is_quiet();
    if is_quiet && unexplained.is_empty() {
        return plan;
    }
    let mut rooms = Rooms::new(snapshot);
    plan.notices.extend(explanations::give(snapshot, &rooms, unexplained, timers));
    if is_quiet {
        return plan;
    }
    lifecycle::note_failures(snapshot, timers);
    let waiting = waiting::in_order(snapshot, &rooms);
    let mut stuck = stuck::find(snapshot, &rooms);
    plan.actions.extend(sizes::widen(snapshot, &waiting, timers, &mut stuck));
    stuck::resolve(stuck, timers, &mut plan);
    let mut holds = Holds::new(&rooms, &waiting);
    let mut wanted = Vec::new();
    if !waiting.is_empty() {
        let forecast = Forecast::new(snapshot, &mut rooms, &mut holds, timers, &waiting);
        wanted = queue::serve(forecast, &waiting, reclaimable, &mut plan);
        plan.notices.retain(|notice| !explanations::is_beside_the_point(notice, timers));
    }
    plan.actions.extend(holds.into_actions(snapshot, &rooms, timers));
    plan.actions.extend(lifecycle::of_bound(snapshot, &rooms, timers));
    plan.actions.extend(lifecycle::of_pending(snapshot, wanted));
    plan.waiting.extend(waiting.into_iter().filter(|pod| !pod.claims.is_empty()));
    plan
}

impl Snapshot {
    pub fn reservations(&self) -> impl Iterator<Item = &Reservation> {
        self.reservations.iter().map(|(_, reservation)| &**reservation)
    }

    fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().map(|(_, pod)| &**pod)
    }

    /// Whether there is nothing to plan for.
    fn is_quiet(&self) -> bool {
        self.reservations().next().is_none()
            && self.claims.iter().all(|(_, claim)| !claim.is_ours())
            && self.templates.iter().next().is_none()
            && self.nodes.iter().all(|(_, node)| node.holds.is_none())
    }

    /// Namespaces that may not be listed have no labels, as in admission.
    fn is_known(&self) -> bool {
        !matches!(self.namespaces, View::Stale(_))
            && self.nodes.is_known()
            && self.pods.is_known()
            && self.reservations.is_known()
            && self.claims.is_known()
            && self.templates.is_known()
            && self.budgets.is_known()
            && self.volume_claims.is_known()
            && self.volumes.is_known()
    }

    fn claims_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Claim> {
        pod.claims.iter().filter_map(|key| self.claims.get(key)).map(|claim| &**claim)
    }

    /// Absent for an exempt namespace, and while the labels that pick its rules are unknown.
    fn rules_for(&self, pod: &Pod) -> Option<&Rules> {
        let admission = &self.config.admission;
        let labels = self.namespaces.get(&pod.namespace);
        if labels.is_none() && admission.selects_by_label() {
            return None;
        }
        admission.rules_in(Namespace { name: &pod.namespace, labels })
    }
}

impl Action {
    /// The values of [`name`](Self::name).
    pub const NAMES: [&'static str; 9] =
        ["reserve", "shrink", "release", "keep", "delete", "replace", "widen", "hold", "evict"];

    pub fn name(&self) -> &'static str {
        match self {
            Self::Reserve(_) => "reserve",
            Self::Shrink(_) => "shrink",
            Self::Release(_) => "release",
            Self::Keep(_) => "keep",
            Self::Delete(_) => "delete",
            Self::Replace(..) => "replace",
            Self::Widen(_) => "widen",
            Self::Hold(..) => "hold",
            Self::Evict(_) => "evict",
        }
    }
}
