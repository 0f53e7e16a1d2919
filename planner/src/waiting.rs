//! The waiting pods in their order, each with all that limits where it can go.

use std::cmp::Reverse;

use ahash::{HashMap, HashSet};
use shardgate_core::dra::HoldSelector;
use shardgate_core::text::Interned;

use crate::Snapshot;
use crate::constraints::Constraints;
use crate::holds::Holds;
use crate::neighbours::{Census, Neighbours};
use crate::objects::{Demand, Need, Node, Pod, Unscheduled};
use crate::room::Rooms;
use crate::status::Doubt;
use crate::timers::Setbacks;

/// These bound the work that one tenant can cause: with claims, with pods for whole devices, and
/// with the constraints of either. Its other pods move up as these are placed.
const MAX_PER_NAMESPACE: usize = 200;
const MAX_BYTES_PER_NAMESPACE: usize = 1 << 20;

pub(crate) struct Waiting<'a> {
    pub(crate) pod: &'a Pod,
    pub(crate) unscheduled: &'a Unscheduled,
    /// Those of its claims that are ours, and not allocated.
    pub(crate) demands: Vec<&'a Demand>,
    /// Its own, and its volumes'.
    pub(crate) constraints: Constraints,
    pub(crate) doubt: Option<Doubt>,
    pub(crate) setbacks: Setbacks,
    censuses: Vec<Census<'a>>,
}

/// By priority and then by age, as the scheduler has them.
///
/// A slice counts only once the scheduler has failed to fit it into a reserved device. A pod for
/// whole devices counts at once, because the scheduler's first try may already preempt for it.
pub(crate) fn in_order<'a>(snapshot: &'a Snapshot, rooms: &Rooms<'_>) -> Vec<&'a Pod> {
    let mut pods = Vec::from_iter(snapshot.pods().filter(|pod| pod.unscheduled.is_some()));
    if pods.is_empty() {
        return pods;
    }
    let devices = rooms.iter().flat_map(|room| &room.node.devices);
    let resources = HashSet::<_>::from_iter(devices.map(|device| &device.resource));
    pods.retain(|pod| {
        if snapshot.claims_of(pod).any(|claim| claim.demand.is_some()) {
            pod.unscheduled.as_ref().is_some_and(|it| it.is_unschedulable)
        } else {
            resources.iter().any(|resource| pod.requests.get(resource) > 0)
        }
    });
    // A pod keeps the room that is held for it. Ages are in whole seconds, and in a tie the pod for
    // whole devices goes first.
    let with_holds = HashSet::<_>::from_iter(Holds::stored(rooms).map(|(_, hold)| &hold.pod));
    pods.sort_by_cached_key(|pod| {
        let has_no_hold = !with_holds.contains(&pod.uid);
        (Reverse(pod.priority), has_no_hold, pod.created, !pod.claims.is_empty())
    });
    let mut loads = HashMap::<_, Load>::default();
    pods.retain(|pod| loads.entry((&pod.namespace, pod.claims.is_empty())).or_default().add(pod));
    pods
}

/// What one plan has taken on for a namespace.
#[derive(Default)]
struct Load {
    count: usize,
    bytes: usize,
}

impl Load {
    /// Returns `false` if the pod must wait for a later plan.
    fn add(&mut self, pod: &Pod) -> bool {
        let bytes = self.bytes + pod.unscheduled.as_ref().map_or(0, |it| it.bytes);
        let fits = self.count < MAX_PER_NAMESPACE && bytes <= MAX_BYTES_PER_NAMESPACE;
        if fits {
            *self = Self { count: self.count + pod.claims.len().max(1), bytes };
        }
        fits
    }
}

impl<'a> Waiting<'a> {
    /// Returns `None` for a pod that cannot run anywhere, because a volume or claim of it is missing.
    pub(crate) fn new(
        snapshot: &'a Snapshot,
        neighbours: &Neighbours<'a>,
        pod: &'a Pod,
        setbacks: Setbacks,
    ) -> Option<Self> {
        let demands = snapshot.claims_of(pod).flat_map(|it| it.demand.as_deref()).collect();
        Self::alone(pod, demands)?.among(snapshot, neighbours, setbacks)
    }

