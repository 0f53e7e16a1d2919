//! Applies the rules to a device, which gives what it should offer.
//!
//! This is only what the configuration asks for. The ledger decides when it is advertised.

mod partitions;
mod slices;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shardgate_core::config::{Candidate, Config, Mode, Naming, Rule};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::Vendor;
use shardgate_core::{resource, shard};

pub(crate) use self::slices::compute_units;
use crate::model::{
    CapacityTerms, Device, DeviceWithFiles, Layout, NodeFacts, Obstacle, Offer, Shard, ShardKind,
    Terms,
};

/// `libraries` are the paths of the enforcers that the host has. `discrete` are the vendors of which
/// the node has a device that is not integrated.
pub(crate) fn lay_out(
    config: &Config,
    libraries: &BTreeSet<String>,
    node: &NodeFacts,
    discrete: &BTreeSet<Vendor>,
    found: &DeviceWithFiles,
) -> Layout {
    let (mut device, files) = found.clone();
    if let Some(size) = config.node.integrated_memory
        && device.integrated
    {
        let usable = device.memory_mib.unwrap_or(0);
        device.memory_mib = Some(size.mib_of(usable)).filter(|mib| *mib > 0);
    }
    let vendor = device.vendor;
    let rule = config.rule_for(&Candidate {
        vendor,
        index: device.index,
        uuid: &device.uuid,
        model: &device.model,
        mig: device.mig.is_some(),
        is_secondary: device.integrated && discrete.contains(&vendor),
        node_labels: &node.labels,
    });
    let offer = match &rule.mode {
        Mode::Hidden => Ok(Offer::NOTHING),
        Mode::Partitioned { templates, naming } => {
            partitions::cut(&device, &rule, templates, *naming).map(Offer::of_shards)
        }
        _ if device.mig.is_some() => {
            let problem = Problem::new(Code::MigOn, "MIG is on", "use `mode: partitioned`");
            Err(Obstacle::Withheld(problem))
        }
        Mode::Sliced { slices, enforcer } => {
            slices::cut(libraries, &device, &rule, slices, enforcer).map(Offer::of_shards)
        }
        Mode::Shared { shards, naming } => {
            Ok(Offer::of_shards(replicas(&device, &rule, shards.get(), *naming)))
        }
        Mode::Dynamic { holders, enforcer } => {
            let whole = slices::whole_quota(libraries, &device, enforcer);
            let holders = if whole.is_some() { holders.get() } else { 1 };
            let terms = CapacityTerms { holders, whole, allocation: rule.policy.allocation };
            let shards = vec![whole_shard(&device, &rule, config.dynamic_resource(vendor))];
            Ok(Offer { shards, capacity: Some(terms) })
        }
        Mode::Scheduled { shards, scheduler, enforcer } => {
            slices::scheduled(libraries, &device, &rule, shards.get(), scheduler.slicing, enforcer)
                .map(Offer::of_shards)
        }
        Mode::Whole => {
            let resource = rule.resource.as_deref().unwrap_or(vendor.profile().base).to_owned();
            Ok(Offer::of_shards(vec![whole_shard(&device, &rule, resource)]))
        }
    };
    let cordoned = node.cordon.iter().any(|it| device.is_called(it));
    Layout { device, files, rule, offer, cordoned }
}

/// The IDs of one resource must be injected alike, though each rule may inject claims in its own
/// way. So the ID of a `dynamic` device takes its terms from the first `whole` device of that
/// resource, or else from the first `dynamic` one.
pub(super) fn align_dynamic_shards(layouts: &mut [Layout]) {
    let mut offers = Vec::from_iter(layouts.iter_mut().flat_map(|layout| &mut layout.offer));
    offers.sort_by_key(|offer| offer.capacity.is_some());
    let mut by_resource = BTreeMap::new();
    for Offer { shards, capacity } in offers {
        for Shard { terms, .. } in shards.iter_mut().filter(|it| it.terms.kind == ShardKind::Whole)
        {
            let first = by_resource.entry(terms.resource.clone()).or_insert_with(|| terms.clone());
            if capacity.is_some() {
                *terms = first.clone();
            }
        }
    }
}

fn whole_shard(device: &Device, rule: &Rule, resource: String) -> Shard {
    Shard::new(shard::id(&device.name(), 1), resource, ShardKind::Whole, rule.policy)
}

fn replicas(device: &Device, rule: &Rule, count: u16, naming: Naming) -> Vec<Shard> {
    let base = device.vendor.profile().base;
    let name = device.name();
    let terms =
        |resource| Arc::new(Terms { resource, kind: ShardKind::Replica, policy: rule.policy });
    let pool = terms(rule.resource.clone().unwrap_or(resource::pooled(base)));
    let own = terms(resource::per_device(base, device.index));
    let shard = |number: u16| {
        // Under `naming: both`, odd replicas are pooled and even ones are per device. That way no
        // ID moves to another resource when `shards` changes.
        let is_own =
            naming == Naming::PerDevice || naming == Naming::Both && number.is_multiple_of(2);
        Shard { id: shard::id(&name, number), terms: if is_own { &own } else { &pool }.clone() }
    };
    (1..=count).map(shard).collect()
}
