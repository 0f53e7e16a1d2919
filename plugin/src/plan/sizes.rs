//! Tells the webhook how large the node's devices and shards are, so that it can route and charge.

use shardgate_core::config::MemoryAmount;
use shardgate_core::node::{InjectionReport, ShardDescription};

use super::device::PlannedDevice;
use crate::model::{ShardKind, Terms};

/// A replica has no limit, and costs an equal share among the device's `replicas`.
pub(super) fn report_sizes(report: &mut InjectionReport, planned: &PlannedDevice, replicas: u64) {
    let device = &planned.layout.device;
    let raise = |most: &mut u64, mib: u64| *most = mib.max(*most);
    // A claim keeps the sizes that it was written for, so a passing fault must not hide one.
    if let Some(capacity) = &planned.offer.capacity
        && !capacity.is_retired
    {
        let whole_mib = capacity.terms.whole.as_ref().map(|quota| quota.memory_mib);
        report.dynamic_mib.entry(device.vendor).or_default().extend(whole_mib);
        if planned.can_serve_claims() {
            let published = report.published_mib.get_or_insert_default();
            published.entry(device.vendor).or_default().extend(whole_mib);
        }
        if let Some((whole_mib, reserved_mib)) = whole_mib.zip(device.reserved_mib) {
            let by_size = report.reserved_mib.entry(device.vendor).or_default();
            raise(by_size.entry(whole_mib).or_default(), reserved_mib);
        }
    }
    if planned.offer.capacity.is_none() {
        for Terms { resource, kind, .. } in planned.offer.shards.iter().map(|it| &*it.shard.terms) {
            let has_limit = !matches!(kind, ShardKind::Replica | ShardKind::Scheduled(_));
            report.shards.entry(resource.clone()).or_default().insert(ShardDescription {
                model: device.model.clone(),
                memory_mib: if has_limit { kind.memory_mib(device, replicas) } else { None },
            });
        }
    }
    let Some(device_mib) = device.memory_mib else { return };
    if !planned.offer.is_empty() {
        raise(report.device_mib.entry(device.vendor).or_default(), device_mib);
    }
    for Terms { resource, kind, .. } in planned.offer.shards.iter().map(|it| &*it.shard.terms) {
        let cores = if let ShardKind::Slice(quota) = kind { quota.cores } else { 0 };
        let of_cores = MemoryAmount::Part(u32::from(cores) * 100).mib_of(device_mib);
        if let Some(mib) = kind.memory_mib(device, replicas) {
            raise(report.shard_mib.entry(resource.clone()).or_default(), mib.max(of_cores));
        }
    }
}
