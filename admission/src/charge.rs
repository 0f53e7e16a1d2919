//! Charges each container for the device memory that it takes, so that one quota can cap them all.
//!
//! The node is not chosen yet, so a request costs the most that it could get on any node. A slice
//! costs the larger of its shares of memory and of cores, since either keeps others off the device.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_core::config::{Mode, Slicing};
use shardgate_core::resource::{
    self, Kind, MEMORY_COUNTER, MEMORY_COUNTER_CAPACITY, VNPU_CORES, VNPU_MEMORY,
};
use shardgate_core::vendor::Vendor;

use crate::cluster::UNKNOWN_DEVICE_MIB;
use crate::context::Context;
use crate::corrections::{Change, Corrections};
use crate::offered::OfferedShards;
use crate::parse::change_of_resources;
use crate::pod::{PodContainer, at_once};
use crate::request::{CORES_PERCENT, MEMORY_MIB, MEMORY_PERCENT, Resource};
use crate::target::{Recipient, Target};

/// How many devices `all` stands for, if no node has told us.
const UNKNOWN_DEVICES: usize = 8;

/// The MiB that each container is charged, which are 0 without `memoryQuota`.
///
/// A quota counts only the larger of an init container's amount and the others'. But the pod holds
/// an init container's shards to its end, and the others reuse only those of the same resource. The
/// first container pays for the rest.
pub(crate) fn of_each(context: &Context<'_>, recipients: &[Recipient<'_>]) -> Vec<u64> {
    if !context.config.admission.charges_memory() {
        return vec![0; recipients.len()];
    }
    let mut by_name = BTreeMap::<&str, Vec<_>>::new();
    let mut charges = Vec::new();
    for recipient in recipients {
        let mut sum = 0.0;
        for target in &recipient.targets {
            let mib = cost(context, recipient, target);
            by_name.entry(name_of(target)).or_default().push((recipient.container, mib));
            sum += mib;
        }
        charges.push((recipient.container, sum));
    }
    let held: f64 = by_name.into_values().map(at_once).sum();
    if held > at_once(charges.clone()) {
        let lasting = charges.iter().filter(|(container, _)| !container.runs_alone());
        charges[0].1 += held - lasting.map(|(_, mib)| mib).sum::<f64>();
    }
    charges.iter().map(|(_, mib)| (mib.ceil() as u64).min(MEMORY_COUNTER_CAPACITY)).collect()
}

/// Finds the containers that are charged less than they cost.
pub(crate) fn check(context: &Context<'_>, all: &[Recipient<'_>], violations: &mut Corrections) {
    for (Recipient { container, .. }, mib) in all.iter().zip(of_each(context, all)) {
        // The API server refuses a request that differs from its limit, so one look is enough.
        if container.count_of(MEMORY_COUNTER).unwrap_or(0) < mib {
            violations.record(change(*container, mib));
        }
    }
}

pub(crate) fn change(container: PodContainer<'_>, mib: u64) -> Change {
    change_of_resources(container, format!("charged {mib} MiB as {MEMORY_COUNTER}"))
}

/// Containers reuse each other's devices only if they ask for them by the same name.
fn name_of<'t>(target: &'t Target<'_>) -> &'t str {
    match target {
        Target::Resource(resource) => &resource.name,
        Target::Claim(claim) => &claim.name,
        Target::Variable(_, listed) => listed.annotation,
    }
}

fn cost(context: &Context<'_>, recipient: &Recipient<'_>, target: &Target<'_>) -> f64 {
    match target {
        Target::Resource(resource) => match resource.vendor {
            Some(vendor) if !resource.is_amount() => {
                of_shard(context, recipient, vendor, resource) * resource.count as f64
            }
            _ => 0.0,
        },
        Target::Claim(claim) => claim.spec.cost_mib(largest_device(context, claim.vendor)),
        Target::Variable(vendor, listed) => {
            let known = context.nodes().and_then(|nodes| nodes.indexes.get(vendor));
            let all = known.into_iter().flatten().map(BTreeSet::len).max();
            let count = listed.indexes.as_ref().map(BTreeSet::len).or(all);
            largest_device(context, *vendor) * count.unwrap_or(UNKNOWN_DEVICES) as f64
        }
    }
}

