//! The reservations for slices that no node has room for.
//!
//! They stay Pending. That makes an autoscaler add a node, and keeps the slices' turn when a device
//! is freed.

use std::collections::BTreeMap;

use shardgate_core::config::Config;
use shardgate_core::reservation::DynamicDevice;

use crate::constraints::Constraints;
use crate::objects::{Amounts, CPU, MEMORY, Need, Pod, Resources};
use crate::queue::Waiting;
use crate::request::NewReservation;
use crate::room::{NodeRoom, Rooms};

/// Bounds the pods that one tenant can make us create. More follow as these are bound.
const MAX_PER_NAMESPACE: usize = 32;

pub(crate) struct Unpinned<'a> {
    config: &'a Config,
    awaited: Vec<AwaitedDevice<'a>>,
    by_namespace: BTreeMap<&'a str, usize>,
}

/// The device that one reservation will get. Slices with the same constraints share it.
struct AwaitedDevice<'a> {
    reservation: NewReservation,
    constraints: Constraints,
    first_pod: &'a Pod,
    /// A device that it should be like. Absent if there is no node to tell by.
    model: Option<&'a DynamicDevice>,
    used: Amounts,
}

/// A need, and what a reservation for it would ask for.
struct Wish<'a> {
    need: &'a Need,
    resource: String,
    model: Option<&'a DynamicDevice>,
}

impl<'a> Unpinned<'a> {
    pub(crate) fn new(config: &'a Config) -> Self {
        Self { config, awaited: Vec::new(), by_namespace: BTreeMap::new() }
    }

    pub(crate) fn add(&mut self, waiting: &Waiting<'a>, rooms: &Rooms<'a>) {
        let rooms = Vec::from_iter(rooms.values().filter(|it| waiting.constraints.admit(it.node)));
        if rooms.iter().any(|room| room.is_contended) {
            return;
        }
        let wishes = waiting.claims.iter().map(|claim| {
            claim.needs.iter().map(|need| self.wish(need, waiting.pod, &rooms)).collect()
        });
        let Some(by_claim) = wishes.collect::<Option<Vec<Vec<Wish<'_>>>>>() else { return };
        for wishes in by_claim {
            let mut of_claim = Vec::new();
            for wish in wishes {
                let joined = self.join(waiting, &wish, &of_claim);
                of_claim.extend(joined.or_else(|| self.open(waiting, wish)));
            }
        }
    }

    pub(crate) fn into_reservations(self) -> impl Iterator<Item = NewReservation> {
        self.awaited.into_iter().map(|awaited| awaited.reservation)
    }

    /// Returns `None` if a reservation would only get a device that the pod cannot use.
    fn wish(&self, need: &'a Need, pod: &Pod, rooms: &[&NodeRoom<'a>]) -> Option<Wish<'a>> {
        let vendor = need.vendor();
        let devices = rooms.iter().flat_map(|room| &room.node.devices);
        let mut known = devices.filter(|it| vendor.is_none_or(|only| only == it.vendor)).peekable();
        let model = match known.peek() {
            Some(_) => Some(known.find(|device| need.on(device, Amounts::default()).is_some())?),
            None => None,
        };
        let resource = self.config.dynamic_resource(model.map(|it| it.vendor).or(vendor)?);
        let would_bind = |room: &&NodeRoom<'_>| {
            (room.free.get(&resource) > 0 || !room.idle(&resource).is_empty())
                && [CPU, MEMORY].iter().all(|name| pod.requests.get(name) <= room.free.get(name))
        };
        if rooms.iter().any(would_bind) { None } else { Some(Wish { need, resource, model }) }
    }

    /// Returns the position of the device, which is none of those in `of_claim`.
    fn join(
        &mut self,
        waiting: &Waiting<'_>,
        wish: &Wish<'_>,
        of_claim: &[usize],
    ) -> Option<usize> {
        for (position, awaited) in self.awaited.iter_mut().enumerate() {
            let is_alike = awaited.reservation.resource == wish.resource
                && awaited.constraints == waiting.constraints;
            if !is_alike || of_claim.contains(&position) {
                continue;
            }
            match awaited.model.map(|model| wish.need.on(model, awaited.used)) {
                Some(Some(amounts)) => awaited.used = awaited.used.plus(amounts),
                // One node is enough to learn the size of the devices from.
                None if awaited.first_pod.uid != waiting.pod.uid => {}
                _ => continue,
            }
            return Some(position);
        }
        None
    }

    fn open(&mut self, waiting: &Waiting<'a>, wish: Wish<'a>) -> Option<usize> {
        let Waiting { pod, constraints, .. } = waiting;
        let count = self.by_namespace.entry(&pod.namespace).or_default();
        if *count == MAX_PER_NAMESPACE {
            return None;
        }
        *count += 1;
        let is_carried = self.awaited.last().is_some_and(|last| last.first_pod.uid == pod.uid);
        let requests = if is_carried { &Resources::default() } else { &pod.requests };
        let used = wish.model.and_then(|model| wish.need.on(model, Amounts::default()));
        self.awaited.push(AwaitedDevice {
            reservation: NewReservation::unpinned(wish.resource, constraints.clone(), requests),
            constraints: constraints.clone(),
            first_pod: pod,
            model: wish.model,
            used: used.unwrap_or_default(),
        });
        Some(self.awaited.len() - 1)
    }
}
