//! What a waiting pod would take of one node's room.

use shardgate_core::reservation::DynamicDevice;

use crate::objects::{Amounts, Demand, Need, Resources};
use crate::request::NewReservation;
use crate::room::{Access, NodeRoom};
use crate::waiting::Waiting;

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
        let mut placement = Self::default();
        for demand in &waiting.demands {
            let sizes = demand.sizes_among(&room.node.devices).into_iter();
            let options = sizes.filter_map(|size| placement.with(room, demand, size, judge));
            placement = options.min_by_key(|it| (it.siblings, it.unreserved.len()))?;
        }
        let mut requests = Resources::clone(&waiting.pod.requests);
        for device in &placement.unreserved {
            requests.add(&Resources::of_reservation(&device.resource));
        }
        room.free.covers(&requests).then_some(placement)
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

    /// Adds one claim, on devices of this size if one is given.
    fn with(
        &self,
        room: &NodeRoom<'a>,
        demand: &Demand,
        size: Option<u64>,
        judge: Judge<'_>,
    ) -> Option<Self> {
        let mut next = self.clone();
        for need in &demand.needs {
            let of_claim = &next.taken[self.taken.len()..];
            let positions = (0..room.devices.len()).filter(|position| {
                size.is_none_or(|size| size == room.devices[*position].device.memory_mib)
                    && of_claim.iter().all(|part| part.position != *position)
            });
            let options = positions.filter_map(|position| {
                let (access, part) = next.try_on(room, position, need)?;
                Some((judge(room, position)?, access, part))
            });
            // The first that fits, as the scheduler takes it, and a free one only if it must be.
            let (siblings, access, part) = options.min_by_key(|it| (it.0, it.1))?;
            let device = room.devices[part.position].device;
            if access != Access::Reserved {
                next.unreserved.push(device);
                next.unrequested += usize::from(access == Access::Free);
            }
            next.taken.push(part);
            next.fraction += part.amounts.fraction_of(device);
            next.siblings += siblings;
        }
        Some(next)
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
