//! Finds the condition that keeps a pod from each node, and the node that comes nearest to fitting.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_core::dra::Selector;
use shardgate_core::dra::capacity::ALL_SHARES;
use shardgate_core::reservation::DynamicDevice;
use shardgate_core::resource::is_extended;
use shardgate_core::vendor::Vendor;

use crate::objects::{Amounts, Demand, Need, Node, is_passing};
use crate::placement::{Judge, Placement};
use crate::room::{Access, DeviceRoom, NodeRoom};
use crate::waiting::Waiting;

const ANY_DEVICE: Judge<'static> = &|_, _| Some(0);

/// In the order in which they are tested, so a later one is nearer to fitting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Condition {
    // These would fail on an empty node too.
    Offered,
    Selector,
    Pick,
    Slicing,
    Size,
    Count,
    Together,
    NodeSize,
    Taint,
    // These fail for a fault or for maintenance.
    NodeInService,
    Health,
    // These fail because of other pods.
    Neighbours,
    Taken,
    Hold,
    FreeMemory,
    FreeCores,
    FreeHolders,
    FreeCount,
    FreeTogether,
    NodeRoom,
}

/// A condition that fails on one node, with its figures where it has any.
#[derive(Clone, Copy)]
pub(super) struct Lack<'a> {
    pub(super) condition: Condition,
    pub(super) about: About<'a>,
    pub(super) needed: u64,
    pub(super) found: u64,
}

