//! What a device's processes use, and the memory limits that newer drivers hold a cgroup to.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;

use anyhow::ensure;

use super::{Api, NOT_FOUND};
use crate::model::{Process, UsageSample};
use crate::observe::discovery::driver::library::{CallResult, Opaque, out, supported};
use crate::observe::host::Host;

/// More than any device runs. If there are more all the same, the list counts as unknown.
const MAX_ROWS: usize = 1024;
const NOT_AVAILABLE: u64 = u64::MAX;
const MEMORY_V2: u32 = 0x0200_0028;
const NO_LIMIT: [c_int; 2] = [3, NOT_FOUND];

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct NvmlProcess {
    pid: u32,
    bytes: u64,
    _instances: [u32; 2],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct BusyRow {
    pid: u32,
    micros: u64,
    percent: u32,
    _other_engines: [u32; 3],
}

#[derive(Default)]
#[repr(C)]
pub(super) struct NvmlMemory {
    version: u32,
    _total: u64,
    reserved: u64,
    _free: u64,
    used: u64,
}

/// The call that sets limits reads only the first three fields.
#[repr(C)]
pub(super) struct NvmlLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
    _used: u64,
}

pub(super) type Rows<T> = [T; MAX_ROWS];

const _: () = assert!(size_of::<NvmlProcess>() == 24 && size_of::<BusyRow>() == 32);
const _: () = assert!(size_of::<NvmlMemory>() == 40 && size_of::<NvmlLimits>() == 32);

/// What the driver keeps of a device's memory, rounded up. Drivers before R510 do not say.
pub(super) fn reserved_mib(api: &Api, device: Opaque) -> Option<u64> {
    let mut memory = NvmlMemory { version: MEMORY_V2, ..NvmlMemory::default() };
    api.nvmlDeviceGetMemoryInfo_v2(device, &mut memory).ok()?;
    Some(memory.reserved.div_ceil(1 << 20)).filter(|mib| *mib > 0)
}

/// `since` is the time of the newest figure that an earlier call has read, and is moved on.
pub(super) fn sample(api: &Api, device: Opaque, since: &mut u64) -> UsageSample {
    let mut memory = NvmlMemory { version: MEMORY_V2, ..NvmlMemory::default() };
    // The older call also counts what the driver has reserved.
    let used = api.nvmlDeviceGetMemoryInfo_v2(device, &mut memory).map(|()| memory.used);
    let used = used
        .or_else(|_| out(|it| api.nvmlDeviceGetMemoryInfo(device, it)).map(|[_, _, used]| used));
    let percent = out(|it| api.nvmlDeviceGetUtilizationRates(device, it)).map(|[gpu, _]| gpu);
    let busy = busy_processes(api, device, since);
    let process = |(pid, bytes): (u32, u64)| Process {
        pid,
        memory_bytes: (bytes != NOT_AVAILABLE).then_some(bytes),
        busy_percent: busy.as_ref().and_then(|busy| busy.get(&pid).copied()),
        container: None,
    };
    UsageSample {
        processes: processes(api, device).map(|all| all.into_iter().map(process).collect()),
        times_processes: busy.is_some(),
        ..UsageSample::of_device(used.ok(), percent.ok())
    }
}

/// A process that both computes and draws is in two lists, with the same memory.
fn processes(api: &Api, device: Opaque) -> Option<BTreeMap<u32, u64>> {
    let compute =
        rows(|all, count| api.nvmlDeviceGetComputeRunningProcesses_v3(device, count, all));
    let graphics =
        rows(|all, count| api.nvmlDeviceGetGraphicsRunningProcesses_v3(device, count, all));
    let mps = rows(|all, count| api.nvmlDeviceGetMPSComputeRunningProcesses_v3(device, count, all));
    let others = [supported(graphics).ok()?, supported(mps).ok()?].into_iter().flatten().flatten();
    Some(others.chain(compute.ok()?).map(|row: NvmlProcess| (row.pid, row.bytes)).collect())
}

fn busy_processes(api: &Api, device: Opaque, since: &mut u64) -> Option<BTreeMap<u32, u32>> {
    let mut busy =
        match rows(|all, count| api.nvmlDeviceGetProcessUtilization(device, all, count, *since)) {
            Err(failure) if failure.code == Some(NOT_FOUND) => Vec::new(),
            outcome => outcome.ok()?,
        };
    busy.sort_by_key(|row: &BusyRow| row.micros);
    *since = busy.last().map_or(*since, |row| row.micros);
    // Leaving out only such a row would make its process seem idle.
    let is_sound = busy.iter().all(|row| row.percent <= 100);
    is_sound.then(|| busy.iter().map(|row| (row.pid, row.percent)).collect())
}

fn rows<T: Copy + Default>(
    call: impl FnOnce(&mut Rows<T>, &mut u32) -> CallResult<()>,
) -> CallResult<Vec<T>> {
    let (mut all, mut count) = ([T::default(); MAX_ROWS], MAX_ROWS as u32);
    call(&mut all, &mut count)?;
    Ok(all.into_iter().take(count as usize).collect())
}

/// Whether the driver can hold a cgroup to an amount of memory, on a device whose MIG is off.
pub(super) fn can_limit(api: &Api, host: &Host) -> bool {
    let is_off = |params: String| params.contains("RmMemacctMode=0");
    api.0.has("nvmlDeviceSetMemoryLimits_v1")
        && host.locate("/sys/fs/cgroup/cgroup.controllers").exists()
        && !host.read("/proc/driver/nvidia/params").is_some_and(is_off)
}

/// Reads a cgroup's limit back, and sets it if it is not `bytes`.
pub(super) fn hold(api: &Api, device: Opaque, cgroup: &Path, bytes: u64) -> anyhow::Result<()> {
    let path = CString::new(cgroup.as_os_str().as_bytes())?;
    // A soft limit would reserve memory in every ancestor, even after the container has gone.
    let limits = |hard| NvmlLimits { cgroup: path.as_ptr(), soft: 0, hard, _used: 0 };
    let read = || {
        let mut found = limits(0);
        match api.nvmlDeviceGetMemoryLimits_v1(device, &mut found) {
            Err(failure) if failure.code.is_some_and(|code| NO_LIMIT.contains(&code)) => Ok(None),
            outcome => outcome.map(|()| Some((found.soft, found.hard))),
        }
    };
    let found = read()?;
    if found != Some((0, bytes)) {
        tracing::warn!(cgroup = %cgroup.display(), ?found, bytes, "correcting the driver's memory limit");
        api.nvmlDeviceSetMemoryLimits_v1(device, &mut limits(bytes))?;
        ensure!(read()? == Some((0, bytes)), "the driver does not keep the limit that we set");
    }
    Ok(())
}
