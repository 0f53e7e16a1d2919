//! Applies the rules to a device, which gives the shards that it should offer.
//!
//! This is only what the configuration asks for. The ledger decides when it is advertised.

mod partitions;
mod slices;

use std::collections::BTreeSet;
use std::sync::Arc;

use shardgate_core::config::{Candidate, Config, Mode, Naming, Rule};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::Vendor;
use shardgate_core::{resource, shard};

pub(crate) use self::slices::compute_units;
use crate::model::{Device, DeviceWithFiles, Layout, NodeFacts, Obstacle, Shard, ShardKind, Terms};

/// `libraries` are the paths of the enforcers that the host has. `discrete` are the vendors of which
/// the node has a device that is not integrated.
pub(crate) fn lay_out(
    config: &Config,
    libraries: &BTreeSet<String>,
    node: &NodeFacts,
    discrete: &BTreeSet<Vendor>,
    (mut device, files): DeviceWithFiles,
) -> Layout {
    if let Some(size) = config.node.integrated_memory.filter(|_| device.integrated) {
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
    let shards = match &rule.mode {
        Mode::Hidden => Ok(Vec::new()),
        Mode::Partitioned { templates, naming } => {
            partitions::cut(&device, &rule, templates, *naming)
        }
        _ if device.mig.is_some() => Err(Obstacle::Withheld(Problem::new(
            Code::MigOn,
            "MIG is on",
            "use `mode: partitioned`",
        ))),
        Mode::Sliced { slices, enforcer } => {
            slices::cut(libraries, &device, &rule, slices, enforcer)
        }
        Mode::Shared { shards, naming } => Ok(replicas(&device, &rule, shards.get(), *naming)),
        Mode::Dynamic { holders, enforcer } => {
            Ok(slices::dynamic(libraries, &device, &rule, holders.get(), enforcer))
        }
        Mode::Scheduled { shards, scheduler, enforcer } => {
            slices::scheduled(libraries, &device, &rule, shards.get(), scheduler.slicing, enforcer)
        }
        Mode::Whole => {
            let resource = rule.resource.as_deref().unwrap_or(vendor.profile().base).to_owned();
            let id = shard::id(&device.name(), 1);
            Ok(vec![Shard::new(id, resource, ShardKind::Whole, rule.policy)])
        }
    };
    let cordoned = node.cordon.iter().any(|it| device.is_called(it));
    Layout { device, files, rule, shards, cordoned }
}

fn replicas(device: &Device, rule: &Rule, count: u16, naming: Naming) -> Vec<Shard> {
    let (base, name) = (device.vendor.profile().base, device.name());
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
