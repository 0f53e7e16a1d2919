//! What is left of each node that has extended resources, and of its devices.

use std::ops::{Index, IndexMut};

use ahash::{HashMap, HashSet};
use shardgate_core::dra::capacity::ALL_SHARES;
use shardgate_core::reservation::{DeviceState, DynamicDevice};
use shardgate_core::text::Interned;

use crate::Snapshot;
use crate::objects::{Amounts, Node, Phase, Reservation, Resources};
use crate::request::NewReservation;

/// In the order of the nodes' names.
#[derive(Clone)]
pub(crate) struct Rooms<'a> {
    all: Vec<NodeRoom<'a>>,
    numbers: HashMap<&'a Interned, usize>,
}

#[derive(Clone)]
pub(crate) struct NodeRoom<'a> {
    /// Its index in [`Rooms`].
    pub(crate) number: usize,
    pub(crate) node: &'a Node,
    /// It is negative where a waiting pod counts on what its victims still have.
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
    /// By the pods that have it, and those that we expect.
    pub(crate) used: Amounts,
    pub(crate) access: Access,
    /// The one that holds it, or probably will.
    pub(crate) reservation: Option<&'a Reservation>,
}

/// What it takes for a slice to get a device that has room. The least comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    /// It is reserved, or will be in a moment.
    Reserved,
    /// A reservation for it is Pending.
    Requested,
    Free,
    Unavailable,
    /// Once it is empty, it goes back for a pod that waits for whole devices.
    Promised,
}

impl<'a> Rooms<'a> {
    pub(crate) fn new(snapshot: &'a Snapshot) -> Self {
        let pending = Vec::from_iter(snapshot.reservations().filter(|it| it.node.is_none()));
        let keys = HashSet::from_iter(pending.iter().flat_map(|it| it.key.as_deref()));
        // Few devices are wanted, which spares us making a key for each.
        let wanted = HashSet::from_iter(pending.iter().flat_map(|it| &it.wanted));
        let is_requested = |node: &Node, device: &DynamicDevice| {
            wanted.contains(&device.name)
                && keys.contains(&*NewReservation::pinned_key(node, device))
        };
        let nodes =
            snapshot.nodes.iter().map(|(_, node)| &**node).filter(|it| it.has_extended_resources());
        let room = |(number, node)| NodeRoom::new(number, node, |it| is_requested(node, it));
        let all = Vec::from_iter(nodes.enumerate().map(room));
        let numbers = all.iter().map(|room| (&room.node.name, room.number)).collect();
        let mut rooms = Self { all, numbers };
        rooms.count_users(snapshot);
        rooms
    }

    pub(crate) fn get(&self, node: &Interned) -> Option<&NodeRoom<'a>> {
        self.all.get(*self.numbers.get(node)?)
    }

    pub(crate) fn get_mut(&mut self, node: &Interned) -> Option<&mut NodeRoom<'a>> {
        self.all.get_mut(*self.numbers.get(node)?)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &NodeRoom<'a>> + Clone {
        self.all.iter()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut NodeRoom<'a>> {
        self.all.iter_mut()
    }

    fn count_users(&mut self, snapshot: &'a Snapshot) {
        for pod in snapshot.pods() {
            if let Some(room) = pod.node.as_ref().and_then(|name| self.get_mut(name)) {
                room.free.subtract(&pod.requests);
            }
        }
        for allocation in snapshot.claims.iter().flat_map(|(_, claim)| &claim.allocations) {
            if let Some(room) = self.get_mut(&allocation.node)
                && let Some(position) = room.position_of(&allocation.device)
            {
                room.devices[position].take(allocation.amounts);
            }
        }
        let mut unlinked = Vec::new();
        for reservation in snapshot.reservations().filter(|it| it.phase != Phase::Failed) {
            if let Some(room) = reservation.node.as_ref().and_then(|name| self.get_mut(name)) {
                room.free.subtract(&Resources::of_reservation(&reservation.resource));
                match room.devices.iter_mut().find(|it| it.is_linked_to(reservation)) {
                    Some(device) => device.link(reservation),
                    None => unlinked.push((room.number, reservation)),
                }
            }
        }
        for (number, reservation) in unlinked {
            self.all[number].guess_device(reservation);
        }
    }
}

impl<'a> Index<usize> for Rooms<'a> {
    type Output = NodeRoom<'a>;

    fn index(&self, number: usize) -> &NodeRoom<'a> {
        &self.all[number]
    }
}

impl<'a> IndexMut<usize> for Rooms<'a> {
    fn index_mut(&mut self, number: usize) -> &mut NodeRoom<'a> {
        &mut self.all[number]
    }
}

