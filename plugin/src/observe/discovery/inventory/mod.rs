//! Devices from a file, in the format of `gpustack-runtime detect --format json`.
//!
//! The format is not ours and keeps growing, so unknown keys are ignored unless they look like a
//! misspelling of a key that we read.

mod spelling;

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Value, json};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::shard::{MAX_DEVICE_LEN, is_device_name};
use shardgate_core::text::{self, FileError, clipped, printable, quoted};
use shardgate_core::vendor::{ASCEND_950, Vendor};
use shardgate_core::yaml::{self, Spanned, error_at, or_default};
use wildmatch::WildMatch;

use self::spelling::check_spelling;
use crate::model::{Device, MigInstance};

/// The kernel's limit.
const MAX_NUMA_NODES: u16 = 1024;
const MAX_DEVICES: usize = 256;

pub(crate) fn parse(bytes: &[u8]) -> Result<Vec<Device>, FileError> {
    let text = text::decode(bytes)?;
    check_spelling(&text)?;
    // An editor that is half-way through saving must not take every device away.
    let entries: Vec<Spanned<InventoryEntry>> = yaml::parse(&text)?
        .ok_or_else(|| FileError::at(0, "the inventory is empty; write [] for no devices"))?;
    if let Some(excess) = entries.get(MAX_DEVICES) {
        let cause = format!("a node may have {MAX_DEVICES} devices; is this one node's list?");
        return Err(error_at(excess, cause));
    }
    let mut devices = Vec::new();
    let mut seen = HashSet::new();
    for entry in &entries {
        let device = entry.value.device().map_err(|cause| error_at(entry, cause))?;
        for (field, value) in [("index", device.index.to_string()), ("uuid", device.name())] {
            if !seen.insert((device.vendor, field, value)) {
                let cause = format!("{device} has the same {field} as an earlier one; correct it");
                return Err(error_at(entry, cause));
            }
        }
        devices.push(device);
    }
    devices.sort_by_key(|device| (device.vendor, device.index));
    Ok(devices)
}

/// A device as an inventory lists it.
pub(crate) fn entry(device: &Device) -> Value {
    let instance = |mig: &MigInstance| {
        let ids = json!({"gpu_instance_id": mig.gpu_instance, "compute_instance_id": mig.compute_instance});
        json!({"uuid": mig.uuid, "name": mig.profile, "memory": mig.memory_mib, "appendix": ids})
    };
    let instances = device.mig.as_ref().map(|all| Vec::from_iter(all.iter().map(instance)));
    let numa = Vec::from_iter(device.numa_nodes.iter().map(u16::to_string)).join(",");
    let is_implied = device.kfd_id == implied_kfd_id(device);
    let kfd_id = (!is_implied).then(|| format!("{:#x}", device.kfd_id.unwrap_or(0)));
    let appendix = [
        ("bdf", json!(device.pci_address)),
        ("numa", json!(Some(numa).filter(|it| !it.is_empty()))),
        ("minor_number", json!(device.minor)),
        ("card_id", json!(device.drm_card)),
        ("renderd_id", json!(device.drm_render)),
        ("physical_id", json!(device.logic_id.map(|_| device.index))),
        ("mig", json!(device.mig.as_ref().map(|_| true))),
        ("mig_devices", json!(instances)),
        ("kfd_id", json!(kfd_id)),
        ("integrated", json!(device.integrated.then_some(true))),
        ("peers", json!(Some(&device.peers).filter(|it| !it.is_empty()))),
    ];
    json!({
        "manufacturer": device.vendor,
        "index": device.logic_id.unwrap_or(device.driver_index()),
        "uuid": device.uuid,
        "name": device.model,
        "memory": device.memory_mib,
        "cores": device.cores,
        "memory_status": if device.fault.is_some() { "unhealthy" } else { "healthy" },
        "appendix": Value::from_iter(appendix.into_iter().filter(|(_, value)| !value.is_null())),
    })
}

