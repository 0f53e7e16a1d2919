//! Finds a place for each waiting pod, in the scheduler's order: by priority, and then by age.
//!
//! Pods that wait for whole devices take their turn too, since a reservation outranks them and
//! would otherwise take what is theirs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::Snapshot;
use crate::constraints::Constraints;
use crate::cost::{Rivals, cost};
use crate::neighbours::{Census, Neighbours};
use crate::objects::{Claim, Node, Pod, Unscheduled};
use crate::request::{NewReservation, footprint};
use crate::room::{Access, DeviceRoom, NodeRoom, Placement, Rooms};
use crate::timers::{Condition, Place, Timers};
use crate::unpinned::Unpinned;

/// How long the scheduler gets to use a place, before we take it that it knows better.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);
/// Bounds the work that one tenant can cause, with slices and with whole devices. Its other pods
/// move up as these are placed.
const MAX_PER_NAMESPACE: usize = 200;

/// A waiting pod, with all that limits where it can go.
pub(crate) struct Waiting<'a> {
    pub(crate) pod: &'a Pod,
    unscheduled: &'a Unscheduled,
    /// Those that are ours, and not allocated. Without any, it waits for whole devices.
    pub(crate) claims: Vec<&'a Claim>,
    /// Its own, and its volumes'.
    pub(crate) constraints: Constraints,
    censuses: Vec<Census<'a>>,
    refused: BTreeSet<Place>,
}

struct Queue<'q, 'a> {
    rooms: &'q mut Rooms<'a>,
    timers: &'q mut Timers,
    neighbours: Neighbours<'a>,
    rivals: Rivals<'a>,
    pinned: Vec<NewReservation>,
    unpinned: Unpinned<'a>,
}

/// Counts the waiting pods into `rooms`. Returns the reservations that should be Pending.
pub(crate) fn serve<'a>(
    snapshot: &'a Snapshot,
    rooms: &mut Rooms<'a>,
    timers: &mut Timers,
) -> Vec<NewReservation> {
    let pods = in_order(snapshot, rooms);
    if pods.is_empty() {
        return Vec::new();
    }
    let neighbours = Neighbours::new(snapshot);
    let rivals = Rivals::among(pods.iter().map(|it| it.0).filter(|pod| !pod.claims.is_empty()));
    let unpinned = Unpinned::new(&snapshot.config);
    let mut queue = Queue { rooms, timers, neighbours, rivals, pinned: Vec::new(), unpinned };
    for (pod, unscheduled) in pods {
        let Some(waiting) = queue.waiting(snapshot, pod, unscheduled) else { continue };
        if waiting.claims.is_empty() {
            queue.serve_whole(&waiting);
        } else if !queue.timers.is_pod_paused(&pod.uid) {
            queue.serve_slice(&waiting);
        }
    }
    queue.pinned.into_iter().chain(queue.unpinned.into_reservations()).collect()
}

/// A slice counts only once the scheduler has failed to fit it into a reserved device. A pod for
/// whole devices counts at once, because the scheduler's first try may already preempt for it.
fn in_order<'a>(snapshot: &'a Snapshot, rooms: &Rooms<'_>) -> Vec<(&'a Pod, &'a Unscheduled)> {
    let devices = rooms.values().flat_map(|room| &room.node.devices);
    let resources = BTreeSet::from_iter(devices.map(|device| &*device.resource));
    let mut pods = Vec::new();
    for (_, pod) in snapshot.pods.iter() {
        let Some(unscheduled) = pod.unscheduled.as_deref() else { continue };
        let is_waiting = if snapshot.claims_of(pod).any(|claim| !claim.needs.is_empty()) {
            unscheduled.is_unschedulable
        } else {
            resources.iter().any(|resource| pod.requests.get(resource) > 0)
        };
        if is_waiting {
            pods.push((&**pod, unscheduled));
        }
    }
    // Ages are in whole seconds. In a tie the pod for whole devices goes first.
    pods.sort_by_key(|(pod, it)| (Reverse(it.priority), &it.created, !pod.claims.is_empty()));
    let mut counts = BTreeMap::<_, usize>::new();
    pods.retain(|(pod, _)| {
        let count = counts.entry((&pod.namespace, pod.claims.is_empty())).or_default();
        *count += 1;
        *count <= MAX_PER_NAMESPACE
    });
    pods
}

