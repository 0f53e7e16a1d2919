//! MThreads' MTML. Its devices and their memory are objects that must be freed.

use std::ffi::c_int;

use shardgate_core::vendor::Vendor;

use super::binding::{Driver, MIB, memory_fault, numbered};
use super::library::{Codes, Opaque, Text, health, interface, optional, out};
use crate::model::{Device, UsageSample};
use crate::observe::discovery::sysfs;
use crate::observe::host::Host;

interface! {
    fn mtmlLibraryInit(library: &mut Opaque) -> Status;
    fn mtmlLibraryCountDevice(library: Opaque, count: &mut u32) -> Status;
    fn mtmlLibraryInitDeviceByIndex(library: Opaque, index: u32, device: &mut Opaque) -> Status;
    fn mtmlLibraryFreeDevice(device: Opaque) -> Status;
    fn mtmlDeviceGetUUID(device: Opaque, uuid: &mut Text<48>, length: u32) -> Status;
    fn mtmlDeviceGetName(device: Opaque, name: &mut Text<32>, length: u32) -> Status;
    fn mtmlDeviceGetPciInfo(device: Opaque, pci: &mut MtmlPci) -> Status;
    fn mtmlDeviceInitMemory(device: Opaque, memory: &mut Opaque) -> Status;
    fn mtmlDeviceFreeMemory(memory: Opaque) -> Status;
    fn mtmlMemoryGetTotal(memory: Opaque, bytes: &mut u64) -> Status;
    fn mtmlMemoryGetUsed(memory: Opaque, bytes: &mut u64) -> Status;
    fn mtmlDeviceInitGpu(device: Opaque, gpu: &mut Opaque) -> Status;
    fn mtmlDeviceFreeGpu(gpu: Opaque) -> Status;
    fn mtmlGpuGetUtilization(gpu: Opaque, percent: &mut u32) -> Status;
    fn mtmlMemoryGetEccErrorCounter(memory: Opaque, kind: c_int, period: c_int, place: c_int, count: &mut u64) -> Status;
}

#[derive(Default)]
#[repr(C)]
struct MtmlPci {
    _address: Text<32>,
    segment: u32,
    bus: u32,
    device: u32,
    _rest: [u32; 15],
}

const _: () = assert!(size_of::<MtmlPci>() == 104);

const CODES: Codes = Codes { unsupported: &[4], meanings: &[(1, "the driver is not loaded")] };
const UNCORRECTED: c_int = 1;
const VOLATILE: c_int = 0;
const DRAM: c_int = 1;

struct Mtml {
    api: Api,
    library: Opaque,
}

pub(super) fn open(host: &Host) -> anyhow::Result<Box<dyn Driver>> {
    let api = Api(Library::open(host, Vendor::Mthreads, &CODES)?);
    Ok(Box::new(Mtml { library: out(|it| api.mtmlLibraryInit(it))?, api }))
}

impl Mtml {
    fn describe(&self, index: u32, handle: Opaque) -> anyhow::Result<Device> {
        let api = &self.api;
        let uuid = out(|it| api.mtmlDeviceGetUUID(handle, it, 48))?.to_string();
        let name = optional(|it| api.mtmlDeviceGetName(handle, it, 32))?;
        let pci = optional(|it| api.mtmlDeviceGetPciInfo(handle, it))?;
        let memory = out(|it| api.mtmlDeviceInitMemory(handle, it))?;
        let errors =
            out(|it| api.mtmlMemoryGetEccErrorCounter(memory, UNCORRECTED, VOLATILE, DRAM, it));
        let bytes = optional(|it| api.mtmlMemoryGetTotal(memory, it));
        drop(api.mtmlDeviceFreeMemory(memory));
        Ok(Device {
            model: name.unwrap_or_default().to_string(),
            memory_mib: bytes?.map(|bytes| bytes / MIB),
            pci_address: pci.map(|it| sysfs::address(it.segment, it.bus, it.device, 0)),
            fault: health(errors, memory_fault),
            ..Device::new(Vendor::Mthreads, index, uuid)
        })
    }
}

impl Driver for Mtml {
    fn slots(&self) -> anyhow::Result<Vec<u32>> {
        numbered(out(|it| self.api.mtmlLibraryCountDevice(self.library, it))?)
    }

    fn read(&self, index: u32) -> anyhow::Result<Vec<Device>> {
        let handle = out(|it| self.api.mtmlLibraryInitDeviceByIndex(self.library, index, it))?;
        let device = self.describe(index, handle);
        drop(self.api.mtmlLibraryFreeDevice(handle));
        Ok(vec![device?])
    }

    fn usage(&self, index: u32) -> anyhow::Result<Vec<UsageSample>> {
        let api = &self.api;
        let handle = out(|it| api.mtmlLibraryInitDeviceByIndex(self.library, index, it))?;
        let bytes = out(|it| api.mtmlDeviceInitMemory(handle, it)).and_then(|memory| {
            let bytes = out(|it| api.mtmlMemoryGetUsed(memory, it));
            drop(api.mtmlDeviceFreeMemory(memory));
            bytes
        });
        let percent = out(|it| api.mtmlDeviceInitGpu(handle, it)).and_then(|gpu| {
            let percent = out(|it| api.mtmlGpuGetUtilization(gpu, it));
            drop(api.mtmlDeviceFreeGpu(gpu));
            percent
        });
        drop(api.mtmlLibraryFreeDevice(handle));
        Ok(vec![UsageSample::of_device(bytes.ok(), percent.ok())])
    }
}
