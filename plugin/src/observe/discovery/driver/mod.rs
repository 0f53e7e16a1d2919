//! Asks a vendor's driver about its devices: one module for each interface.
//!
//! These calls can hang or crash, so only a probe process makes them. All `unsafe` code is
//! in `drm`, in `library` and in the declarations that use it.

mod amdgpu;
mod binding;
mod cndev;
mod dcmi;
mod drm;
mod kfd;
mod library;
mod loader_cache;
mod mtml;
mod mxsml;
mod nvidia_procfs;
mod nvml;
mod rsmi;
mod search;

use shardgate_core::vendor::Vendor;

pub(crate) use self::binding::{Driver, Xid};
pub(crate) use self::search::{find_library, loader_path};
use super::sysfs;
use crate::observe::host::Host;

pub(crate) fn open(host: &Host, vendor: Vendor) -> anyhow::Result<Box<dyn Driver>> {
    match vendor {
        Vendor::Nvidia => nvml::open(host, vendor).or_else(|why| nvidia_procfs::open(host, why)),
        Vendor::Iluvatar | Vendor::Thead => nvml::open(host, vendor),
        Vendor::Amd => amdgpu::open(host),
        Vendor::Ascend => dcmi::open(host),
        Vendor::Cambricon => cndev::open(host),
        Vendor::Hygon => rsmi::open(host),
        Vendor::Metax => mxsml::open(host),
        Vendor::Mthreads => mtml::open(host),
    }
}

/// Whether the host has something that [`open`] could use. This loads nothing.
pub(crate) fn is_installed(host: &Host, vendor: Vendor) -> bool {
    let is_found = |name: &&str| find_library(host, vendor, name).is_some();
    match vendor {
        Vendor::Amd => !sysfs::drm_devices(host, vendor).is_empty(),
        Vendor::Hygon if !rsmi::is_hygon(host) => false,
        Vendor::Nvidia if !nvidia_procfs::addresses(host).is_empty() => true,
        _ => vendor.profile().libraries.iter().any(is_found),
    }
}
