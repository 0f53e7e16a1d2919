//! The holds that should be on each node, and who may have a device in spite of them.
//!
//! They are stored on the Nodes, so a new leader goes on with them. They do not list their victims.
//! Each pass finds those anew, and counts the pods that are already leaving as gone.

use std::collections::BTreeSet;
use std::time::Duration;

use ahash::{HashMap, HashSet};
use shardgate_core::hold::{Hold, LIFETIME, MAX_KEYS, NodeHolds, Purpose};
use shardgate_core::text::Interned;

use crate::objects::{Node, Pod};
use crate::room::{NodeRoom, Rooms};
use crate::timers::{Condition, Timers};
use crate::{Action, Snapshot};

/// Leaves time for a change of leader, and for the new leader's own count.
const RENEWAL: Duration = Duration::from_secs(LIFETIME.as_secs() / 4);

/// By the number of the room.
pub(crate) struct Holds(HashMap<usize, Vec<Hold>>);

impl Holds {
    /// Starts with the stored holds of these pods, and with only one of each.
    pub(crate) fn new(rooms: &Rooms<'_>, waiting: &[&Pod]) -> Self {
        let mut pods = HashSet::<_>::from_iter(waiting.iter().map(|pod| &pod.uid));
        let mut holds = Self(HashMap::default());
        for (room, hold) in Self::stored(rooms).filter(|(_, hold)| pods.remove(&hold.pod)) {
            holds.add(room, hold.clone());
        }
        holds
    }

    pub(crate) fn stored<'a>(rooms: &Rooms<'a>) -> impl Iterator<Item = (usize, &'a Hold)> {
        rooms.iter().flat_map(|room| {
            room.node.holds.iter().flat_map(|it| &it.holds).map(|hold| (room.number, hold))
        })
    }

    /// Drops it if one of its devices has too many keys. The pod then gets it in a later pass.
    pub(crate) fn add(&mut self, room: usize, hold: Hold) {
        let holds = self.0.entry(room).or_default();
        let has_space = |device: &Interned| {
            let all = holds.iter().chain([&hold]).filter(|it| it.devices.contains(device));
            BTreeSet::from_iter(all.flat_map(|it| &it.key)).len() <= MAX_KEYS
        };
        if hold.devices.iter().all(has_space) {
            holds.push(hold);
        }
    }

    /// Removes a pod's hold, and returns it with the number of its room.
    pub(crate) fn take(&mut self, uid: &Interned) -> Option<(usize, Hold)> {
        self.0.iter_mut().find_map(|(room, holds)| {
            let position = holds.iter().position(|hold| hold.pod == *uid)?;
            Some((*room, holds.remove(position)))
        })
    }

    pub(crate) fn on(&self, room: &NodeRoom<'_>, position: usize) -> impl Iterator<Item = &Hold> {
        let name = &room.devices[position].device.name;
        let holds = self.0.get(&room.number).into_iter().flatten();
        holds.filter(|hold| hold.devices.contains(name))
    }

    /// A pod may join the holds of its own priority, since their pods have been counted before it.
    /// It cannot join one that waits for its turn, which needs all room that comes free.
    pub(crate) fn admit(&self, room: &NodeRoom<'_>, position: usize, priority: i32) -> bool {
        self.on(room, position).all(|hold| {
            let is_for_turn = matches!(hold.purpose, Purpose::Turn { .. });
            priority >= hold.min_priority || priority == hold.priority && !is_for_turn
        })
    }

    /// The writes that make the Nodes have these holds, and keep them from expiring.
    pub(crate) fn into_actions(
        mut self,
        snapshot: &Snapshot,
        rooms: &Rooms<'_>,
        timers: &mut Timers,
    ) -> Vec<Action> {
        let mut actions = Vec::new();
        for (_, node) in snapshot.nodes.iter() {
            let wanted = rooms.get(&node.name).and_then(|room| self.0.remove(&room.number));
            let mut holds = wanted.unwrap_or_default();
            holds.sort_by(|a, b| a.pod.cmp(&b.pod));
            if holds.is_empty() {
                actions.extend(node.holds.as_ref().map(|_| Action::Hold(Node::clone(node), None)));
            } else if !is_current(node, &holds, timers) {
                // By the clock, so that no old confirmation can match it.
                let earlier = node.holds.as_ref().map_or(0, |stored| stored.version);
                let version = earlier.saturating_add(1).max(timers.now().as_millis() as u64);
                actions.push(Action::Hold(Node::clone(node), Some(NodeHolds { version, holds })));
            }
        }
        actions
    }
}

/// Whether the plugin publishes this hold. That also shows that it is alive, and that what it says
/// of idle pods is current.
pub(crate) fn is_confirmed(node: &Node, hold: &Hold) -> bool {
    let Some(stored) = node.holds.as_ref().filter(|it| it.holds.contains(hold)) else {
        return false;
    };
    let confirmed = node.devices.iter().filter(|it| it.confirmed_holds == Some(stored.version));
    hold.devices.iter().all(|name| confirmed.clone().any(|device| device.name == *name))
}

fn is_current(node: &Node, holds: &[Hold], timers: &mut Timers) -> bool {
    node.holds.as_ref().is_some_and(|stored| {
        let unrenewed = Condition::Unrenewed(node.name.clone(), stored.version);
        stored.holds == holds && !timers.has_lasted(unrenewed, RENEWAL)
    })
}
