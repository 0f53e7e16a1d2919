//! Asks a vendor's driver about its devices: one module for each interface.
//!
//! These calls can hang or crash, so only a probe process makes them. All `unsafe` code is
//! in `library` and in the declarations that use it.

mod amdgpu;
mod binding;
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

pub(crate) use self::binding::Driver;
pub(crate) use self::search::{find_library, loader_path};
use crate::discovery::sysfs;
use crate::host::Host;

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