#[derive(Deserialize)]
struct InventoryEntry {
    manufacturer: Vendor,
    index: u32,
    uuid: Option<String>,
    name: Option<String>,
    memory: Option<u64>,
    cores: Option<u32>,
    memory_status: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    appendix: Appendix,
}

#[derive(Default, Deserialize)]
struct Appendix {
    bdf: Option<String>,
    numa: Option<String>,
    minor_number: Option<u32>,
    card_id: Option<u32>,
    renderd_id: Option<u32>,
    physical_id: Option<u32>,
    mig: Option<bool>,
    mig_devices: Option<Vec<MigEntry>>,
    /// Shardgate adds this key and the next two to the format.
    peers: Option<Vec<u32>>,
    kfd_id: Option<String>,
    integrated: Option<bool>,
}

#[derive(Deserialize)]
struct MigEntry {
    uuid: String,
    name: String,
    memory: Option<u64>,
    appendix: MigAppendix,
}

#[derive(Deserialize)]
struct MigAppendix {
    gpu_instance_id: u32,
    compute_instance_id: u32,
}

impl MigEntry {
    fn instance(&self) -> MigInstance {
        MigInstance {
            uuid: printable(&self.uuid),
            profile: printable(&self.name),
            memory_mib: self.memory,
            gpu_instance: self.appendix.gpu_instance_id,
            compute_instance: self.appendix.compute_instance_id,
            fault: None,
        }
    }
}

impl InventoryEntry {
    fn device(&self) -> Result<Device, String> {
        let Self { manufacturer: vendor, index, appendix, .. } = self;
        let fault = |cause: &str| format!("{vendor} device {index} {cause}");
        let uuid = self.uuid.as_deref().ok_or_else(|| fault("has no `uuid`; add it"))?;
        let mut device = Device::new(*vendor, *index, printable(uuid));
        if *vendor == Vendor::Ascend {
            let missing = "has no `appendix.physical_id`; add the number of its /dev/davinci node";
            device.index = appendix.physical_id.ok_or_else(|| fault(missing))?;
            device.logic_id = Some(*index);
            let model = self.name.as_deref().unwrap_or_default();
            device.by_logic_id = ASCEND_950.iter().any(|glob| WildMatch::new(glob).matches(model));
        } else {
            device.drm_card = appendix.card_id;
        }
        if !is_device_name(&device.name()) || !is_device_name(&device.compact_uuid()) {
            let rule = format!("up to {MAX_DEVICE_LEN} letters, digits, `-`, `_` and `.`");
            return Err(fault(&format!("has the `uuid` {}; use {rule}", quoted(uuid))));
        }
        device.kfd_id = match appendix.kfd_id.as_deref().filter(|_| *vendor == Vendor::Amd) {
            None => implied_kfd_id(&device),
            Some(text) => {
                let id =
                    text.trim().strip_prefix("0x").and_then(|it| u64::from_str_radix(it, 16).ok());
                let cause =
                    format!("has the `appendix.kfd_id` {}; write it like 0x1f", quoted(text));
                Some(id.ok_or_else(|| fault(&cause))?).filter(|id| *id != 0)
            }
        };
        let numa = appendix.numa.as_deref().unwrap_or_default();
        let unreadable = format!("has the `appendix.numa` {}; write 0, 0-1 or 0,2", quoted(numa));
        let status = self.memory_status.as_deref().map(str::trim);
        let status = status.filter(|it| !it.eq_ignore_ascii_case("healthy"));
        let instances = appendix.mig_devices.iter().flatten();
        Ok(Device {
            model: printable(clipped(self.name.as_deref().unwrap_or_default(), 256)),
            memory_mib: self.memory,
            pci_address: appendix.bdf.as_deref().map(printable),
            numa_nodes: numa_nodes(numa).ok_or_else(|| fault(&unreadable))?,
            minor: appendix.minor_number,
            drm_render: appendix.renderd_id,
            mig: (appendix.mig == Some(true)).then(|| instances.map(MigEntry::instance).collect()),
            cores: self.cores,
            integrated: appendix.integrated == Some(true),
            peers: appendix.peers.clone().unwrap_or_default(),
            fault: status.map(|text| {
                Problem::usual(
                    Code::DeviceFault,
                    format!("the inventory's memory_status is {}", quoted(text)),
                )
            }),
            ..device
        })
    }
}

