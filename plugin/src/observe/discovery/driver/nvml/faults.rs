//! The faults that NVML shows as a state, so that they are seen whenever they began.

use std::ffi::c_int;

use anyhow::bail;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::Vendor;

use super::{Api, Field, INVALID_ARGUMENT, NOT_FOUND, NOT_SUPPORTED};
use crate::observe::discovery::driver::binding::memory_fault;
use crate::observe::discovery::driver::library::{Opaque, health, optional, out};

const REMAP_FAILED: u32 = 145;
const RECOVERY_ACTION: u32 = 230;
const NO_PERMISSION: c_int = 4;
const FUNCTION_NOT_FOUND: c_int = 13;
const UNCORRECTED: c_int = 1;
const VOLATILE: c_int = 0;
const DRAM: c_int = 2;

pub(super) struct NvmlVerdict {
    pub(super) fault: Option<Problem>,
    pub(super) reports_recovery: bool,
}

pub(super) fn judge(api: &Api, vendor: Vendor, device: Opaque) -> anyhow::Result<NvmlVerdict> {
    let recovery =
        if vendor == Vendor::Nvidia { field(api, device, RECOVERY_ACTION)? } else { None };
    let fault = match (vendor, recovery) {
        (Vendor::Iluvatar, _) => health_mask(api, device),
        (Vendor::Nvidia, _) if has_failed_remap(api, device)? => Some(Problem::usual(
            Code::MemoryErrors,
            "a faulty row of its memory could not be remapped",
        )),
        // The counter also has the errors that the driver contained, which harm no later pod.
        (_, Some(action)) => recovery_fault(action),
        (_, None) => memory_errors(api, device),
    };
    Ok(NvmlVerdict { fault, reports_recovery: recovery.is_some() })
}

fn recovery_fault(action: u32) -> Option<Problem> {
    let demand = match action {
        // 5 concerns the IMEX domain that joins several nodes, and not the device.
        0 | 5 => return None,
        1 => "a reset",
        2 => "a reboot",
        3 => "an end to its peer-to-peer traffic",
        4 => "a drain and a reset",
        _ => &format!("recovery action {action}"),
    };
    Some(Problem::usual(Code::ResetNeeded, format!("its driver asks for {demand}")))
}

/// A remap that is only pending does no harm to new work.
fn has_failed_remap(api: &Api, device: Opaque) -> anyhow::Result<bool> {
    let failed = optional(|it| api.nvmlDeviceGetRemappedRows(device, &mut 0, &mut 0, &mut 0, it))?;
    // The call is unsupported while MIG instances exist.
    let failed = if failed.is_some() { failed } else { field(api, device, REMAP_FAILED)? };
    Ok(failed.is_some_and(|failed| failed != 0))
}

fn memory_errors(api: &Api, device: Opaque) -> Option<Problem> {
    let errors =
        out(|it| api.nvmlDeviceGetMemoryErrorCounter(device, UNCORRECTED, VOLATILE, DRAM, it));
    health(errors, memory_fault)
}

fn health_mask(api: &Api, device: Opaque) -> Option<Problem> {
    health(out(|it| api.ixmlDeviceGetHealth(device, it)), |mask| {
        (mask != 0).then(|| Problem::usual(Code::DeviceFault, format!("health mask {mask:#x}")))
    })
}

/// Absent where the driver does not have the field, or does not show it to us.
fn field(api: &Api, device: Opaque, id: u32) -> anyhow::Result<Option<u32>> {
    let mut field = Field { id, ..Field::default() };
    let status = match api.nvmlDeviceGetFieldValues(device, 1, &mut field) {
        Ok(()) => field.status,
        Err(failure) => failure.code.unwrap_or(FUNCTION_NOT_FOUND),
    };
    match status {
        0 => Ok(Some(field.value)),
        INVALID_ARGUMENT | NOT_SUPPORTED | NO_PERMISSION | NOT_FOUND | FUNCTION_NOT_FOUND => {
            Ok(None)
        }
        code => bail!("nvmlDeviceGetFieldValues failed for field {id}: error ({code})"),
    }
}
