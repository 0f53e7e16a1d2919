//! What a waiting pod would take of one node's room.

use shardgate_core::reservation::DynamicDevice;

use crate::objects::{Amounts, Demand, Need, Resources};
use crate::request::NewReservation;
use crate::room::{Access, NodeRoom};
use crate::waiting::Waiting;

/// How often one search may go back. The ways to pack many claims grow exponentially.
const MAX_RETRIES: usize = 24;

/// Judges the device at a position of a node for one pod. It returns `None` if the pod may not have
/// it, and otherwise the number of replicas there that the pod should be apart from.
pub(crate) type Judge<'j> = &'j dyn Fn(&NodeRoom<'_>, usize) -> Option<usize>;

#[derive(Clone, Default)]
pub(crate) struct Placement<'a> {
    /// What the pod's claims would get.
    pub(crate) taken: Vec<Part>,
    /// Those of their devices that need a reservation.
    pub(crate) unreserved: Vec<&'a DynamicDevice>,
    /// How many of those have none Pending.
    pub(crate) unrequested: usize,
    /// How many devices the pod's claims add up to.
    pub(crate) fraction: f64,
    /// How many replicas of the same workload are on those devices.
    pub(crate) siblings: usize,
    /// For a pod without claims: the positions of the reserved devices that must go back.
    pub(crate) releases: Vec<usize>,
}

/// Some of the device at a position of a node.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub(crate) position: usize,
    pub(crate) amounts: Amounts,
}

impl<'a> Placement<'a> {
    pub(crate) fn find(
        room: &NodeRoom<'a>,
        waiting: &Waiting<'_>,
        judge: Judge<'_>,
    ) -> Option<Self> {
        if waiting.is_for_whole_devices() {
            return Self::of_whole_devices(room, &waiting.pod.requests, judge);
        }
        if !room.free.covers(&waiting.pod.requests) {
            return None;
        }
        let placement = Self::of_claims(room, waiting, judge)?;
        let mut requests = Resources::clone(&waiting.pod.requests);
        for device in &placement.unreserved {
            requests.add(&Resources::of_reservation(&device.resource));
        }
        room.free.covers(&requests).then_some(placement)
    }

    /// Works like [`find`](Self::find), whatever the node lacks beside devices.
    pub(crate) fn of_claims(
        room: &NodeRoom<'a>,
        waiting: &Waiting<'_>,
        judge: Judge<'_>,
    ) -> Option<Self> {
        let mut retries = MAX_RETRIES;
        Self::default().complete(room, &waiting.demands, 0, judge, &mut retries)
    }

    /// The positions of the devices that it uses.
    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> {
        self.taken.iter().map(|part| part.position).chain(self.releases.iter().copied())
    }

    /// Counts the pod into the room. Returns the reservations that it needs.
    pub(crate) fn commit(
        &self,
        room: &mut NodeRoom<'_>,
        waiting: &Waiting<'_>,
    ) -> Vec<NewReservation> {
        room.free.subtract(&waiting.pod.requests);
        for Part { position, amounts } in &self.taken {
            room.devices[*position].take(*amounts);
            room.devices[*position].access = Access::Reserved;
        }
        for position in &self.releases {
            room.devices[*position].access = Access::Promised;
            room.free.add(&Resources::of_reservation(&room.devices[*position].device.resource));
        }
        let reserve = |device: &&DynamicDevice| {
            room.free.subtract(&Resources::of_reservation(&device.resource));
            NewReservation::pinned(room.node, device, &waiting.constraints)
        };
        self.unreserved.iter().map(reserve).collect()
    }

    fn of_whole_devices(
        room: &NodeRoom<'_>,
        requests: &Resources,
        judge: Judge<'_>,
    ) -> Option<Self> {
        let mut releases = Vec::new();
        for (name, amount) in requests.iter() {
            let lack = usize::try_from(amount.saturating_sub(room.free.get(name))).unwrap_or(0);
            if lack > 0 {
                let mut unused = room.unused(name);
                unused.retain(|position| judge(room, *position).is_some());
                releases.extend(unused.get(..lack)?);
            }
        }
        Some(Self { releases, ..Self::default() })
    }

    /// Finds devices for the claims that are left. The first of them has `filled` devices already.
    ///
    /// Like the scheduler, it takes the first device that fits, and goes back if that leaves a later
    /// need without one.
    fn complete(
        self,
        room: &NodeRoom<'a>,
        demands: &[&Demand],
        filled: usize,
        judge: Judge<'_>,
        retries: &mut usize,
    ) -> Option<Self> {
        let Some((demand, later)) = demands.split_first() else { return Some(self) };
        let Some((need, others)) = demand.needs[filled..].split_first() else {
            return self.complete(room, later, 0, judge, retries);
        };
        let size = |position: usize| room.devices[position].device.memory_mib;
        let of_claim = &self.taken[self.taken.len() - filled..];
        let positions = (0..room.devices.len()).filter(|position| {
            of_claim.iter().all(|part| {
                part.position != *position
                    && (!demand.needs_one_size || size(part.position) == size(*position))
            })
        });
        let mut options = Vec::from_iter(positions.filter_map(|position| {
            let (access, part) = self.try_on(room, position, need)?;
            Some((judge(room, position)?, access, part))
        }));
        if options.len() <= others.iter().filter(|other| *other == need).count() {
            return None;
        }
        // A free device is taken only if it must be.
        options.sort_by_key(|(siblings, access, _)| (*siblings, *access));
        for (siblings, access, part) in options {
            let mut next = self.clone();
            let device = room.devices[part.position].device;
            if access != Access::Reserved {
                next.unreserved.push(device);
                next.unrequested += usize::from(access == Access::Free);
            }
            next.taken.push(part);
            next.fraction += part.amounts.fraction_of(device);
            next.siblings += siblings;
            if let Some(all) = next.complete(room, demands, filled + 1, judge, retries) {
                return Some(all);
            }
            *retries = retries.checked_sub(1)?;
        }
        None
    }

    /// What a need would take of one device, beside the pod's other claims.
    fn try_on(&self, room: &NodeRoom<'_>, position: usize, need: &Need) -> Option<(Access, Part)> {
        let mut device = room.devices[position];
        for part in self.taken.iter().filter(|part| part.position == position) {
            device.take(part.amounts);
            device.access = Access::Reserved;
        }
        if device.access > Access::Free {
            return None;
        }
        Some((device.access, Part { position, amounts: need.on(device.device, device.used)? }))
    }
}
