//! NVML, and the copies of its interface that Iluvatar and T-Head ship.

mod events;
mod faults;
mod mig;
mod usage;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use shardgate_core::vendor::Vendor;

use self::usage::{BusyRow, NvmlLimits, NvmlMemory, NvmlProcess, Rows};
use super::binding::{Driver, MIB, Xid, numbered};
use super::library::{Codes, Failure, Opaque, Text, interface, optional, out};
use crate::model::{Device, UsageSample};
use crate::observe::host::Host;

interface! {
    fn nvmlInitWithFlags(flags: u32) -> Status;
    fn nvmlInit_v2() -> Status;
    fn nvmlSystemGetDriverVersion(version: &mut Text<80>, length: u32) -> Status;
    fn nvmlDeviceGetCount_v2(count: &mut u32) -> Status;
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: &mut Opaque) -> Status;
    fn nvmlDeviceGetUUID(device: Opaque, uuid: &mut Text<96>, length: u32) -> Status;
    fn nvmlDeviceGetName(device: Opaque, name: &mut Text<96>, length: u32) -> Status;
    fn nvmlDeviceGetMinorNumber(device: Opaque, minor: &mut u32) -> Status;
    fn nvmlDeviceGetMemoryInfo(device: Opaque, total_free_used: &mut [u64; 3]) -> Status;
    fn nvmlDeviceGetPciInfo_v3(device: Opaque, pci: &mut PciInfo) -> Status;
    fn nvmlDeviceGetMemoryErrorCounter(device: Opaque, kind: c_int, period: c_int, place: c_int, count: &mut u64) -> Status;
    fn nvmlDeviceGetFieldValues(device: Opaque, count: c_int, field: &mut Field) -> Status;
    fn nvmlDeviceGetRemappedRows(device: Opaque, corrected: &mut u32, uncorrected: &mut u32, pending: &mut u32, failed: &mut u32) -> Status;
    fn ixmlDeviceGetHealth(device: Opaque, faults: &mut i64) -> Status;
    fn nvmlDeviceGetP2PStatus(from: Opaque, to: Opaque, capability: c_int, status: &mut c_int) -> Status;
    fn nvmlDeviceGetMigMode(device: Opaque, current: &mut u32, pending: &mut u32) -> Status;
    fn nvmlDeviceGetMaxMigDeviceCount(device: Opaque, count: &mut u32) -> Status;
    fn nvmlDeviceGetMigDeviceHandleByIndex(device: Opaque, index: u32, instance: &mut Opaque) -> Status;
    fn nvmlDeviceGetGpuInstanceId(instance: Opaque, id: &mut u32) -> Status;
    fn nvmlDeviceGetComputeInstanceId(instance: Opaque, id: &mut u32) -> Status;
    fn nvmlDeviceGetAttributes_v2(instance: Opaque, attributes: &mut Attributes) -> Status;
    fn nvmlDeviceGetMemoryInfo_v2(device: Opaque, memory: &mut NvmlMemory) -> Status;
    fn nvmlDeviceGetUtilizationRates(device: Opaque, gpu_memory: &mut [u32; 2]) -> Status;
    fn nvmlDeviceGetComputeRunningProcesses_v3(device: Opaque, count: &mut u32, rows: &mut Rows<NvmlProcess>) -> Status;
    fn nvmlDeviceGetGraphicsRunningProcesses_v3(device: Opaque, count: &mut u32, rows: &mut Rows<NvmlProcess>) -> Status;
    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(device: Opaque, count: &mut u32, rows: &mut Rows<NvmlProcess>) -> Status;
    fn nvmlDeviceGetProcessUtilization(device: Opaque, rows: &mut Rows<BusyRow>, count: &mut u32, since: u64) -> Status;
    fn nvmlDeviceGetMemoryLimits_v1(device: Opaque, limits: &mut NvmlLimits) -> Status;
    fn nvmlDeviceSetMemoryLimits_v1(device: Opaque, limits: &mut NvmlLimits) -> Status;
    fn nvmlEventSetCreate(set: &mut Opaque) -> Status;
    fn nvmlDeviceRegisterEvents(device: Opaque, kinds: u64, set: Opaque) -> Status;
    fn nvmlEventSetWait_v2(set: Opaque, event: &mut Event, milliseconds: u32) -> Status;
}

