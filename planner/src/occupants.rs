//! Who has the room of each node's `dynamic` devices.

use std::time::Duration;

use ahash::{HashMap, HashMapExt as _};

use crate::Snapshot;
use crate::objects::{Amounts, Pod, Stage};
use crate::placement::Part;
use crate::room::{NodeRoom, Rooms};
use crate::timers::Timers;

/// A pod that is this far past its grace period is stuck, and nobody should wait for it.
const OVERDUE: Duration = Duration::from_secs(30);

pub(crate) struct Occupant<'a> {
    /// Absent once it has ended. Its claims are freed a little later.
    pub(crate) pod: Option<&'a Pod>,
    pub(crate) parts: Vec<Part>,
    /// Whether its room comes free without a further eviction.
    pub(crate) is_leaving: bool,
}

/// By the number of the room. A claim that several pods share is left out, and so always stays.
pub(crate) fn of_rooms<'a>(
    snapshot: &'a Snapshot,
    rooms: &Rooms<'_>,
    timers: &mut Timers,
) -> Vec<Vec<Occupant<'a>>> {
    let mut pods = HashMap::with_capacity(snapshot.pods.iter().count());
    pods.extend(snapshot.pods().map(|pod| (&pod.uid, pod)));
    let new = |room: &NodeRoom<'_>| Vec::with_capacity(room.devices.len());
    let mut all: Vec<Vec<Occupant<'_>>> = rooms.iter().map(new).collect();
    let mut add = |room: usize, uid, part: Part| {
        let pod = pods.get(uid).copied();
        let address = |pod: Option<&Pod>| pod.map(std::ptr::from_ref);
        if let Some(same) = all[room].iter_mut().find(|it| address(it.pod) == address(pod)) {
            return same.parts.push(part);
        }
        let is_leaving = pod.is_none_or(|pod| match pod.stage {
            Stage::Ending(deadline) => !timers.has_passed(deadline + OVERDUE),
            _ => false,
        });
        all[room].push(Occupant { pod, parts: vec![part], is_leaving });
    };
    for room in rooms.iter() {
        for (position, device) in room.devices.iter().enumerate() {
            if let (Some(uid), None) = (&device.device.holder, device.reservation) {
                add(room.number, uid, Part { position, amounts: Amounts::WHOLE });
            }
        }
    }
    for (_, claim) in snapshot.claims.iter() {
        for allocation in &claim.allocations {
            if let Some(uid) = &claim.user
                && let Some(room) = rooms.get(&allocation.node)
                && let Some(position) = room.position_of(&allocation.device)
            {
                add(room.number, uid, Part { position, amounts: allocation.amounts });
            }
        }
    }
    all
}

impl<'a> Occupant<'a> {
    /// Its pod, if an eviction would end that.
    pub(crate) fn evictable(&self) -> Option<&'a Pod> {
        let can_end = |pod: &&Pod| matches!(pod.stage, Stage::Pending | Stage::Running);
        self.pod.filter(can_end).filter(|pod| pod.node.is_some() && !self.is_leaving)
    }

    pub(crate) fn is_on(&self, position: usize) -> bool {
        self.parts.iter().any(|part| part.position == position)
    }

    /// Makes the room as it would be without this.
    pub(crate) fn vacate(&self, room: &mut NodeRoom<'_>) {
        for Part { position, amounts } in &self.parts {
            room.devices[*position].used = room.devices[*position].used.minus(*amounts);
        }
        if let Some(pod) = self.pod {
            room.free.add(&pod.requests);
        }
    }
}
