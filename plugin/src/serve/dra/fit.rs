//! Decides what a claim gets of each device, or why it cannot have it. Nothing here does I/O.
//!
//! The scheduler has already fitted the claim. We check again, because it frees a force-deleted
//! pod's share while that pod still runs, and some of its releases can give a share out twice.

use std::sync::Arc;

use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use shardgate_core::dra::{self, DRIVER, capacity};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::quantity;
use shardgate_core::text::quoted;
use shardgate_k8s::dra::Unsupported;

use crate::model::{Device, Enforcement, Part, PreparedClaim, PreparedClaims, Quota};
use crate::plan::PlannedDevice;
use crate::plan::offer::compute_units;

/// What the scheduler has given a claim of our devices.
pub(super) fn allocated(
    claim: &ResourceClaim,
) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
    let allocation = claim.status.as_ref().and_then(|status| status.allocation.as_ref());
    let results = allocation.and_then(|allocation| allocation.devices.as_ref()?.results.as_ref());
    results.into_iter().flatten().filter(|result| result.driver == DRIVER)
}

/// A refusal that only another allocation can get past.
pub(super) fn lost(code: Code, cause: impl Into<String>) -> Problem {
    Problem::new(code, cause, "create the pod again")
}

/// A refusal that passes by itself.
pub(super) fn no_room(cause: impl Into<String>) -> Problem {
    Problem::new(Code::NoRoom, cause, "wait")
}

/// The claim as it would be prepared beside `others`.
pub(super) fn fit(
    claim: &ResourceClaim,
    devices: &[Arc<PlannedDevice>],
    others: &PreparedClaims,
) -> Result<PreparedClaim, Problem> {
    let invalid = |cause: &str, remedy: &str| Problem::new(Code::InvalidClaim, cause, remedy);
    let mut parts = Vec::new();
    for result in allocated(claim) {
        if result.admin_access == Some(true) {
            return Err(invalid("`adminAccess` is not supported", "remove it"));
        }
        let named = devices.iter().find(|it| it.layout.device.published_name() == result.device);
        let Some((planned, capacity)) = named.zip(named.and_then(|it| it.offer.capacity.as_ref()))
        else {
            let name = quoted(&result.device);
            return Err(lost(
                Code::UnknownId,
                format!("{name} is no longer a dynamic device of this node"),
            ));
        };
        let device = &planned.layout.device;
        parts.push((device, part(result, device, capacity.terms.whole.as_ref(), others)?));
    }
    parts.sort_by_key(|(device, _)| device.driver_index());
    let Some((first, _)) = parts.first() else {
        return Err(lost(Code::InvalidClaim, "the claim has no device of ours"));
    };
    if parts.iter().any(|(device, _)| device.vendor != first.vendor) {
        return Err(invalid("a claim may have devices of one vendor", "split it"));
    }
    if parts.windows(2).any(|pair| pair[0].1.device == pair[1].1.device) {
        let remedy = format!("add a constraint with `distinctAttribute: {DRIVER}/uuid`");
        return Err(Problem::new(Code::SameDevice, "the claim has one device twice", remedy));
    }
    let parts = Vec::from_iter(parts.into_iter().map(|(_, part)| part));
    let mut quotas = parts.iter().flat_map(|part| &part.quota);
    if parts.len() > 1 && quotas.any(|it| matches!(it.enforcement, Enforcement::Vcann { .. })) {
        return Err(Problem::new(
            Code::SeveralQuotas,
            "vCANN-RT limits one device per container",
            "ask for 1",
        ));
    }
    let consumers = claim.status.iter().flat_map(|status| &status.reserved_for).flatten();
    let pods = consumers.filter(|consumer| consumer.resource == "pods");
    Ok(PreparedClaim {
        namespace: claim.metadata.namespace.clone().unwrap_or_default(),
        name: claim.metadata.name.clone().unwrap_or_default(),
        pods: pods.map(|pod| pod.uid.clone()).collect(),
        parts,
        is_recovered: false,
        injected: None,
    })
}

/// `whole` is the quota of all of the device, if it can be sliced.
fn part(
    result: &DeviceRequestAllocationResult,
    device: &Device,
    whole: Option<&Quota>,
    others: &PreparedClaims,
) -> Result<Part, Problem> {
    let key = device.key();
    let held: Option<Vec<&Quota>> = others.parts_of(&key).map(|it| it.quota.as_ref()).collect();
    let full = || no_room(format!("{device} is still held by pods that are ending"));
    let held = held.filter(|held| whole.is_some() || held.is_empty()).ok_or_else(full)?;
    let Some(whole) = whole else { return Ok(Part { device: key, quota: None }) };

    let consumed = |name| Some(result.consumed_capacity.as_ref()?.get(name)?.0.as_str());
    // Without the gate, a claim of any size would come with the whole device.
    let memory_mib = consumed(capacity::MEMORY).and_then(dra::mib).filter(|mib| *mib > 0);
    let memory_mib = memory_mib.ok_or_else(|| Problem::from(Unsupported::GateOff))?;
    let cores = consumed(capacity::CORES).and_then(quantity::parse).unwrap_or(0.0) as u8;
    let sum = |of: fn(&Quota) -> u64| held.iter().map(|quota| of(quota)).sum::<u64>();
    // The bound is the total, because the claims of 0.2.0 may include what the driver reserves.
    if sum(|it| it.memory_mib).saturating_add(memory_mib) > whole.memory_mib
        || sum(|it| it.cores.into()) + u64::from(cores) > 100
    {
        return Err(full());
    }
    let enforcement = match whole.enforcement.clone() {
        _ if device.is_taken_whole_by(memory_mib, cores) => Enforcement::None,
        Enforcement::CuMask { .. } if cores == 0 => Enforcement::None,
        Enforcement::CuMask { last, .. } => mask(last + 1, cores, &held),
        Enforcement::Vcann { library, policy, .. } => {
            Enforcement::Vcann { library, policy, virtual_id: free_virtual_id(&held) }
        }
        other => other,
    };
    Ok(Part { device: key.clone(), quota: Some(Quota { memory_mib, cores, enforcement }) })
}

/// The run of compute units that overlaps the others' least. ROCm needs each die to get some of a
/// mask's units, which only an unbroken run ensures, so gaps are not joined.
fn mask(units: u32, cores: u8, held: &[&Quota]) -> Enforcement {
    let (count, fewest) = compute_units(units, cores);
    let count = count.max(fewest).min(units);
    let overlap = |start: &u32| {
        let shared = |quota: &&Quota| match quota.enforcement {
            Enforcement::CuMask { first, last } => {
                (last + 1).min(start + count).saturating_sub(first.max(*start))
            }
            _ => 0,
        };
        held.iter().map(shared).sum::<u32>()
    };
    let first = (0..=units - count).step_by(2).min_by_key(overlap).unwrap_or(0);
    Enforcement::CuMask { first, last: first + count - 1 }
}

fn free_virtual_id(held: &[&Quota]) -> u16 {
    let has = |quota: &Quota, id| matches!(quota.enforcement, Enforcement::Vcann { virtual_id, .. } if virtual_id == id);
    (0..u16::MAX).find(|id| !held.iter().any(|quota| has(quota, *id))).unwrap_or(0)
}