#[derive(Default)]
#[repr(C)]
struct PciInfo {
    legacy_address: Text<16>,
    _numbers: [u32; 5],
    _address: Text<32>,
}

#[derive(Default)]
#[repr(C)]
struct Attributes {
    _engines: [u32; 6],
    gpu_slices: u32,
    compute_slices: u32,
    memory_mib: u64,
}

#[derive(Default)]
#[repr(C)]
struct Event {
    device: Opaque,
    kind: u64,
    data: u64,
    gpu_instance: u32,
    compute_instance: u32,
}

#[derive(Default)]
#[repr(C)]
struct Field {
    id: u32,
    _scope: u32,
    _times: [i64; 2],
    _kind: c_int,
    status: c_int,
    /// The low half of a union, which holds all of each field that we read.
    value: u32,
    _high: u32,
}

const _: () = assert!(size_of::<PciInfo>() == 68 && size_of::<Attributes>() == 40);
const _: () = assert!(size_of::<Event>() == 32 && size_of::<Field>() == 40);

const CODES: Codes = Codes {
    // 13 means that the driver behind the library lacks the function.
    unsupported: &[3, 13],
    meanings: &[
        (4, "no permission"),
        (9, "the driver is not loaded"),
        (10, "timeout"),
        (15, "the GPU is lost"),
        (16, "the GPU needs a reset"),
        (18, "library and driver are of different versions"),
    ],
};
const INVALID_ARGUMENT: c_int = 2;
const NOT_SUPPORTED: c_int = 3;
const NOT_FOUND: c_int = 6;
const VERSION_MISMATCH: c_int = 18;
const NVLINK: c_int = 2;

struct Nvml {
    api: Api,
    host: Host,
    vendor: Vendor,
    event_set: Option<CallResult<Opaque>>,
    /// The devices that have been read, by handle.
    seen: Mutex<BTreeMap<Opaque, SeenGpu>>,
}

#[derive(Clone, Default)]
struct SeenGpu {
    index: u32,
    uuid: String,
    registered: bool,
    /// The time of the newest figure on its processes, in microseconds.
    timed_until: u64,
}

pub(super) fn open(host: &Host, vendor: Vendor) -> anyhow::Result<Box<dyn Driver>> {
    let mut library = Library::open(host, vendor, &CODES)?;
    library.rename = (vendor == Vendor::Thead).then_some(("nvml", "hgml"));
    let api = Api(library);
    api.nvmlInitWithFlags(0).or_else(|first| api.nvmlInit_v2().map_err(|_| first))?;
    let event_set = (vendor == Vendor::Nvidia).then(|| out(|set| api.nvmlEventSetCreate(set)));
    Ok(Box::new(Nvml { event_set, api, host: host.clone(), vendor, seen: Mutex::default() }))
}

/// Whether a failure to start means that NVIDIA's container runtime cannot work either.
pub(super) fn is_mismatch(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Failure>().is_some_and(|failure| failure.code == Some(VERSION_MISMATCH))
}

impl Nvml {
    fn seen(&self) -> MutexGuard<'_, BTreeMap<Opaque, SeenGpu>> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The size in MiB, and whether that is the host's memory.
    fn memory(&self, device: Opaque) -> CallResult<(Option<u64>, bool)> {
        match out(|it| self.api.nvmlDeviceGetMemoryInfo(device, it)) {
            Ok([total, ..]) => Ok((Some(total / MIB).filter(|mib| *mib > 0), false)),
            // That is how GB10 and Jetson say that they have no memory of their own.
            Err(failure)
                if failure.code == Some(NOT_SUPPORTED) && self.vendor == Vendor::Nvidia =>
            {
                Ok((self.host.memory_mib(), true))
            }
            Err(failure) if failure.unsupported => Ok((None, false)),
            Err(failure) => Err(failure),
        }
    }
}