#[derive(Clone, Copy)]
pub(super) enum About<'a> {
    /// The `dynamic` devices of this vendor, or of any.
    Devices(Option<Vendor>),
    Resource(&'a str),
    Pick(&'a Selector),
    /// The key alone, since a value often names a team.
    Taint(&'a str),
    Node,
}

/// What fails on the nodes that have been added.
pub(super) struct Diagnosis<'d, 'a> {
    pub(super) waiting: &'d Waiting<'a>,
    judge: Judge<'d>,
    nearest: Option<(Lack<'a>, &'a Node)>,
    /// The largest gap on a device that is too small for the pod even when it is empty.
    gap_on_smaller: Option<(Lack<'a>, &'a Node)>,
    /// On how many devices each condition is the first to fail. Without claims, it counts nodes.
    pub(super) tally: BTreeMap<Condition, usize>,
    /// What the pod's author could ask for instead.
    pub(super) resources: BTreeSet<&'a str>,
    pub(super) models: BTreeSet<&'a str>,
}

impl<'d, 'a> Diagnosis<'d, 'a> {
    pub(super) fn new(waiting: &'d Waiting<'a>, judge: Judge<'d>) -> Self {
        Self {
            waiting,
            judge,
            nearest: None,
            gap_on_smaller: None,
            tally: BTreeMap::new(),
            resources: BTreeSet::new(),
            models: BTreeSet::new(),
        }
    }

    /// For a node on which the pod does not fit.
    pub(super) fn add(&mut self, room: &NodeRoom<'a>) {
        let node = room.node;
        let lack = self.lack_on(room);
        if self.nearest.is_none_or(|other| self.rank((lack, node)) > self.rank(other)) {
            self.nearest = Some((lack, node));
        }
        if lack.condition == Condition::Offered {
            let offered = node.allocatable.iter().map(|(name, _)| name);
            return self.resources.extend(offered.filter(|name| is_extended(name)));
        }
        let Some(first) = self.waiting.needs().next() else {
            return *self.tally.entry(lack.condition).or_default() += 1;
        };
        for (position, DeviceRoom { device, .. }) in room.devices.iter().enumerate() {
            if is_of_vendor(first, device) {
                let own = lack_of_device(room, position, first, self.judge);
                let condition = own.map_or(lack.condition, |own| own.condition.min(lack.condition));
                *self.tally.entry(condition).or_default() += 1;
                if condition == Condition::Pick {
                    self.models.insert(&device.model);
                }
                if let Some(own) = own.filter(|own| own.condition == Condition::Size) {
                    self.add_smaller(room, position, own.needed);
                }
            }
        }
    }

    /// What the pod lacks on the node that comes nearest to fitting.
    pub(super) fn nearest(&self) -> Option<(Lack<'a>, &'a Node)> {
        let (lack, node) = self.nearest?;
        let larger_gap = self.gap_on_smaller.filter(|(gap, _)| {
            (gap.condition, gap.needed) == (lack.condition, lack.needed) && gap.found > lack.found
        });
        Some(larger_gap.unwrap_or((lack, node)))
    }

    /// What the pod lacks where there is no node at all.
    pub(super) fn lack_without_nodes(&self) -> Lack<'a> {
        unoffered(self.waiting, None).unwrap_or(Lack::new(Condition::Offered, About::Node))
    }

    /// The figures of a tainted node would make a remedy that does not work, so it comes last.
    fn rank(&self, (lack, node): (Lack<'_>, &Node)) -> (Condition, bool, i128) {
        let (condition, surplus) = lack.nearness();
        (condition, self.waiting.constraints.untolerated(node).all(is_passing), surplus)
    }

    fn add_smaller(&mut self, room: &NodeRoom<'a>, position: usize, needed: u64) {
        let device = &room.devices[position];
        let found = device.gap_mib();
        if self.gap_on_smaller.is_none_or(|(other, _)| found > other.found)
            && device.access <= Access::Free
            && (self.judge)(room, position).is_some()
            && self.waiting.may_run_on(room.node)
        {
            let gap = Lack::of_devices(Condition::FreeMemory, needed, found);
            self.gap_on_smaller = Some((gap, room.node));
        }
    }

    fn lack_on(&self, room: &NodeRoom<'a>) -> Lack<'a> {
        let waiting = self.waiting;
        let node = room.node;
        if let Some(lack) = unoffered(waiting, Some(node)) {
            return lack;
        }
        if !waiting.constraints.select(node) {
            return Lack::new(Condition::Selector, About::Node);
        }
        let fits = |room: &NodeRoom<'_>| Placement::find(room, waiting, ANY_DEVICE).is_some();
        let as_new = emptied(node, waiting, true);
        if !fits(&as_new) {
            return shortage(&as_new, waiting, ANY_DEVICE).when_empty();
        }
        if let Some(taint) = waiting.constraints.untolerated(node).min_by_key(|it| is_passing(it)) {
            let condition =
                if is_passing(taint) { Condition::NodeInService } else { Condition::Taint };
            return Lack::new(condition, About::Taint(&taint.key));
        }
        if !node.is_healthy() && !fits(&emptied(node, waiting, false)) {
            return Lack::new(Condition::Health, About::Node);
        }
        if !waiting.may_run_on(node) {
            return Lack::new(Condition::Neighbours, About::Node);
        }
        shortage(room, waiting, self.judge)
    }
}

impl<'a> Lack<'a> {
    fn new(condition: Condition, about: About<'a>) -> Self {
        Self { condition, about, needed: 0, found: 0 }
    }

    fn of_devices(condition: Condition, needed: u64, found: u64) -> Self {
        Self { condition, about: About::Devices(None), needed, found }
    }

    fn nearness(&self) -> (Condition, i128) {
        (self.condition, i128::from(self.found) - i128::from(self.needed))
    }

    /// On an empty node, what is free is all that there is.
    fn when_empty(self) -> Self {
        let condition = match self.condition {
            Condition::FreeCount => Condition::Count,
            Condition::FreeTogether => Condition::Together,
            Condition::NodeRoom => Condition::NodeSize,
            other => other,
        };
        Self { condition, ..self }
    }
}

/// The first thing that the pod asks for and the node has none of. `found` counts those before it.
fn unoffered<'a>(waiting: &Waiting<'a>, node: Option<&Node>) -> Option<Lack<'a>> {
    let devices = node.map_or(&[][..], |node| &node.devices);
    let of_claims = waiting.needs().map(|need| {
        (About::Devices(need.vendor()), devices.iter().any(|it| is_of_vendor(need, it)))
    });
    let names = waiting.pod.requests.iter().map(|(name, _)| name).filter(|it| is_extended(it));
    let of_names = names.map(|it| (About::Resource(it), node.is_some_and(|node| node.lists(it))));
    let mut all = of_claims.chain(of_names).enumerate();
    let (found, (about, _)) = all.find(|(_, (_, is_offered))| !is_offered)?;
    Some(Lack { condition: Condition::Offered, about, needed: 0, found: found as u64 })
}

fn is_of_vendor(need: &Need, device: &DynamicDevice) -> bool {
    need.vendor().is_none_or(|vendor| vendor == device.vendor)
}

/// The node with no pod on it. If it `is_repaired`, its unhealthy devices count too.
fn emptied<'a>(node: &'a Node, waiting: &Waiting<'_>, is_repaired: bool) -> NodeRoom<'a> {
    let mut empty = NodeRoom::new(0, node, |_| false);
    if is_repaired {
        empty.free.add(&node.unhealthy);
    }
    // So that a claim needs no reservation, and a pod for whole devices finds none.
    let access = if waiting.is_for_whole_devices() { Access::Free } else { Access::Reserved };
    for room in &mut empty.devices {
        room.used = Amounts::default();
        room.access =
            if is_repaired || room.device.is_usable { access } else { Access::Unavailable };
    }
    // A device that slices have without a reservation is missing from the node's count.
    for DynamicDevice { resource, .. } in &node.devices {
        let working = empty.devices.iter().filter(|it| it.access == access);
        let count = working.filter(|it| it.device.resource == *resource).count() as i64;
        empty.free.set(resource, count.max(empty.free.get(resource)));
    }
    empty
}

/// Why the pod does not fit into this room.
fn shortage<'a>(room: &NodeRoom<'a>, waiting: &Waiting<'a>, judge: Judge<'_>) -> Lack<'a> {
    let of_resource = |condition, (name, needed): (&'a str, i64)| {
        let unused = room.unused(name).into_iter().filter(|it| judge(room, *it).is_some());
        let found = room.free.get(name).max(0) as u64 + unused.count() as u64;
        let lack = Lack { condition, about: About::Resource(name), needed: needed as u64, found };
        (lack.found < lack.needed).then_some(lack)
    };
    let requests = || waiting.pod.requests.iter();
    let mut extended = requests().filter(|(name, _)| is_extended(name));
    let together = || {
        let needed = waiting.needs().map(Need::least_mib).sum();
        let found = room.devices.iter().map(DeviceRoom::gap_mib).sum();
        let fit = Placement::of_claims(room, waiting, judge).is_some();
        (!fit).then_some(Lack::of_devices(Condition::FreeTogether, needed, found))
    };
    extended
        .find_map(|request| of_resource(Condition::FreeCount, request))
        .or_else(|| waiting.demands.iter().find_map(|demand| lack_of_claim(room, demand, judge)))
        .or_else(together)
        .or_else(|| requests().find_map(|request| of_resource(Condition::NodeRoom, request)))
        // The scheduler has given a device out whole, and the plugin has yet to say which.
        .unwrap_or(Lack::of_devices(Condition::Taken, 0, 0))
}