impl<'a> NodeRoom<'a> {
    /// With no pod counted yet. `is_requested` says whether a reservation for a device is Pending.
    pub(crate) fn new(
        number: usize,
        node: &'a Node,
        is_requested: impl Fn(&DynamicDevice) -> bool,
    ) -> Self {
        Self {
            number,
            node,
            free: node.allocatable.clone(),
            devices: node.devices.iter().map(|it| DeviceRoom::new(it, is_requested(it))).collect(),
            is_contended: false,
            preemptor: None,
        }
    }

    pub(crate) fn position_of(&self, device: &Interned) -> Option<usize> {
        self.devices.iter().position(|room| room.device.name == *device)
    }

    pub(crate) fn linked_to(&self, reservation: &Reservation) -> Option<&DeviceRoom<'a>> {
        self.devices.iter().find(|room| room.is_linked_to(reservation))
    }

    /// The devices that are reserved for no claim. Those that are on their way back come first.
    pub(crate) fn unused(&self, resource: &str) -> Vec<usize> {
        let is_unused = |room: &DeviceRoom<'_>| {
            room.is_empty() && room.is_reserved() && *room.device.resource == resource
        };
        let mut unused =
            Vec::from_iter((0..self.devices.len()).filter(|n| is_unused(&self.devices[*n])));
        unused.sort_by_key(|position| self.devices[*position].is_kept());
        unused
    }

    /// The most free memory that one device has.
    pub(crate) fn largest_gap_mib(&self) -> u64 {
        self.devices.iter().map(DeviceRoom::gap_mib).max().unwrap_or(0)
    }

    /// The plugin has yet to say which device it got, and that a pod which held it has ended.
    fn guess_device(&mut self, reservation: &'a Reservation) {
        let candidates = self.devices.iter_mut().filter(|room| {
            let DynamicDevice { resource, state, is_usable, .. } = room.device;
            let is_unreserved = room.reservation.is_none() && *state != DeviceState::Reserved;
            is_unreserved && *is_usable && *resource == reservation.resource
        });
        let likeliest = candidates.min_by_key(|room| {
            let is_wanted = reservation.wanted.as_ref() == Some(&room.device.name);
            (room.device.state != DeviceState::Free, !is_wanted)
        });
        if let Some(room) = likeliest
            && reservation.phase != Phase::Ending
        {
            room.link(reservation);
        }
    }
}

impl<'a> DeviceRoom<'a> {
    fn new(device: &'a DynamicDevice, is_requested: bool) -> Self {
        let access = match device.state {
            _ if !device.is_usable => Access::Unavailable,
            DeviceState::Reserved => Access::Reserved,
            DeviceState::Free | DeviceState::Whole if is_requested => Access::Requested,
            DeviceState::Free | DeviceState::Whole => Access::Free,
            DeviceState::Withdrawn => Access::Unavailable,
        };
        let is_whole = device.state == DeviceState::Whole;
        let used = if is_whole { Amounts::WHOLE } else { Amounts::default() };
        Self { device, used, access, reservation: None }
    }

    pub(crate) fn take(&mut self, amounts: Amounts) {
        self.used = self.used.plus(amounts);
    }

    /// The memory that another slice can have.
    pub(crate) fn gap_mib(&self) -> u64 {
        match self.device.slices {
            Some(all) if self.used.shares < ALL_SHARES => {
                all.memory_mib.saturating_sub(self.used.memory_mib)
            }
            _ => 0,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.used == Amounts::default()
    }

    /// Whether a pod can have it whole only after we or the plugin have given it back.
    pub(crate) fn is_reserved(&self) -> bool {
        let is_retired = self.access == Access::Reserved && self.is_published();
        self.access != Access::Promised && (self.reservation.is_some() || is_retired)
    }

    /// Whether the scheduler can give it to claims now.
    pub(crate) fn is_published(&self) -> bool {
        self.device.state == DeviceState::Reserved
    }

    /// Whether its reservation stays unless we release it.
    pub(crate) fn is_kept(&self) -> bool {
        self.reservation.is_some_and(|reservation| reservation.phase == Phase::Live)
    }

    /// Whether the plugin says that this reservation holds it.
    fn is_linked_to(&self, reservation: &Reservation) -> bool {
        self.device.reservation.as_ref() == Some(&reservation.name)
    }

    fn link(&mut self, reservation: &'a Reservation) {
        self.reservation = Some(reservation);
        if self.device.is_usable && reservation.phase != Phase::Ending {
            self.access = Access::Reserved;
        }
        if self.device.state == DeviceState::Whole {
            self.used = self.used.minus(Amounts::WHOLE);
        }
    }
}
