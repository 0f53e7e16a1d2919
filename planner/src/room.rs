//! What is left of each accelerator node and its devices, and what a pod would take of that.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_core::reservation::{DeviceState, DynamicDevice};
use shardgate_core::vendor::Vendor;

use crate::Snapshot;
use crate::objects::{Amounts, Claim, Need, Node, Phase, Pod, Reservation, Resources};
use crate::request::{NewReservation, footprint};

/// By the node's name.
pub(crate) type Rooms<'a> = BTreeMap<&'a str, NodeRoom<'a>>;

pub(crate) struct NodeRoom<'a> {
    pub(crate) node: &'a Node,
    pub(crate) free: Resources,
    pub(crate) devices: Vec<DeviceRoom<'a>>,
    /// Whether a pod that came earlier in the queue waits for whole devices of this node.
    pub(crate) is_contended: bool,
    /// The priority of a pod for which the scheduler may be about to preempt here.
    pub(crate) preemptor: Option<i32>,
}

#[derive(Clone, Copy)]
pub(crate) struct DeviceRoom<'a> {
    pub(crate) device: &'a DynamicDevice,
    /// By the claims that have it, and those that we expect.
    pub(crate) used: Amounts,
    pub(crate) access: Access,
    /// The one that holds it, or probably will.
    pub(crate) reservation: Option<&'a Reservation>,
}

/// What it takes for a slice to get a device. The least comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    /// It is reserved, or will be in a moment.
    Reserved,
    /// A reservation for it is Pending.
    Requested,
    Free,
    Unavailable,
    /// It is empty, and goes back for a pod that waits for whole devices.
    Promised,
}

/// A node's devices as they would be with one more pod.
pub(crate) struct Placement<'a> {
    pub(crate) devices: Vec<DeviceRoom<'a>>,
    /// Those that the pod's claims would be on.
    pub(crate) taken: Vec<&'a DynamicDevice>,
    /// Those of them that need a reservation.
    pub(crate) unreserved: Vec<&'a DynamicDevice>,
    /// How many of those have none Pending.
    pub(crate) unrequested: usize,
    /// How many devices the pod's claims add up to.
    pub(crate) fraction: f64,
}

pub(crate) fn of_nodes(snapshot: &Snapshot) -> Rooms<'_> {
    let pending = snapshot.reservations().filter(|reservation| reservation.node.is_none());
    let pending = BTreeSet::from_iter(pending.map(|reservation| &*reservation.key));
    let mut rooms = Rooms::new();
    for (name, node) in snapshot.nodes.iter() {
        let mut listed = node.allocatable.iter();
        if !node.devices.is_empty() || listed.any(|(name, _)| Vendor::of_resource(name).is_some()) {
            let devices =
                node.devices.iter().map(|it| DeviceRoom::new(snapshot, node, it, &pending));
            let free = node.allocatable.clone();
            let room = NodeRoom {
                node,
                free,
                devices: devices.collect(),
                is_contended: false,
                preemptor: None,
            };
            rooms.insert(name, room);
        }
    }
    for (_, pod) in snapshot.pods.iter() {
        if let Some(room) = pod.node.as_deref().and_then(|name| rooms.get_mut(name)) {
            room.free.subtract(&pod.requests);
        }
    }
    for allocation in snapshot.claims.iter().flat_map(|(_, claim)| &claim.allocations) {
        let devices = rooms.get_mut(&*allocation.node).into_iter().flat_map(|it| &mut it.devices);
        for room in devices.filter(|room| room.device.name == allocation.device) {
            room.used = room.used.plus(allocation.amounts);
        }
    }
    for reservation in snapshot.reservations().filter(|it| it.phase != Phase::Failed) {
        if let Some(room) = reservation.node.as_deref().and_then(|name| rooms.get_mut(name)) {
            room.add_reservation(reservation);
        }
    }
    rooms
}