impl<'a> Queue<'_, 'a> {
    /// Returns `None` for a pod that cannot run anywhere, because it names a volume that is missing.
    fn waiting(
        &self,
        snapshot: &'a Snapshot,
        pod: &'a Pod,
        unscheduled: &'a Unscheduled,
    ) -> Option<Waiting<'a>> {
        let mut constraints = unscheduled.constraints.clone();
        for key in &unscheduled.volume_claims {
            let name = snapshot.volume_claims.get(key)?.volume.as_ref();
            if let Some(nodes) = name.and_then(|name| snapshot.volumes.get(name)?.nodes.as_ref()) {
                constraints.narrow(nodes);
            }
        }
        let rules = unscheduled.rules.iter();
        Some(Waiting {
            pod,
            unscheduled,
            claims: snapshot.claims_of(pod).filter(|claim| !claim.needs.is_empty()).collect(),
            censuses: rules.map(|rule| self.neighbours.census(pod, rule, &constraints)).collect(),
            constraints,
            refused: self.timers.refused(&pod.uid),
        })
    }

    fn serve_whole(&mut self, waiting: &Waiting<'a>) {
        let Pod { uid, requests, .. } = waiting.pod;
        let Unscheduled { priority, is_unschedulable, .. } = *waiting.unscheduled;
        let nominated_node = waiting.unscheduled.nominated_node.as_deref();
        let is_untried = !is_unschedulable && nominated_node.is_none();
        // It may name a scheduler that does not exist.
        if is_untried && self.timers.has_lasted(Condition::Untried(uid.clone()), PATIENCE) {
            return;
        }
        if nominated_node.is_none() && self.timers.is_pod_paused(uid) {
            return;
        }
        let mut options = Vec::new();
        for (name, room) in self.rooms.iter_mut() {
            if waiting.may_run_on(room.node) && room.node.allocatable.covers(requests) {
                room.is_contended = true;
                options.extend(room.releases_for(requests).map(|releases| (*name, releases)));
            }
        }
        let best = options.into_iter().min_by_key(|(name, releases)| {
            let devices = &self.rooms[name].devices;
            let kept = releases.iter().filter(|position| devices[**position].is_kept()).count();
            (Some(*name) != nominated_node, kept, releases.len())
        });
        if let Some((name, releases)) = best {
            if self.expect(waiting, Place { node: name.to_owned(), device: None })
                && let Some(room) = self.rooms.get_mut(name)
            {
                for position in releases {
                    room.devices[position].access = Access::Promised;
                    room.free.add(&footprint(&room.devices[position].device.resource));
                }
                room.free.subtract(requests);
                self.neighbours.add(waiting.pod, room.node);
            }
        } else if let Some(room) = nominated_node.and_then(|name| self.rooms.get_mut(name)) {
            room.free.subtract(requests);
        } else if is_untried {
            for room in self.rooms.values_mut().filter(|room| waiting.may_run_on(room.node)) {
                room.preemptor = room.preemptor.max(Some(priority));
            }
        } else {
            self.timers.forgive(uid);
        }
    }

    fn serve_slice(&mut self, waiting: &Waiting<'a>) {
        let Some((node, placement)) = self.best_placement(waiting) else {
            self.timers.forgive(&waiting.pod.uid);
            return self.unpinned.add(waiting, self.rooms);
        };
        // If we cannot read a selector, a stall may be about the device and not about the node.
        let needs = waiting.claims.iter().flat_map(|claim| &claim.needs);
        let doubtful = needs.zip(&placement.taken).find(|(need, _)| need.is_opaque());
        let device = doubtful.map(|(_, device)| device.name.clone());
        if self.expect(waiting, Place { node: node.name.clone(), device })
            && let Some(room) = self.rooms.get_mut(&*node.name)
        {
            for device in placement.unreserved {
                room.free.subtract(&footprint(&device.resource));
                self.pinned.push(NewReservation::pinned(node, device, &waiting.constraints));
            }
            room.devices = placement.devices;
            room.free.subtract(&waiting.pod.requests);
            self.neighbours.add(waiting.pod, node);
        }
    }

    /// The one with the fewest new reservations, then by the pod's preference, then by cost.
    fn best_placement(&self, waiting: &Waiting<'a>) -> Option<(&'a Node, Placement<'a>)> {
        let rooms = self.rooms.values().filter(|room| waiting.may_run_on(room.node));
        let options = rooms.filter_map(|room| {
            let placement = self.placement_on(room, waiting)?;
            let preference = Reverse(waiting.constraints.preference_for(room.node));
            let rank = (placement.unreserved.len(), placement.unrequested, preference);
            Some((rank, cost(room, waiting.pod, &placement, &self.rivals), room.node, placement))
        });
        let best = options.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        best.map(|(_, _, node, placement)| (node, placement))
    }

    fn placement_on(&self, room: &NodeRoom<'a>, waiting: &Waiting<'a>) -> Option<Placement<'a>> {
        let node = &room.node.name;
        let is_paused = self.timers.is_node_paused(node);
        let is_outranked = room.preemptor > Some(waiting.unscheduled.priority);
        let is_allowed = |DeviceRoom { device, access, .. }: &DeviceRoom<'_>| {
            let is_barred = match access {
                Access::Free => is_paused || is_outranked,
                Access::Requested => is_outranked,
                _ => false,
            };
            !is_barred && !waiting.was_refused(node, Some(&device.name))
        };
        room.place(waiting.pod, &waiting.claims, is_allowed)
    }

    /// Returns `false` once the pod has been expected there for too long.
    fn expect(&mut self, waiting: &Waiting<'_>, place: Place) -> bool {
        let uid = &waiting.pod.uid;
        let has_stalled =
            self.timers.has_lasted(Condition::Expected(uid.clone(), place.clone()), PATIENCE);
        if has_stalled {
            self.timers.refuse(uid, place);
        }
        !has_stalled
    }
}

impl Waiting<'_> {
    fn may_run_on(&self, node: &Node) -> bool {
        self.constraints.admit(node)
            && self.censuses.iter().all(|census| census.admits(node))
            && !self.was_refused(&node.name, None)
    }

    fn was_refused(&self, node: &str, device: Option<&str>) -> bool {
        self.refused.iter().any(|place| place.node == node && place.device.as_deref() == device)
    }
}