    /// With no regard to its volumes or to other pods. Returns `None` unless the pod waits.
    pub(crate) fn alone(pod: &'a Pod, mut demands: Vec<&'a Demand>) -> Option<Self> {
        let unscheduled = pod.unscheduled.as_deref()?;
        // The largest has the fewest places, so a search that starts with it seldom goes back.
        demands.sort_by_key(|demand| Reverse(demand.needs[0].least_mib()));
        Some(Self {
            pod,
            unscheduled,
            demands,
            constraints: unscheduled.constraints.clone(),
            doubt: unscheduled.doubt,
            setbacks: Setbacks::default(),
            censuses: Vec::new(),
        })
    }

    /// Adds what the cluster's volumes and pods mean for it.
    pub(crate) fn among(
        self,
        snapshot: &'a Snapshot,
        neighbours: &Neighbours<'a>,
        setbacks: Setbacks,
    ) -> Option<Self> {
        let Self { pod, unscheduled, demands, mut constraints, mut doubt, .. } = self;
        if snapshot.claims_of(pod).count() < pod.claims.len() {
            return None;
        }
        for key in &unscheduled.volume_claims {
            let name = snapshot.volume_claims.get(key)?.volume.as_ref();
            let volume = name.and_then(|name| snapshot.volumes.get(name));
            if !volume.is_some_and(|it| it.nodes.iter().all(|nodes| constraints.narrow(nodes))) {
                doubt = Some(Doubt::Volume);
            }
        }
        if demands.len() < pod.claims.len() || demands.iter().any(|demand| demand.is_opaque()) {
            doubt = Some(Doubt::Claim);
        }
        if pod.rules.iter().any(|rule| !rule.is_exact) {
            doubt = Some(Doubt::Neighbours);
        }
        let rules = pod.rules.iter().filter(|rule| rule.is_exact);
        let censuses = rules.map(|rule| neighbours.census(pod, rule, &constraints)).collect();
        Some(Self { pod, unscheduled, demands, constraints, doubt, setbacks, censuses })
    }

    pub(crate) fn is_for_whole_devices(&self) -> bool {
        self.demands.is_empty()
    }

    /// Whether no scheduler has looked at it yet.
    pub(crate) fn is_untried(&self) -> bool {
        !self.unscheduled.is_unschedulable && self.unscheduled.nominated_node.is_none()
    }

    pub(crate) fn needs(&self) -> impl Iterator<Item = &'a Need> {
        self.demands.iter().flat_map(|demand| &demand.needs)
    }

    /// All claims of a pod have the same one.
    pub(crate) fn hold_selector(&self) -> Option<&'a HoldSelector> {
        self.demands.first()?.hold_selector()
    }

    /// Whether it should be apart from the other replicas, and so gets only a device that we hold.
    pub(crate) fn is_spread(&self) -> bool {
        self.hold_selector().is_some_and(|selector| selector.priority.is_none())
    }

    pub(crate) fn may_run_on(&self, node: &Node) -> bool {
        self.constraints.admit(node)
            && self.censuses.iter().all(|census| census.admits(node))
            && !self.was_refused(&node.name, None)
    }

    /// Takes it that a pod like this one now runs on the node.
    pub(crate) fn add_twin(&mut self, node: &'a Node) {
        self.censuses.iter_mut().for_each(|census| census.add_twin(node));
    }

    pub(crate) fn was_refused(&self, node: &Interned, device: Option<&Interned>) -> bool {
        let mut places = self.setbacks.refused.iter();
        places.any(|place| place.node == *node && place.device.as_ref() == device)
    }

    /// Whether there is no place for it where there is none for `other`.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.pod.is_like(other.pod) && self.demands == other.demands && other.setbacks.is_clear()
    }
}
