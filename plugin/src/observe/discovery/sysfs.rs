//! Reads what the kernel knows about PCI devices of any vendor.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use shardgate_core::vendor::Vendor;

use crate::model::Device;
use crate::observe::host::Host;

const PCI_DEVICES: &str = "/sys/bus/pci/devices";

/// Caches vendor and base class by address, since we scan hundreds of devices every few seconds.
static IDENTITIES: Mutex<BTreeMap<String, (u16, u8)>> = Mutex::new(BTreeMap::new());

/// The addresses of a vendor's accelerators, whether or not a driver has them.
pub(crate) fn accelerators(host: &Host, vendor: Vendor) -> Vec<String> {
    let profile = vendor.profile();
    let mut addresses = host.list(PCI_DEVICES);
    let mut known = IDENTITIES.lock().unwrap_or_else(PoisonError::into_inner);
    known.retain(|address, _| addresses.binary_search(address).is_ok());
    addresses.retain(|address| {
        let found = known.get(address).copied().or_else(|| identity(host, address));
        known.extend(found.map(|identity| (address.clone(), identity)));
        found.is_some_and(|(id, class)| {
            id == profile.pci_vendor && profile.pci_classes.contains(&class)
        })
    });
    addresses
}

/// The addresses of the devices that a vendor's DRM driver has taken.
pub(crate) fn drm_devices(host: &Host, vendor: Vendor) -> Vec<String> {
    let drivers = vendor.profile().drm_drivers.iter();
    let listed = drivers.flat_map(|driver| host.list(&format!("/sys/module/{driver}")));
    // A driver that is built into the kernel may have no entry under /sys/module.
    let is_taken = |address: &String| {
        let driver = host.locate(format!("{PCI_DEVICES}/{address}/driver"));
        let name = format!("pci:{}", driver.file_name().unwrap_or_default().display());
        !driver.exists() || vendor.profile().drm_drivers.iter().any(|it| it.ends_with(&name))
    };
    let unlisted = accelerators(host, vendor).into_iter().filter(is_taken);
    let mut addresses: Vec<_> = listed.chain(unlisted).collect();
    addresses
        .retain(|address| address.contains(':') && !drm_entries(host, vendor, address).is_empty());
    addresses.sort();
    addresses.dedup();
    addresses
}

/// Whether the kernel knows that `address` is some other vendor's.
pub(crate) fn is_foreign(host: &Host, vendor: Vendor, address: &str) -> bool {
    identity(host, address).is_some_and(|(id, _)| id != vendor.profile().pci_vendor)
}

/// Absent if the device has no such attribute. A driver also refuses reads during a reset.
pub(crate) fn attribute(
    host: &Host,
    vendor: Vendor,
    address: &str,
    name: &str,
) -> anyhow::Result<Option<String>> {
    let read = |directory| host.try_read(&format!("{directory}/{name}")).transpose();
    directories(vendor, address).find_map(read).transpose()
}

/// The name of the kernel driver that has taken a device, and its version if it has one.
pub(crate) fn kernel_driver(host: &Host, address: &str) -> Option<String> {
    let driver = host.locate(format!("{PCI_DEVICES}/{address}/driver"));
    let name = driver.file_name().filter(|_| driver.exists())?.to_str()?;
    let version = host.read(&format!("/sys/module/{name}/version"));
    Some(version.map_or(name.to_owned(), |version| format!("{name} {version}")))
}

/// Fills in the NUMA node and the DRM numbers, which sysfs lists under the PCI address.
pub(crate) fn complete(host: &Host, device: &mut Device) -> anyhow::Result<()> {
    let (vendor, Some(address)) = (device.vendor, &device.pci_address) else { return Ok(()) };
    // The kernel writes -1 for a node that it does not know.
    let numa = attribute(host, vendor, address, "numa_node")?.and_then(|it| it.parse().ok());
    device.numa_nodes = Vec::from_iter(numa);
    // A compute partition has nodes of its own.
    if !vendor.profile().drm_drivers.is_empty() && device.drm_render.is_none() {
        (device.drm_card, device.drm_render) = drm_numbers(host, vendor, address);
    }
    Ok(())
}

/// N and M of a device's `cardN` and `renderDM`.
pub(crate) fn drm_numbers(
    host: &Host,
    vendor: Vendor,
    address: &str,
) -> (Option<u32>, Option<u32>) {
    numbers_in(&drm_entries(host, vendor, address))
}

/// Likewise, from the names in a `drm` directory.
pub(crate) fn numbers_in(entries: &[String]) -> (Option<u32>, Option<u32>) {
    let number = |prefix| entries.iter().find_map(|it| it.strip_prefix(prefix)?.parse().ok());
    (number("card"), number("renderD"))
}

/// The name of a device in sysfs.
pub(crate) fn address(domain: u32, bus: u32, device: u32, function: u32) -> String {
    format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
}

/// Unpacks the `bus << 8 | device << 3 | function` of AMD's interfaces.
pub(crate) fn packed_address(domain: u32, location: u32) -> String {
    address(domain, location >> 8 & 0xff, location >> 3 & 0x1f, location & 0x7)
}

fn drm_entries(host: &Host, vendor: Vendor, address: &str) -> Vec<String> {
    let mut lists = directories(vendor, address).map(|it| host.list(&format!("{it}/drm")));
    lists.find(|entries| !entries.is_empty()).unwrap_or_default()
}

/// The paths that lead to one device.
fn directories(vendor: Vendor, address: &str) -> impl Iterator<Item = String> {
    let drivers = vendor.profile().drm_drivers.iter();
    let by_driver = drivers.map(move |driver| format!("/sys/module/{driver}/{address}"));
    by_driver.chain([format!("{PCI_DEVICES}/{address}")])
}

fn identity(host: &Host, address: &str) -> Option<(u16, u8)> {
    let hex = |name| {
        let text = host.read(&format!("{PCI_DEVICES}/{address}/{name}"))?;
        u32::from_str_radix(text.trim_start_matches("0x"), 16).ok()
    };
    Some((hex("vendor")?.try_into().ok()?, (hex("class")? >> 16).try_into().ok()?))
}
