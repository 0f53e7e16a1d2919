//! NVML, and the copies of its interface that Iluvatar and T-Head ship.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};

use shardgate_core::reason::{Code, Reason};
use shardgate_core::vendor::Vendor;

use super::binding::{Driver, MIB, memory_fault, numbered};
use super::library::{Codes, Failure, Opaque, Text, health, interface, out};
use crate::host::Host;
use crate::model::{Device, MigInstance};

interface! {
    fn nvmlInitWithFlags(flags: u32) -> Status;
    fn nvmlInit_v2() -> Status;
    fn nvmlDeviceGetCount_v2(count: &mut u32) -> Status;
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: &mut Opaque) -> Status;
    fn nvmlDeviceGetUUID(device: Opaque, uuid: &mut Text<96>, length: u32) -> Status;
    fn nvmlDeviceGetName(device: Opaque, name: &mut Text<96>, length: u32) -> Status;
    fn nvmlDeviceGetMinorNumber(device: Opaque, minor: &mut u32) -> Status;
    fn nvmlDeviceGetMemoryInfo(device: Opaque, total_free_used: &mut [u64; 3]) -> Status;
    fn nvmlDeviceGetPciInfo_v3(device: Opaque, pci: &mut PciInfo) -> Status;
    fn nvmlDeviceGetMemoryErrorCounter(device: Opaque, kind: c_int, period: c_int, place: c_int, count: &mut u64) -> Status;
    fn ixmlDeviceGetHealth(device: Opaque, faults: &mut i64) -> Status;
    fn nvmlDeviceGetP2PStatus(from: Opaque, to: Opaque, capability: c_int, status: &mut c_int) -> Status;
    fn nvmlDeviceGetMigMode(device: Opaque, current: &mut u32, pending: &mut u32) -> Status;
    fn nvmlDeviceGetMaxMigDeviceCount(device: Opaque, count: &mut u32) -> Status;
    fn nvmlDeviceGetMigDeviceHandleByIndex(device: Opaque, index: u32, instance: &mut Opaque) -> Status;
    fn nvmlDeviceGetGpuInstanceId(instance: Opaque, id: &mut u32) -> Status;
    fn nvmlDeviceGetComputeInstanceId(instance: Opaque, id: &mut u32) -> Status;
    fn nvmlDeviceGetAttributes_v2(instance: Opaque, attributes: &mut Attributes) -> Status;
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
    _instances: [u32; 2],
}

const _: () = assert!(
    size_of::<PciInfo>() == 68 && size_of::<Attributes>() == 40 && size_of::<Event>() == 32
);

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
const TIMEOUT: c_int = 10;
const VERSION_MISMATCH: c_int = 18;
const UNCORRECTED: c_int = 1;
const VOLATILE: c_int = 0;
const DRAM: c_int = 2;
const NVLINK: c_int = 2;
const MIG_ENABLED: u32 = 1;
const XID_EVENT: u64 = 0x8;
/// An application causes these Xids, so they do not make the device unhealthy.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];
const MAX_MIG_INSTANCES: u32 = 64;
const MAX_EVENTS_AT_ONCE: usize = 1024;

struct Nvml {
    api: Api,
    vendor: Vendor,
    event_set: Option<Outcome<Opaque>>,
    /// The devices that have been read, by handle.
    seen: Mutex<BTreeMap<Opaque, Seen>>,
}

#[derive(Clone)]
struct Seen {
    index: u32,
    uuid: String,
    registered: bool,
}

pub(super) fn open(host: &Host, vendor: Vendor) -> anyhow::Result<Box<dyn Driver>> {
    let mut library = Library::open(host, vendor, &CODES)?;
    library.rename = (vendor == Vendor::Thead).then_some(("nvml", "hgml"));
    let api = Api(library);
    api.nvmlInitWithFlags(0).or_else(|first| api.nvmlInit_v2().map_err(|_| first))?;
    let event_set = (vendor == Vendor::Nvidia).then(|| out(|set| api.nvmlEventSetCreate(set)));
    Ok(Box::new(Nvml { event_set, api, vendor, seen: Mutex::default() }))
}

