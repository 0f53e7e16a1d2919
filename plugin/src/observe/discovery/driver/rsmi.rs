//! Hygon's build of ROCm SMI.

use std::ffi::c_int;

use anyhow::ensure;
use shardgate_core::vendor::Vendor;

use super::binding::{Driver, MIB, memory_fault, numbered};
use super::library::{Codes, Text, health, interface, optional, out};
use crate::model::{Device, UsageSample};
use crate::observe::discovery::sysfs;
use crate::observe::host::Host;

interface! {
    fn rsmi_init(flags: u64) -> Status;
    fn rsmi_num_monitor_devices(count: &mut u32) -> Status;
    fn rsmi_dev_unique_id_get(index: u32, serial: &mut u64) -> Status;
    fn rsmi_dev_name_get(index: u32, name: &mut Text<256>, length: usize) -> Status;
    fn rsmi_dev_memory_total_get(index: u32, kind: c_int, bytes: &mut u64) -> Status;
    fn rsmi_dev_memory_usage_get(index: u32, kind: c_int, bytes: &mut u64) -> Status;
    fn rsmi_dev_busy_percent_get(index: u32, percent: &mut u32) -> Status;
    fn rsmi_dev_pci_id_get(index: u32, address: &mut u64) -> Status;
    fn rsmi_dev_ecc_count_get(index: u32, block: u64, corrected_uncorrected: &mut [u64; 2]) -> Status;
}

const CODES: Codes = Codes {
    // A device without ECC has no file to read, and the library reports that with either code.
    unsupported: &[2, 3],
    meanings: &[(4, "no permission"), (8, "the driver is not loaded")],
};
const VRAM: c_int = 0;
const MEMORY_CONTROLLER: u64 = 1;

struct Rsmi {
    api: Api,
    host: Host,
}

/// AMD's library has the same file name, so we look for other signs of Hygon.
pub(super) fn is_hygon(host: &Host) -> bool {
    ["/opt/hyhal", "/opt/dtk", "/dev/mkfd"].iter().any(|path| host.locate(path).exists())
        || !sysfs::accelerators(host, Vendor::Hygon).is_empty()
}

pub(super) fn open(host: &Host) -> anyhow::Result<Box<dyn Driver>> {
    ensure!(is_hygon(host), "the host has nothing of Hygon's");
    let api = Api(Library::open(host, Vendor::Hygon, &CODES)?);
    api.rsmi_init(0)?;
    Ok(Box::new(Rsmi { api, host: host.clone() }))
}

impl Driver for Rsmi {
    fn slots(&self) -> anyhow::Result<Vec<u32>> {
        numbered(out(|it| self.api.rsmi_num_monitor_devices(it))?)
    }

    fn read(&self, index: u32) -> anyhow::Result<Vec<Device>> {
        let api = &self.api;
        let packed = out(|it| api.rsmi_dev_pci_id_get(index, it))?;
        let address = sysfs::packed_address((packed >> 32) as u32, packed as u32);
        if sysfs::is_foreign(&self.host, Vendor::Hygon, &address) {
            return Ok(Vec::new());
        }
        let serial = out(|it| api.rsmi_dev_unique_id_get(index, it))?;
        let name = optional(|it| api.rsmi_dev_name_get(index, it, 256))?;
        let bytes = optional(|it| api.rsmi_dev_memory_total_get(index, VRAM, it))?;
        let errors = out(|it| api.rsmi_dev_ecc_count_get(index, MEMORY_CONTROLLER, it));
        Ok(vec![Device {
            model: name.unwrap_or_default().to_string(),
            memory_mib: bytes.map(|bytes| bytes / MIB),
            pci_address: Some(address),
            fault: health(errors, |[_, uncorrected]| memory_fault(uncorrected)),
            ..Device::new(Vendor::Hygon, index, format!("GPU-{serial:016x}"))
        }])
    }

    fn usage(&self, index: u32) -> anyhow::Result<Vec<UsageSample>> {
        let bytes = out(|it| self.api.rsmi_dev_memory_usage_get(index, VRAM, it));
        let percent = out(|it| self.api.rsmi_dev_busy_percent_get(index, it));
        Ok(vec![UsageSample::of_device(bytes.ok(), percent.ok())])
    }
}
