//! Asks a vendor's driver about its devices: one module for each interface.
//!
//! These calls can hang or crash, so only a probe process makes them. All `unsafe` code is
//! in `library` and in the declarations that use it.

mod amdgpu;
mod cndev;
mod dcmi;
mod library;
mod mtml;
mod mxsml;
mod nvidia_procfs;
mod nvml;
mod rsmi;
mod search;

use std::sync::Arc;

use shardgate_core::vendor::Vendor;

pub(crate) use self::search::{find_library, loader_path};
use crate::device::Device;
use crate::host::Host;
use crate::sysfs;

/// A slot is what the driver enumerates. It holds a device, or something else that it lists.
pub(crate) trait Driver: Send + Sync {
    fn slots(&self) -> anyhow::Result<Vec<u32>>;

    /// Touches no other slot, so that a lost card cannot take others with it.
    fn read(&self, slot: u32) -> anyhow::Result<Vec<Device>>;

    /// Pairs of indexes with a fast link from the first to the second.
    fn links(&self) -> Vec<(u32, u32)> {
        Vec::new()
    }

    /// Faults that were announced since the last call, each with its device's UUID.
    fn events(&self) -> anyhow::Result<Vec<(String, String)>> {
        Ok(Vec::new())
    }

    /// What is missing, if this is a fallback.
    fn shortcoming(&self) -> Option<String> {
        None
    }
}

pub(crate) fn open(host: &Host, vendor: Vendor) -> anyhow::Result<Arc<dyn Driver>> {
    Ok(match vendor {
        Vendor::Nvidia => match nvml::Nvml::open(host, vendor) {
            Ok(nvml) => Arc::new(nvml),
            Err(cause) => Arc::new(nvidia_procfs::Procfs::open(host, cause)?),
        },
        Vendor::Iluvatar | Vendor::Thead => Arc::new(nvml::Nvml::open(host, vendor)?),
        Vendor::Amd => Arc::new(amdgpu::Amdgpu::open(host)?),
        Vendor::Ascend => Arc::new(dcmi::Dcmi::open(host)?),
        Vendor::Cambricon => Arc::new(cndev::Cndev::open(host)?),
        Vendor::Hygon => Arc::new(rsmi::Rsmi::open(host)?),
        Vendor::Metax => Arc::new(mxsml::Mxsml::open(host)?),
        Vendor::Mthreads => Arc::new(mtml::Mtml::open(host)?),
    })
}

/// Whether the host has something that [`open`] could use. This loads nothing.
pub(crate) fn is_installed(host: &Host, vendor: Vendor) -> bool {
    match vendor {
        Vendor::Amd => !sysfs::drm_devices(host, vendor).is_empty(),
        Vendor::Hygon if !rsmi::is_hygon(host) => false,
        Vendor::Nvidia if !nvidia_procfs::addresses(host).is_empty() => true,
        _ => vendor
            .profile()
            .libraries
            .iter()
            .any(|name| search::find_library(host, vendor, name).is_some()),
    }
}

/// The fault that a count of uncorrectable memory errors amounts to.
fn memory_fault(errors: u64) -> Option<String> {
    (errors > 0).then(|| "uncorrectable memory errors".to_owned())
}

const MIB: u64 = 1 << 20;

/// Slots from 0. An absurd count is a broken library, and not a reason to ask that often.
fn numbered(count: u32) -> anyhow::Result<Vec<u32>> {
    const MAX_DEVICES: u32 = 256;
    anyhow::ensure!(
        count <= MAX_DEVICES,
        "the library claims {count} devices; reinstall the driver"
    );
    Ok((0..count).collect())
}