/// Unless an inventory says otherwise, an AMD device's UUID is ROCm's: `GPU-` and KFD's id.
fn implied_kfd_id(device: &Device) -> Option<u64> {
    let hex = device.uuid.strip_prefix("GPU-").filter(|hex| hex.len() == 16)?;
    u64::from_str_radix(hex, 16).ok().filter(|id| *id != 0 && device.vendor == Vendor::Amd)
}

/// Reads the kernel's list notation, where -1 or nothing means unknown.
fn numa_nodes(list: &str) -> Option<Vec<u16>> {
    let number = |text: &str| text.trim().parse::<u16>().ok().filter(|it| *it < MAX_NUMA_NODES);
    let mut nodes = std::collections::BTreeSet::new();
    for range in list.split(',').filter(|it| !matches!(it.trim(), "" | "-1")) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let range = number(first)?..=number(last)?;
        nodes.extend((!range.is_empty()).then_some(range)?);
    }
    Some(nodes.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_each_number_from_its_own_field() {
        let devices = parse(
            b"\x1b[2J\x1b[H[
            {\"manufacturer\": \"ascend\", \"index\": 0, \"uuid\": \"A 1 B\", \"memory_status\": \"unhealthy\",
             \"appendix\": {\"physical_id\": 5, \"card_id\": 9, \"numa\": \"0-1,4\"}},
            {\"manufacturer\": \"amd\", \"index\": 0, \"uuid\": \"GPU-a\", \"power\": null, \"memory_status\": \" Healthy \",
             \"appendix\": {\"card_id\": 1, \"renderd_id\": \"128\", \"numa\": -1}}]",
        );
        let [amd, ascend] = &devices.unwrap()[..] else { panic!() };
        assert_eq!(
            (amd.name(), amd.drm_card, amd.drm_render),
            ("GPU-a".into(), Some(1), Some(128))
        );
        assert!(amd.numa_nodes.is_empty() && amd.fault.is_none());
        assert_eq!((ascend.name(), ascend.drm_card), ("5".into(), None));
        assert!(ascend.numa_nodes == [0, 1, 4] && ascend.fault.is_some());
    }

    #[test]
    fn errors_give_line_device_and_field() {
        let cases = [
            ("manufacturer: nvidia, index: 3", "nvidia device 3 has no `uuid`"),
            ("manufacturer: nvdia, index: 1", "did you mean `nvidia`?"),
            ("manufacturer: nvidia, uuid: b", "index"),
            ("manufacturer: ascend, index: 1, uuid: b", "`appendix.physical_id`"),
            ("manufacturer: amd, index: 0, uuid: b", "same index"),
            ("manufacturer: amd, index: 1, uuid: a", "same uuid"),
            ("manufacturer: amd, index: 1, uuid: 'a,b'", "`uuid` \"a,b\""),
            ("manufacturer: amd, index: 1, uuid: b, appendix: {numa: 0-99999}", "`appendix.numa`"),
            ("manufacturer: amd, index: 1, uuid: b, appendix: {kfd_id: 31}", "like 0x1f"),
        ];
        for (entry, cause) in cases {
            let text = format!("[{{manufacturer: amd, index: 0, uuid: a}},\n {{{entry}}}]");
            let error = parse(text.as_bytes()).unwrap_err();
            assert!(error.line == Some(2) && error.cause.contains(cause), "{entry}: {error}");
        }
        assert!(parse(b"").is_err());
        assert_eq!(parse(b"[]"), Ok(vec![]));
    }
}
