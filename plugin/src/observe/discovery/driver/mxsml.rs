//! MetaX's MXSML.

use shardgate_core::vendor::Vendor;

use super::binding::{Driver, memory_fault, numbered};
use super::library::{Codes, Text, health, interface, optional, out};
use crate::model::{Device, UsageSample};
use crate::observe::host::Host;

interface! {
    fn mxSmlInit() -> Status;
    fn mxSmlGetDeviceCount() -> u32;
    fn mxSmlGetDeviceInfo(index: u32, info: &mut Info) -> Status;
    fn mxSmlGetMemoryInfo(index: u32, memory: &mut MxsmlMemory) -> Status;
    fn mxSmlGetDeviceIpUsage(index: u32, unit: u32, percent: &mut u32) -> Status;
    fn mxSmlGetTotalEccErrors(index: u32, errors: &mut Errors) -> Status;
}

#[derive(Default)]
#[repr(C)]
struct Info {
    _id_and_kind: [u32; 2],
    address: Text<32>,
    _gpu_and_node: [u32; 2],
    uuid: Text<96>,
    _brand_and_mode: [u32; 2],
    name: Text<32>,
}

#[derive(Default)]
#[repr(C)]
struct MxsmlMemory {
    _visible: [i64; 2],
    vram_kib: i64,
    vram_used_kib: i64,
    _rest: [i64; 2],
}

#[derive(Default)]
#[repr(C)]
struct Errors {
    _others: [u32; 3],
    dram_uncorrected: u32,
    _retired_pages: u32,
}

const _: () = assert!(size_of::<Info>() == 184);

const CODES: Codes = Codes {
    unsupported: &[3],
    meanings: &[(2, "no device"), (6, "invalid device"), (8, "no permission")],
};

const XCORE: u32 = 4;

pub(super) fn open(host: &Host) -> anyhow::Result<Box<dyn Driver>> {
    let api = Api(Library::open(host, Vendor::Metax, &CODES)?);
    api.mxSmlInit()?;
    Ok(Box::new(api))
}

impl Driver for Api {
    fn slots(&self) -> anyhow::Result<Vec<u32>> {
        numbered(self.mxSmlGetDeviceCount()?)
    }

    fn read(&self, index: u32) -> anyhow::Result<Vec<Device>> {
        let info = out(|it| self.mxSmlGetDeviceInfo(index, it))?;
        let memory = optional(|it| self.mxSmlGetMemoryInfo(index, it))?;
        let errors = out(|it| self.mxSmlGetTotalEccErrors(index, it));
        Ok(vec![Device {
            model: info.name.to_string(),
            memory_mib: memory.and_then(|it| (it.vram_kib / 1024).try_into().ok()),
            pci_address: Some(info.address.to_string().to_lowercase()),
            fault: health(errors, |it| memory_fault(it.dram_uncorrected.into())),
            ..Device::new(Vendor::Metax, index, info.uuid.to_string())
        }])
    }

    fn usage(&self, index: u32) -> anyhow::Result<Vec<UsageSample>> {
        let kib = out(|it| self.mxSmlGetMemoryInfo(index, it)).ok().map(|it| it.vram_used_kib);
        let bytes = kib.and_then(|kib| u64::try_from(kib).ok()?.checked_mul(1024));
        let percent = out(|it| self.mxSmlGetDeviceIpUsage(index, XCORE, it));
        Ok(vec![UsageSample::of_device(bytes, percent.ok())])
    }
}
