//! The reservations for slices that no node has room for.
//!
//! They stay Pending. That makes an autoscaler add a node, and keeps the slices' turn when a device
//! is freed.

use std::collections::BTreeMap;

use shardgate_core::config::Config;
use shardgate_core::reservation::DynamicDevice;

use crate::objects::{Amounts, CPU, MEMORY, Need};
use crate::request::NewReservation;
use crate::room::{NodeRoom, Rooms};
use crate::waiting::Waiting;

/// Bounds the pods that one tenant can make us create. More follow as these are bound.
const MAX_PER_NAMESPACE: usize = 32;

pub(crate) struct Unpinned<'a> {
    config: &'a Config,
    awaited: Vec<AwaitedDevice<'a>>,
    by_namespace: BTreeMap<&'a str, usize>,
}

/// The device that one reservation will get.
#[derive(Clone)]
pub(crate) struct AwaitedDevice<'a> {
    /// The first that it is for.
    need: &'a Need,
    reservation: NewReservation,
    /// A device that it should be like. Absent if there is no node to tell by.
    model: Option<&'a DynamicDevice>,
    used: Amounts,
}

impl<'a> Unpinned<'a> {
    pub(crate) fn new(config: &'a Config) -> Self {
        Self { config, awaited: Vec::new(), by_namespace: BTreeMap::new() }
    }

    /// A pod gets at most one, since a second that carried nothing could bind where it cannot run.
    pub(crate) fn wish_of(
        &self,
        waiting: &Waiting<'a>,
        rooms: &Rooms<'a>,
    ) -> Option<AwaitedDevice<'a>> {
        let rooms = Vec::from_iter(rooms.iter().filter(|it| waiting.constraints.admit(it.node)));
        if rooms.iter().any(|room| room.is_contended) {
            return None;
        }
        let wishes = waiting.needs().map(|need| self.wish(need, waiting, &rooms));
        wishes.collect::<Option<Vec<_>>>()?.into_iter().next()
    }

    pub(crate) fn add(&mut self, namespace: &'a str, wish: &AwaitedDevice<'a>) {
        if self.awaited.iter_mut().any(|awaited| awaited.share(wish.need, &wish.reservation)) {
            return;
        }
        let count = self.by_namespace.entry(namespace).or_default();
        if *count < MAX_PER_NAMESPACE {
            *count += 1;
            self.awaited.push(wish.clone());
        }
    }

    pub(crate) fn into_reservations(self) -> impl Iterator<Item = NewReservation> {
        self.awaited.into_iter().map(|awaited| awaited.reservation)
    }

    /// Returns `None` if a reservation would only get a device that the pod cannot use.
    fn wish(
        &self,
        need: &'a Need,
        Waiting { pod, constraints, .. }: &Waiting<'_>,
        rooms: &[&NodeRoom<'a>],
    ) -> Option<AwaitedDevice<'a>> {
        let vendor = need.vendor();
        let devices = rooms.iter().flat_map(|room| &room.node.devices);
        let mut known = devices.filter(|it| vendor.is_none_or(|only| only == it.vendor)).peekable();
        let alone_on = |device| Some((Some(device), need.on(device, Amounts::default())?));
        let (model, used) = match known.peek() {
            Some(_) => known.find_map(alone_on)?,
            None => (None, Amounts::default()),
        };
        let resource = self.config.dynamic_resource(model.map(|it| it.vendor).or(vendor)?);
        let would_bind = |room: &&NodeRoom<'_>| {
            (room.free.get(&resource) > 0 || !room.unused(&resource).is_empty())
                && [CPU, MEMORY].iter().all(|name| pod.requests.get(name) <= room.free.get(name))
        };
        if need.names_devices() || rooms.iter().any(would_bind) {
            return None;
        }
        let reservation = NewReservation::unpinned(resource, constraints.clone(), &pod.requests);
        Some(AwaitedDevice { need, reservation, model, used })
    }
}

impl AwaitedDevice<'_> {
    /// Counts a need against this device, if it can do without its `own` reservation.
    fn share(&mut self, need: &Need, own: &NewReservation) -> bool {
        if !self.reservation.binds_wherever(own) {
            return false;
        }
        // One node is enough to learn the size of the devices from.
        let Some(model) = self.model else { return true };
        let Some(amounts) = need.on(model, self.used) else { return false };
        self.used = self.used.plus(amounts);
        true
    }
}
