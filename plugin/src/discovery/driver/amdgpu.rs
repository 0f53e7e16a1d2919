//! AMD's devices, from what the amdgpu and KFD drivers put in sysfs.

use std::collections::BTreeMap;

use anyhow::{Context as _, ensure};
use shardgate_core::text::printable;
use shardgate_core::vendor::Vendor;

use super::binding::{Driver, MIB, memory_fault, numbered};
use crate::discovery::sysfs;
use crate::host::Host;
use crate::model::{ADDRESS_UUID, Device};

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";
const XGMI: u64 = 11;

struct Amdgpu(Host);

type Properties = BTreeMap<String, u64>;

pub(super) fn open(host: &Host) -> anyhow::Result<Box<dyn Driver>> {
    let driver = Amdgpu(host.clone());
    ensure!(!driver.addresses().is_empty(), "the amdgpu kernel module has no device; load it");
    Ok(Box::new(driver))
}

impl Amdgpu {
    /// The PCI addresses, in the order of ROCm's indexes.
    fn addresses(&self) -> Vec<String> {
        sysfs::drm_devices(&self.0, Vendor::Amd)
    }

    /// KFD's GPU nodes: the name of each, its PCI address and its properties.
    fn nodes(&self) -> impl Iterator<Item = (String, String, Properties)> {
        self.0.list(TOPOLOGY).into_iter().filter_map(|node| {
            let properties = self.properties(&format!("{TOPOLOGY}/{node}"));
            let number = |name| properties.get(name).and_then(|it| u32::try_from(*it).ok());
            number("simd_count").filter(|count| *count > 0)?;
            let address =
                sysfs::packed_address(number("domain").unwrap_or(0), number("location_id")?);
            Some((node, address, properties))
        })
    }

    fn properties(&self, directory: &str) -> Properties {
        let text = self.0.read(&format!("{directory}/properties")).unwrap_or_default();
        let property = |(key, value): (&str, &str)| Some((key.into(), value.trim().parse().ok()?));
        text.lines().filter_map(|line| property(line.split_once(' ')?)).collect()
    }
}

impl Driver for Amdgpu {
    fn slots(&self) -> anyhow::Result<Vec<u32>> {
        numbered(self.addresses().len().try_into()?)
    }

    fn read(&self, index: u32) -> anyhow::Result<Vec<Device>> {
        let address = self.addresses().into_iter().nth(index as usize).context("it has gone")?;
        let attribute = |name| sysfs::attribute(&self.0, Vendor::Amd, &address, name);
        let (node, _, kfd) = self.nodes().find(|node| node.1 == address).unwrap_or_default();

        let serial = attribute("unique_id").and_then(|it| u64::from_str_radix(&it, 16).ok());
        let uuid = match serial.or(kfd.get("unique_id").copied()).filter(|serial| *serial != 0) {
            Some(serial) => format!("GPU-{serial:016x}"),
            None => format!("{ADDRESS_UUID}{}", address.replace(':', "-")),
        };
        let model = attribute("product_name").filter(|name| !name.is_empty());
        let model = model.or_else(|| self.0.read(&format!("{TOPOLOGY}/{node}/name")));
        let cores = kfd.get("simd_count").zip(kfd.get("simd_per_cu"));
        let errors = attribute("ras/umc_err_count").and_then(|counts| {
            counts.lines().find_map(|line| line.strip_prefix("ue:")?.trim().parse().ok())
        });
        Ok(vec![Device {
            model: printable(&model.unwrap_or_default()),
            memory_mib: attribute("mem_info_vram_total")
                .and_then(|bytes| Some(bytes.parse::<u64>().ok()? / MIB)),
            cores: cores.and_then(|(simds, each)| simds.checked_div(*each)?.try_into().ok()),
            fault: errors.and_then(memory_fault),
            pci_address: Some(address),
            ..Device::new(Vendor::Amd, index, uuid)
        }])
    }

    fn links(&self) -> Vec<(u32, u32)> {
        let addresses = self.addresses();
        let index = |address| (0..).zip(&addresses).find(|it| *it.1 == address).map(|it| it.0);
        let indexes: BTreeMap<String, u32> =
            self.nodes().filter_map(|(node, address, _)| Some((node, index(address)?))).collect();
        let mut links = Vec::new();
        for (node, from) in &indexes {
            let directory = format!("{TOPOLOGY}/{node}/io_links");
            for link in self.0.list(&directory) {
                let link = self.properties(&format!("{directory}/{link}"));
                let to = link.get("node_to").and_then(|node| indexes.get(&node.to_string()));
                links.extend(to.filter(|_| link.get("type") == Some(&XGMI)).map(|to| (*from, *to)));
            }
        }
        links
    }
}
