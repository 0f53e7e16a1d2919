//! Whether a pod fits, and if not, which condition fails.
//!
//! [`Placement::find`] decides it for one node, here as in the planner's queue. Where that finds
//! nothing, the `diagnosis` says why, and `misfit` puts the answer into words.

mod candidate;
mod diagnosis;
mod misfit;

use shardgate_core::reservation::DeviceState;
use shardgate_core::text::Interned;

pub use self::candidate::Candidate;
use self::diagnosis::Diagnosis;
pub use self::misfit::{Misfit, Subject};
use crate::Snapshot;
use crate::neighbours::Neighbours;
use crate::objects::Node;
use crate::placement::{Judge, Placement};
use crate::room::{Access, NodeRoom, Rooms};
use crate::status::Doubt;
use crate::timers::Setbacks;
use crate::waiting::Waiting;

/// Each node is tested against all of a pod's constraints, so larger ones are left to the scheduler.
const MAX_CONSTRAINT_BYTES: usize = 16 << 10;

/// Judges pods against one snapshot.
pub struct Fit<'a> {
    snapshot: &'a Snapshot,
    pub(crate) rooms: Rooms<'a>,
    neighbours: Neighbours<'a>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// This is the first node that has room.
    Fits(Interned),
    Misfit(Misfit),
    /// It names a volume or claim that is missing, or its constraints are too large to be tested.
    Unknown,
}

/// How many pods like one would fit together.
#[derive(Debug, Default, PartialEq)]
pub struct Headroom {
    pub by_node: Vec<(Interned, usize)>,
    /// Present if the scheduler may take fewer.
    pub doubt: Option<Doubt>,
}

impl<'a> Fit<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        Self::in_rooms(snapshot, Rooms::new(snapshot))
    }

    pub(crate) fn in_rooms(snapshot: &'a Snapshot, mut rooms: Rooms<'a>) -> Self {
        // A device that slices have left is withdrawn for a moment, and then free for any pod.
        for room in rooms.iter_mut().flat_map(|room| &mut room.devices) {
            if room.device.state == DeviceState::Withdrawn && room.device.is_usable {
                room.access = Access::Reserved;
            }
        }
        Self { snapshot, rooms, neighbours: Neighbours::new(snapshot) }
    }

    pub fn verdict(&self, candidate: &'a Candidate) -> Verdict {
        let Some(waiting) = self.waiting(candidate) else { return Verdict::Unknown };
        verdict(self.rooms.iter(), &waiting)
    }

    pub fn headroom(&self, candidate: &'a Candidate) -> Headroom {
        let Some(mut waiting) = self.waiting(candidate) else { return Headroom::default() };
        let mut counts = vec![0; self.rooms.iter().count()];
        let mut open = Vec::from_iter(self.rooms.iter().cloned());
        let mut has_placed = true;
        // One pod to a node in each round, since a pod's spread can open a node that it had closed.
        while std::mem::take(&mut has_placed) {
            open.retain_mut(|room| {
                let Some(placement) = Placement::find(room, &waiting, &unheld(&waiting)) else {
                    return false;
                };
                if waiting.may_run_on(room.node) {
                    placement.commit(room, &waiting);
                    waiting.add_twin(room.node);
                    counts[room.number] += 1;
                    has_placed = true;
                }
                waiting.constraints.admit(room.node)
            });
        }
        let by_node = self.rooms.iter().map(|room| (room.node.name.clone(), counts[room.number]));
        Headroom {
            by_node: by_node.filter(|(_, count)| *count > 0).collect(),
            doubt: waiting.doubt,
        }
    }

    fn waiting(&self, candidate: &'a Candidate) -> Option<Waiting<'a>> {
        let waiting = candidate.waiting()?;
        waiting.among(self.snapshot, &self.neighbours, Setbacks::default())
    }
}

/// Judges a pod against nodes on which nothing runs, such as [vacant](Node::vacant) ones.
pub fn when_empty<'a>(
    nodes: impl Iterator<Item = &'a Node> + Clone,
    candidate: &'a Candidate,
) -> Verdict {
    let Some(waiting) = candidate.waiting() else { return Verdict::Unknown };
    verdict(nodes.map(|node| NodeRoom::new(0, node, |_| false)), &waiting)
}

fn verdict<'a, R: std::borrow::Borrow<NodeRoom<'a>>>(
    rooms: impl Iterator<Item = R> + Clone,
    waiting: &Waiting<'a>,
) -> Verdict {
    let judge: Judge<'_> = &unheld(waiting);
    let has_room = |room: &NodeRoom<'_>| {
        waiting.may_run_on(room.node) && Placement::find(room, waiting, judge).is_some()
    };
    if let Some(room) = rooms.clone().find(|room| has_room(room.borrow())) {
        return Verdict::Fits(room.borrow().node.name.clone());
    }
    let mut diagnosis = Diagnosis::new(waiting, judge);
    rooms.for_each(|room| diagnosis.add(room.borrow()));
    Verdict::Misfit(Misfit::new(&diagnosis))
}

/// Refuses the devices that the planner holds for another pod, as a claim's own selector does.
fn unheld(waiting: &Waiting<'_>) -> impl Fn(&NodeRoom<'_>, usize) -> Option<usize> + use<> {
    let uid = waiting.pod.uid.clone();
    let priority = waiting.pod.priority;
    move |room, position| {
        let name = &room.devices[position].device.name;
        let mut holds = room.node.holds.iter().flat_map(|stored| &stored.holds);
        let is_held = holds.any(|hold| {
            hold.devices.contains(name) && hold.pod != uid && priority < hold.min_priority
        });
        (!is_held).then_some(0)
    }
}