impl Nvml {
    fn seen(&self) -> MutexGuard<'_, BTreeMap<Opaque, Seen>> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fault(&self, device: Opaque) -> Option<Reason> {
        let api = &self.api;
        if self.vendor == Vendor::Iluvatar {
            let faults = out(|it| api.ixmlDeviceGetHealth(device, it));
            return health(faults, |mask| {
                (mask != 0).then(|| Code::DeviceFault.with(format!("health mask {mask:#x}")))
            });
        }
        let errors =
            out(|it| api.nvmlDeviceGetMemoryErrorCounter(device, UNCORRECTED, VOLATILE, DRAM, it));
        health(errors, memory_fault)
    }

    fn mig(&self, device: Opaque, memory_mib: Option<u64>) -> Option<Vec<MigInstance>> {
        let api = &self.api;
        let mode = out(|it| api.nvmlDeviceGetMigMode(device, it, &mut 0));
        mode.ok().filter(|mode| *mode == MIG_ENABLED)?;
        let slots = out(|it| api.nvmlDeviceGetMaxMigDeviceCount(device, it)).unwrap_or(0);
        let instance = |slot| -> Outcome<MigInstance> {
            let instance = out(|it| api.nvmlDeviceGetMigDeviceHandleByIndex(device, slot, it))?;
            let attributes = out(|it| api.nvmlDeviceGetAttributes_v2(instance, it))?;
            // Only the name has suffixes such as `+me`, and only newer drivers give one.
            let name =
                out(|it| api.nvmlDeviceGetName(instance, it, 96)).unwrap_or_default().to_string();
            let named = name.rsplit_once("MIG ").map(|(_, profile)| profile.to_owned());
            Ok(MigInstance {
                uuid: out(|it| api.nvmlDeviceGetUUID(instance, it, 96))?.to_string(),
                profile: named.unwrap_or_else(|| profile(&attributes, memory_mib)),
                memory_mib: Some(attributes.memory_mib),
                gpu_instance: out(|it| api.nvmlDeviceGetGpuInstanceId(instance, it))?,
                compute_instance: out(|it| api.nvmlDeviceGetComputeInstanceId(instance, it))?,
            })
        };
        // An empty slot answers with an error.
        Some((0..slots.min(MAX_MIG_INSTANCES)).filter_map(|slot| instance(slot).ok()).collect())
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
        let mut registered = self.seen().get(&device).is_some_and(|it| it.registered);
        if let (Some(Ok(set)), false) = (&self.event_set, registered) {
            // Some devices do not support events, so only probes judge their health.
            let outcome = api.nvmlDeviceRegisterEvents(device, XID_EVENT, *set);
            registered = outcome.err().is_none_or(|failure| failure.unsupported);
        }
        self.seen().insert(device, Seen { index, uuid: uuid.clone(), registered });
        let memory = out(|it| api.nvmlDeviceGetMemoryInfo(device, it));
        let memory_mib = memory.ok().map(|[total, ..]| total / MIB).filter(|it| *it > 0);
        let pci = out(|it| api.nvmlDeviceGetPciInfo_v3(device, it)).ok();
        Ok(vec![Device {
            model: out(|it| api.nvmlDeviceGetName(device, it, 96)).unwrap_or_default().to_string(),
            memory_mib,
            pci_address: pci.map(|it| it.legacy_address.to_string().to_lowercase()),
            minor: out(|it| api.nvmlDeviceGetMinorNumber(device, it)).ok(),
            mig: self.mig(device, memory_mib),
            fault: self.fault(device),
            ..Device::new(self.vendor, index, uuid)
        }])
    }

    fn links(&self) -> Vec<(u32, u32)> {
        let seen = self.seen().clone();
        let mut links = Vec::new();
        for (from, source) in &seen {
            for (to, target) in seen.iter().filter(|(to, _)| *to != from) {
                if let Ok(0) = out(|it| self.api.nvmlDeviceGetP2PStatus(*from, *to, NVLINK, it)) {
                    links.push((source.index, target.index));
                }
            }
        }
        links
    }

    fn events(&self) -> anyhow::Result<Vec<(String, Reason)>> {
        let set = match &self.event_set {
            Some(Ok(set)) => *set,
            Some(Err(failure)) if !failure.unsupported => anyhow::bail!("{failure}"),
            _ => return Ok(Vec::new()),
        };
        let mut faults = Vec::new();
        for _ in 0..MAX_EVENTS_AT_ONCE {
            let event = match out(|it| self.api.nvmlEventSetWait_v2(set, it, 0)) {
                Ok(event) => event,
                Err(failure) if failure.code == Some(TIMEOUT) || failure.unsupported => break,
                Err(_) if !faults.is_empty() => break,
                Err(failure) => return Err(failure.into()),
            };
            if event.kind == XID_EVENT && !APPLICATION_XIDS.contains(&event.data) {
                let (seen, fault) = (self.seen(), Code::Xid.with(format!("Xid {}", event.data)));
                // An event that names no known device could be about any of them.
                let affected =
                    seen.get(&event.device).map_or(seen.values().collect(), |it| vec![it]);
                faults.extend(affected.iter().map(|device| (device.uuid.clone(), fault.clone())));
            }
        }
        if let Some(device) = self.seen().values().find(|it| !it.registered && faults.is_empty()) {
            anyhow::bail!("device {} could not be registered for events", device.index);
        }
        Ok(faults)
    }
}

/// Whether a failure to start means that NVIDIA's container runtime cannot work either.
pub(super) fn is_mismatch(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Failure>().is_some_and(|failure| failure.code == Some(VERSION_MISMATCH))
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