/// Absent if the claim would fit alone.
fn lack_of_claim<'a>(
    room: &NodeRoom<'_>,
    demand: &'a Demand,
    judge: Judge<'_>,
) -> Option<Lack<'a>> {
    let needed = demand.needs.len();
    demand.needs.iter().find_map(|need| {
        let mut nearest = None::<Lack<'_>>;
        let mut sizes = Vec::new();
        for (position, DeviceRoom { device, .. }) in room.devices.iter().enumerate() {
            match lack_of_device(room, position, need, judge) {
                None => sizes.push(device.memory_mib),
                Some(lack) if nearest.is_none_or(|it| lack.nearness() > it.nearness()) => {
                    nearest = Some(lack)
                }
                Some(_) => {}
            }
        }
        // The devices are in the order of their sizes.
        let groups = sizes.chunk_by(|a, b| a == b || !demand.needs_one_size);
        let Some(found) = groups.map(<[u64]>::len).max() else { return nearest };
        let alike = demand.needs.iter().filter(|other| *other == need).count();
        (found < alike).then(|| Lack::of_devices(Condition::FreeCount, needed as u64, found as u64))
    })
}

/// Absent if the device can serve the need. Of several alternatives, the nearest counts.
fn lack_of_device<'a>(
    room: &NodeRoom<'_>,
    position: usize,
    need: &'a Need,
    judge: Judge<'_>,
) -> Option<Lack<'a>> {
    let DeviceRoom { device, used, access, .. } = room.devices[position];
    if !is_of_vendor(need, device) {
        return Some(Lack::new(Condition::Offered, About::Devices(need.vendor())));
    }
    let lack = |condition, needed, found| Some(Lack::of_devices(condition, needed, found));
    let size = device.slices.map_or(0, |room| room.memory_mib);
    let of_alternatives = need.alternatives().iter().map(|alternative| {
        if let Some(selector) = alternative.refusing(device) {
            return Some(Lack::new(Condition::Pick, About::Pick(selector)));
        }
        let Some(needed) = alternative.amounts_on(device) else {
            return lack(Condition::Slicing, 0, 0);
        };
        if !needed.fit_into(device) {
            lack(Condition::Size, needed.memory_mib, size)
        } else if access == Access::Unavailable && !device.is_usable {
            lack(Condition::Health, 0, 0)
        } else if access > Access::Free || used.are_exclusive() {
            lack(Condition::Taken, 0, 0)
        } else if judge(room, position).is_none() {
            lack(Condition::Hold, 0, 0)
        } else if used.memory_mib + needed.memory_mib > size {
            lack(Condition::FreeMemory, needed.memory_mib, size.saturating_sub(used.memory_mib))
        } else if used.cores + needed.cores > 100 {
            lack(Condition::FreeCores, needed.cores, 100_u64.saturating_sub(used.cores))
        } else if used.shares + needed.shares > ALL_SHARES {
            let holders = device.slices.map_or(1, |room| room.holders);
            lack(Condition::FreeHolders, u64::from(needed.shares == ALL_SHARES), holders.into())
        } else {
            None
        }
    });
    of_alternatives.collect::<Option<Vec<_>>>()?.into_iter().max_by_key(Lack::nearness)
}
