//! How much room is left on each node, by model and resource.

use std::collections::BTreeMap;

use shardgate_core::node::{InjectionReport, ShardDescription};
use shardgate_core::text::Interned;
use shardgate_core::vendor::Vendor;

use crate::fit::{Candidate, Fit};
use crate::objects::{Amounts, Node, is_passing};
use crate::room::{Access, DeviceRoom, NodeRoom};

/// Devices of one model that pods ask for by one name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pool {
    /// Empty if it is unknown.
    pub model: String,
    pub resource: String,
}

/// Of one pool. It counts `dynamic` devices, and the shards of any other mode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Capacity {
    pub total: u64,
    /// They are unhealthy or cordoned, or their node takes no pod for now. None of their room is free.
    pub out_of_service: u64,
    /// A pod can have all of each.
    pub free: u64,
    /// These two are unknown of replicas, and of shards of several sizes on one node.
    pub memory_mib: Option<u64>,
    pub free_memory_mib: Option<u64>,
    /// The largest slice that fits, and its node.
    pub largest_gap: Option<(u64, Interned)>,
}

impl Fit<'_> {
    /// Each pool, with its capacity on each node that has some of it.
    pub fn capacity(&self) -> BTreeMap<Pool, Vec<(Interned, Capacity)>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for room in self.rooms.iter() {
            for (pool, capacity) in of_node(room) {
                all.entry(pool).or_default().push((room.node.name.clone(), capacity));
            }
        }
        all
    }

    /// Whether a pod asks for devices that this node's part of a pool could serve, were it empty.
    pub fn could_use(&self, candidate: &Candidate, pool: &Pool, node: &Interned) -> bool {
        let devices = self.rooms.get(node).into_iter().flat_map(|room| &room.node.devices);
        let mut devices = devices.filter(|it| *it.model == pool.model);
        let needs = || candidate.demands.iter().flat_map(|demand| &demand.needs);
        candidate.resources().any(|(name, _)| name == pool.resource)
            || devices.any(|device| needs().any(|it| it.on(device, Amounts::default()).is_some()))
    }
}

impl Capacity {
    pub fn add(&mut self, other: &Self) {
        let sum =
            |a: Option<u64>, b: Option<u64>| a.into_iter().chain(b).reduce(u64::saturating_add);
        self.total += other.total;
        self.out_of_service += other.out_of_service;
        self.free += other.free;
        self.memory_mib = sum(self.memory_mib, other.memory_mib);
        self.free_memory_mib = sum(self.free_memory_mib, other.free_memory_mib);
        let mib = |gap: &Option<(u64, Interned)>| gap.as_ref().map(|(mib, _)| *mib);
        if mib(&other.largest_gap) > mib(&self.largest_gap) {
            self.largest_gap.clone_from(&other.largest_gap);
        }
    }

    fn of_device(room: &DeviceRoom<'_>, node: &Node, is_open: bool) -> Self {
        let device = room.device;
        let works = is_open && device.is_usable;
        let is_free = works && room.access <= Access::Free && room.is_empty();
        let gap = if works && room.access <= Access::Free { room.gap_mib() } else { 0 };
        let memory_mib = device.slices.map_or(device.memory_mib, |slices| slices.memory_mib);
        Self {
            total: 1,
            out_of_service: u64::from(!works),
            free: u64::from(is_free),
            memory_mib: Some(memory_mib),
            free_memory_mib: Some(if is_free { memory_mib } else { gap }),
            largest_gap: (gap > 0).then(|| (gap, node.name.clone())),
        }
    }
}

fn of_node(room: &NodeRoom<'_>) -> BTreeMap<Pool, Capacity> {
    let node = room.node;
    let is_open = !node.taints.iter().any(is_passing);
    let mut pools = BTreeMap::<_, Capacity>::new();
    for room in &room.devices {
        let pool = Pool {
            model: room.device.model.to_string(),
            resource: room.device.resource.to_string(),
        };
        pools.entry(pool).or_default().add(&Capacity::of_device(room, node, is_open));
    }
    for (name, vendor, total) in node.other_shards() {
        let unhealthy = node.unhealthy.get(name).clamp(0, total as i64) as u64;
        // The node's count covers its `dynamic` devices too, where both have the plain name.
        let dynamic = room.devices.iter().filter(|it| *it.device.resource == name);
        let unreserved = dynamic.filter(|it| it.access == Access::Free && it.is_empty()).count();
        let unheld = (room.free.get(name) - unreserved as i64).clamp(0, total as i64) as u64;
        let free = if is_open { unheld } else { 0 };
        let ShardDescription { model, memory_mib } = describe(node, vendor, name);
        let capacity = Capacity {
            total,
            out_of_service: if is_open { unhealthy } else { total },
            free,
            memory_mib: memory_mib.map(|mib| mib.saturating_mul(total)),
            free_memory_mib: memory_mib.map(|mib| mib.saturating_mul(free)),
            largest_gap: memory_mib.filter(|_| free > 0).map(|mib| (mib, node.name.clone())),
        };
        pools.entry(Pool { model, resource: name.to_owned() }).or_default().add(&capacity);
    }
    pools
}

/// One description for all of a node's shards of a resource. Nothing tells which of them are free.
fn describe(node: &Node, vendor: Vendor, resource: &str) -> ShardDescription {
    let report = node.injection.as_ref().and_then(|text| serde_json::from_str(text).ok());
    let InjectionReport { mut shards, .. } = report.unwrap_or_default();
    let mut all = Vec::from_iter(shards.remove(resource).into_iter().flatten());
    if all.len() == 1 {
        return all.remove(0);
    }
    let mut models = Vec::from_iter(all.into_iter().map(|it| it.model));
    models.dedup();
    // Where another plugin serves them, feature discovery may have labelled the node.
    let labelled = node.label(&format!("{}.product", vendor.profile().base));
    let model = if models.is_empty() { labelled.cloned() } else { Some(models.join(" or ")) };
    ShardDescription { model: model.unwrap_or_default(), memory_mib: None }
}
