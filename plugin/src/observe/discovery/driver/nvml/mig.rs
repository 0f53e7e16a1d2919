//! The MIG instances of a device.

use super::{Api, Attributes, INVALID_ARGUMENT, NOT_FOUND};
use crate::model::MigInstance;
use crate::observe::discovery::driver::library::{CallResult, Opaque, optional, out};

const ENABLED: u32 = 1;
const MAX_INSTANCES: u32 = 64;

/// Absent while MIG is off.
pub(super) fn instances(
    api: &Api,
    device: Opaque,
    device_mib: Option<u64>,
) -> CallResult<Option<Vec<MigInstance>>> {
    if optional(|it| api.nvmlDeviceGetMigMode(device, it, &mut 0))? != Some(ENABLED) {
        return Ok(None);
    }
    let slots = optional(|it| api.nvmlDeviceGetMaxMigDeviceCount(device, it))?.unwrap_or(0);
    let mut instances = Vec::new();
    for slot in 0..slots.min(MAX_INSTANCES) {
        match out(|it| api.nvmlDeviceGetMigDeviceHandleByIndex(device, slot, it)) {
            Ok(instance) => instances.push(describe(api, instance, device_mib)?),
            // The slot is empty.
            Err(failure) if matches!(failure.code, Some(NOT_FOUND | INVALID_ARGUMENT)) => {}
            Err(failure) => return Err(failure),
        }
    }
    Ok(Some(instances))
}

fn describe(api: &Api, instance: Opaque, device_mib: Option<u64>) -> CallResult<MigInstance> {
    let attributes = out(|it| api.nvmlDeviceGetAttributes_v2(instance, it))?;
    // Only the name has suffixes such as `+me`, and only newer drivers give one.
    let name =
        optional(|it| api.nvmlDeviceGetName(instance, it, 96))?.unwrap_or_default().to_string();
    let named = name.rsplit_once("MIG ").map(|(_, profile)| profile.to_owned());
    Ok(MigInstance {
        uuid: out(|it| api.nvmlDeviceGetUUID(instance, it, 96))?.to_string(),
        profile: named.unwrap_or_else(|| profile(&attributes, device_mib)),
        memory_mib: Some(attributes.memory_mib),
        gpu_instance: out(|it| api.nvmlDeviceGetGpuInstanceId(instance, it))?,
        compute_instance: out(|it| api.nvmlDeviceGetComputeInstanceId(instance, it))?,
        fault: None,
    })
}

/// NVIDIA's name for an instance, such as `1g.10gb`. Memory counts in eighths of the device's.
fn profile(instance: &Attributes, device_mib: Option<u64>) -> String {
    let Attributes { gpu_slices, compute_slices, memory_mib, .. } = instance;
    let total = device_mib.unwrap_or(*memory_mib).max(1);
    let eighths = memory_mib.saturating_mul(8).div_ceil(total);
    let gigabytes = eighths.saturating_mul(total.div_ceil(1024)).saturating_add(4) / 8;
    let compute =
        if compute_slices == gpu_slices { String::new() } else { format!("{compute_slices}c.") };
    format!("{compute}{gpu_slices}g.{gigabytes}gb")
}