impl Driver for Nvml {
    fn slots(&self) -> anyhow::Result<Vec<u32>> {
        numbered(out(|it| self.api.nvmlDeviceGetCount_v2(it))?)
    }

    fn read(&self, index: u32) -> anyhow::Result<Vec<Device>> {
        let api = &self.api;
        let device = out(|it| api.nvmlDeviceGetHandleByIndex_v2(index, it))?;
        let uuid = out(|it| api.nvmlDeviceGetUUID(device, it, 96))?.to_string();
        let earlier = self.seen().get(&device).cloned().unwrap_or_default();
        self.seen().insert(device, SeenGpu { index, uuid: uuid.clone(), ..earlier });

        let name = optional(|it| api.nvmlDeviceGetName(device, it, 96))?;
        let (memory_mib, integrated) = self.memory(device)?;
        let pci = optional(|it| api.nvmlDeviceGetPciInfo_v3(device, it))?;
        let verdict = faults::judge(api, self.vendor, device)?;
        let mig = mig::instances(api, device, memory_mib)?;
        let is_plain = self.vendor == Vendor::Nvidia && mig.is_none() && !integrated;
        let reserved_mib = if is_plain { usage::reserved_mib(api, device) } else { None };
        Ok(vec![Device {
            reserved_mib: reserved_mib.filter(|mib| Some(*mib) < memory_mib),
            model: name.unwrap_or_default().to_string(),
            memory_mib,
            integrated,
            pci_address: pci.map(|it| it.legacy_address.to_string().to_lowercase()),
            minor: optional(|it| api.nvmlDeviceGetMinorNumber(device, it))?,
            limits_memory: is_plain && usage::can_limit(api, &self.host),
            mig,
            fault: verdict.fault,
            reports_recovery: verdict.reports_recovery,
            ..Device::new(self.vendor, index, uuid)
        }])
    }

    fn links(&self, among: &[u32]) -> anyhow::Result<Vec<(u32, u32)>> {
        let mut seen = self.seen().clone();
        seen.retain(|_, device| among.contains(&device.index));
        let mut links = Vec::new();
        for (from, source) in &seen {
            for (to, target) in seen.iter().filter(|(to, _)| *to != from) {
                let status =
                    optional(|it| self.api.nvmlDeviceGetP2PStatus(*from, *to, NVLINK, it))?;
                links.extend((status == Some(0)).then_some((source.index, target.index)));
            }
        }
        Ok(links)
    }

    fn events(&self) -> anyhow::Result<Vec<Xid>> {
        match &self.event_set {
            Some(Ok(set)) => self.xids(*set),
            Some(Err(failure)) if !failure.unsupported => anyhow::bail!("{failure}"),
            _ => Ok(Vec::new()),
        }
    }

    fn usage(&self, index: u32) -> anyhow::Result<Vec<UsageSample>> {
        let device = out(|it| self.api.nvmlDeviceGetHandleByIndex_v2(index, it))?;
        let mut since = self.seen().get(&device).map_or(0, |seen| seen.timed_until);
        let sample = usage::sample(&self.api, device, &mut since);
        self.seen().entry(device).and_modify(|seen| seen.timed_until = since);
        Ok(vec![sample])
    }

    fn hold(&self, index: u32, cgroup: &Path, bytes: u64) -> anyhow::Result<()> {
        let device = out(|it| self.api.nvmlDeviceGetHandleByIndex_v2(index, it))?;
        usage::hold(&self.api, device, cgroup, bytes)
    }

    fn version(&self) -> Option<String> {
        out(|it| self.api.nvmlSystemGetDriverVersion(it, 80)).ok().map(|it| it.to_string())
    }
}