/// What the nodes report for one shard, or else what its name suggests.
fn of_shard(
    context: &Context<'_>,
    recipient: &Recipient<'_>,
    vendor: Vendor,
    resource: &Resource<'_>,
) -> f64 {
    let offering = context.node_kinds().filter(|kind| kind.offers(&resource.name));
    // Nothing is reported of the devices that another plugin serves.
    let reported = offering.map(|kind| kind.injection.as_ref()?.shard_mib.get(&resource.name));
    let mut device = largest_device(context, vendor);
    if reported.clone().any(|mib| mib.is_none()) {
        device = device.max(UNKNOWN_DEVICE_MIB as f64);
    }
    let estimate = estimate(context, recipient, vendor, resource, device);
    if resource.is_vnpu() {
        return estimate;
    }
    reported.map(|mib| mib.map_or(estimate, |mib| *mib as f64)).reduce(f64::max).unwrap_or(estimate)
}

fn estimate(
    context: &Context<'_>,
    recipient: &Recipient<'_>,
    vendor: Vendor,
    resource: &Resource<'_>,
    device: f64,
) -> f64 {
    let stated = |name: &str| Some(recipient.resources().find(|it| it.name == name)?.count as f64);
    let of_cores =
        |percent: Option<f64>| (device * percent.unwrap_or(0.0).min(100.0) / 100.0).floor();
    match resource.kind {
        None if resource.is_vnpu() => {
            // Several vNPUs are whole chips, and hard slicing may round one up to a whole chip.
            let is_exact = resource.count == 1 && !context.slices_vnpus(Slicing::Hard);
            let of_memory = match stated(VNPU_MEMORY) {
                Some(gib) if is_exact => gib * 1024.0,
                _ => device,
            };
            of_memory.max(of_cores(stated(VNPU_CORES)))
        }
        Some(Kind::AnySlice) => {
            let need = |key| stated(&resource::sliced(vendor.profile().base, key));
            let part = need(MEMORY_PERCENT).map_or(1.0, |percent| percent / 100.0);
            need(MEMORY_MIB).unwrap_or(device * part).max(of_cores(need(CORES_PERCENT)))
        }
        Some(Kind::Size(name)) => {
            let size = OfferedShards::of(context, vendor).and_then(|offered| offered.size(name));
            size.map_or(device, |size| {
                let of_memory = size.memory.mib_of(device as u64) as f64;
                of_memory.max(of_cores(Some(size.cores.into())))
            })
        }
        Some(Kind::Profile(profile)) => gib_in(profile).map_or(device, |gib| gib * 1024.0),
        Some(Kind::Shared) => device / f64::from(fewest_replicas(context, vendor)),
        _ => device,
    }
}

fn largest_device(context: &Context<'_>, vendor: Vendor) -> f64 {
    let largest = context.reports().filter_map(|report| report.device_mib.get(&vendor)).max();
    largest.copied().unwrap_or(UNKNOWN_DEVICE_MIB) as f64
}

fn fewest_replicas(context: &Context<'_>, vendor: Vendor) -> u16 {
    let replicas = |mode: &Mode| match mode {
        Mode::Shared { shards, .. } => Some(shards.get()),
        _ => None,
    };
    let configured = context.rules_of(vendor).filter_map(|rule| replicas(&rule.mode)).min();
    configured.or(replicas(&Mode::default())).unwrap_or(1)
}

/// The memory in a profile's name: `mig-1g.10gb` has 10, and `vir10_3c_32g` has 32.
fn gib_in(profile: &str) -> Option<f64> {
    let unit = if profile.starts_with("mig-") { "gb" } else { "g" };
    let gib: u16 =
        profile.split(['.', '_']).find_map(|part| part.strip_suffix(unit)?.parse().ok())?;
    (gib > 0).then_some(gib.into())
}
