//! Cambricon's CNDev. Output parameters come first, and many structs start with their version.

use std::ffi::c_char;

use anyhow::ensure;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::Vendor;

use super::binding::{Driver, MIB, numbered};
use super::library::{Codes, Text, health, interface, optional, out, supported};
use crate::model::{Device, UsageSample};
use crate::observe::discovery::sysfs;
use crate::observe::host::Host;

interface! {
    fn cndevInit(reserved: i32) -> Status;
    fn cndevGetDeviceCount(count: &mut Count) -> Status;
    fn cndevGetDeviceHandleByIndex(index: u32, device: &mut i32) -> Status;
    fn cndevGetUUID(uuid: &mut Uuid, device: i32) -> Status;
    fn cndevGetCardNameStringByDevId(device: i32) -> *const c_char;
    fn cndevGetMemoryUsageV2(memory: &mut CndevMemory, device: i32) -> Status;
    fn cndevGetPCIeInfoV2(pci: &mut CndevPci, device: i32) -> Status;
    fn cndevGetDeviceUtilizationInfo(busy: &mut Busy, device: i32) -> Status;
    fn cndevGetCardHealthState(state: &mut CndevHealth, device: i32) -> Status;
}

#[repr(transparent)]
struct CndevVersion(i32);

#[derive(Default)]
#[repr(C)]
struct Count(CndevVersion, u32);

#[derive(Default)]
#[repr(C)]
struct Uuid(CndevVersion, Text<37>, u64);

#[derive(Default)]
#[repr(C)]
struct CndevMemory {
    mib: i64,
    used_mib: i64,
    _rest: [u64; 20],
}

#[derive(Default)]
#[repr(C)]
struct CndevPci {
    _ids: [u32; 3],
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
    _rest: [u32; 9],
}

#[derive(Default)]
#[repr(C)]
struct CndevHealth {
    _version: CndevVersion,
    /// Zero means a fault here, unlike in other vendors' interfaces.
    healthy: i32,
    _states: [i32; 2],
}

#[derive(Default)]
#[repr(C)]
struct Busy {
    _version: CndevVersion,
    average: u32,
    _cores: [[u32; 20]; 4],
}

const _: () = assert!(
    size_of::<Uuid>() == 56 && size_of::<CndevMemory>() == 176 && size_of::<CndevPci>() == 64
);

const CODES: Codes = Codes {
    unsupported: &[10],
    meanings: &[
        (1, "the driver is not loaded"),
        (2, "the driver is too old"),
        (6, "invalid device"),
        (12, "no devices"),
        (13, "no permission"),
    ],
};

pub(super) fn open(host: &Host) -> anyhow::Result<Box<dyn Driver>> {
    let api = Api(Library::open(host, Vendor::Cambricon, &CODES)?);
    api.cndevInit(0)?;
    Ok(Box::new(api))
}

impl Driver for Api {
    fn slots(&self) -> anyhow::Result<Vec<u32>> {
        numbered(out(|it| self.cndevGetDeviceCount(it))?.1)
    }

    fn read(&self, index: u32) -> anyhow::Result<Vec<Device>> {
        let device = out(|it| self.cndevGetDeviceHandleByIndex(index, it))?;
        let uuid = out(|it| self.cndevGetUUID(it, device))?.1.to_string();
        ensure!(!uuid.is_empty(), "cndevGetUUID gave an empty UUID");
        let memory = optional(|it| self.cndevGetMemoryUsageV2(it, device))?;
        let pci = optional(|it| self.cndevGetPCIeInfoV2(it, device))?;
        let name = supported(self.cndevGetCardNameStringByDevId(device))?;
        ensure!(name != Some(None), "cndevGetCardNameStringByDevId gave no name");
        let state = out(|it| self.cndevGetCardHealthState(it, device));
        Ok(vec![Device {
            model: name.flatten().unwrap_or_default(),
            memory_mib: memory.and_then(|it| it.mib.try_into().ok()),
            pci_address: pci.map(|it| sysfs::address(it.domain, it.bus, it.device, it.function)),
            fault: health(state, |it| {
                (it.healthy == 0)
                    .then(|| Problem::usual(Code::DeviceFault, "the device reports a fault"))
            }),
            ..Device::new(Vendor::Cambricon, index, format!("MLU-{uuid}"))
        }])
    }

    fn usage(&self, index: u32) -> anyhow::Result<Vec<UsageSample>> {
        let device = out(|it| self.cndevGetDeviceHandleByIndex(index, it))?;
        let mib = out(|it| self.cndevGetMemoryUsageV2(it, device)).ok().map(|it| it.used_mib);
        let bytes = mib.and_then(|mib| u64::try_from(mib).ok()?.checked_mul(MIB));
        let percent = out(|it| self.cndevGetDeviceUtilizationInfo(it, device));
        Ok(vec![UsageSample::of_device(bytes, percent.ok().map(|it| it.average))])
    }
}

impl Default for CndevVersion {
    fn default() -> Self {
        Self(6)
    }
}