impl<'a> NodeRoom<'a> {
    /// The device that the plugin says this reservation holds.
    pub(crate) fn linked_to(&self, reservation: &Reservation) -> Option<&DeviceRoom<'a>> {
        self.devices.iter().find(|it| it.device.reservation.as_ref() == Some(&reservation.name))
    }

    /// The devices that reservations hold for no claim. Those that are on their way back come first.
    pub(crate) fn idle(&self, resource: &str) -> Vec<usize> {
        let is_idle = |room: &DeviceRoom<'_>| {
            room.reservation.is_some_and(|reservation| reservation.resource == resource)
                && room.is_empty()
                && room.access != Access::Promised
        };
        let mut idle =
            Vec::from_iter((0..self.devices.len()).filter(|n| is_idle(&self.devices[*n])));
        idle.sort_by_key(|position| self.devices[*position].is_kept());
        idle
    }

    /// The idle devices that must go back before the node has room for these requests.
    pub(crate) fn releases_for(&self, requests: &Resources) -> Option<Vec<usize>> {
        let mut releases = Vec::new();
        for (name, amount) in requests.iter() {
            let lack = usize::try_from(amount.saturating_sub(self.free.get(name))).unwrap_or(0);
            if lack > 0 {
                releases.extend(self.idle(name).get(..lack)?);
            }
        }
        Some(releases)
    }

    /// Takes the first device that fits, as the scheduler does, and a free one only if it must.
    pub(crate) fn place(
        &self,
        pod: &Pod,
        claims: &[&Claim],
        is_allowed: impl Fn(&DeviceRoom<'_>) -> bool,
    ) -> Option<Placement<'a>> {
        if !self.free.covers(&pod.requests) {
            return None;
        }
        let mut placement = Placement {
            devices: self.devices.clone(),
            taken: Vec::new(),
            unreserved: Vec::new(),
            unrequested: 0,
            fraction: 0.0,
        };
        for claim in claims {
            let first = placement.taken.len();
            for need in &claim.needs {
                placement.take(need, first, &is_allowed)?;
            }
        }
        if placement.unreserved.is_empty() {
            return Some(placement);
        }
        let mut requests = pod.requests.clone();
        placement.unreserved.iter().for_each(|device| requests.add(&footprint(&device.resource)));
        self.free.covers(&requests).then_some(placement)
    }

    fn add_reservation(&mut self, reservation: &'a Reservation) {
        self.free.subtract(&footprint(&reservation.resource));
        if reservation.phase == Phase::Ending || self.linked_to(reservation).is_some() {
            return;
        }
        // The plugin has yet to say which device it got, and that a pod which held it has ended.
        let candidates = self.devices.iter_mut().filter(|room| {
            let DynamicDevice { resource, state, is_usable, .. } = room.device;
            let is_unreserved = room.reservation.is_none() && *state != DeviceState::Reserved;
            is_unreserved && *is_usable && *resource == reservation.resource
        });
        let likeliest = candidates.min_by_key(|room| {
            let is_wanted = reservation.wanted.as_ref() == Some(&room.device.name);
            (room.device.state != DeviceState::Free, !is_wanted)
        });
        if let Some(room) = likeliest {
            room.reservation = Some(reservation);
            room.access = Access::Reserved;
        }
    }
}

impl<'a> DeviceRoom<'a> {
    /// `pending` are the keys of the Pending reservations.
    fn new(
        snapshot: &'a Snapshot,
        node: &Node,
        device: &'a DynamicDevice,
        pending: &BTreeSet<&str>,
    ) -> Self {
        let named = device.reservation.as_ref().and_then(|name| snapshot.reservations.get(name));
        let reservation = named.and_then(Option::as_ref).filter(|it| it.phase != Phase::Failed);
        let access = match device.state {
            _ if !device.is_usable => Access::Unavailable,
            _ if reservation.is_some_and(|it| it.phase != Phase::Ending) => Access::Reserved,
            DeviceState::Reserved => Access::Reserved,
            DeviceState::Free if pending.contains(&*NewReservation::pinned_key(node, device)) => {
                Access::Requested
            }
            DeviceState::Free => Access::Free,
            DeviceState::Whole | DeviceState::Withdrawn => Access::Unavailable,
        };
        Self { device, used: Amounts::default(), access, reservation }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.used == Amounts::default()
    }

    /// Whether its reservation stays unless we release it.
    pub(crate) fn is_kept(&self) -> bool {
        self.reservation.is_some_and(|reservation| reservation.phase == Phase::Live)
    }
}

impl Placement<'_> {
    /// The devices in `taken[first..]` are those that the same claim has already.
    fn take(
        &mut self,
        need: &Need,
        first: usize,
        is_allowed: impl Fn(&DeviceRoom<'_>) -> bool,
    ) -> Option<()> {
        let of_claim = &self.taken[first..];
        let candidates = self.devices.iter_mut().filter(|room| {
            room.access <= Access::Free && is_allowed(room) && !of_claim.contains(&room.device)
        });
        let fitting = candidates.filter_map(|room| Some((need.on(room.device, room.used)?, room)));
        let (amounts, room) = fitting.min_by_key(|(_, room)| room.access)?;
        if room.access != Access::Reserved {
            self.unreserved.push(room.device);
            self.unrequested += usize::from(room.access == Access::Free);
        }
        room.access = Access::Reserved;
        room.used = room.used.plus(amounts);
        self.taken.push(room.device);
        self.fraction += amounts.fraction_of(room.device);
        Some(())
    }
}
