//! One physical accelerator.

use std::ops::Not;

use serde::{Deserialize, Serialize};
use shardgate_core::node;
use shardgate_core::problem::Problem;
use shardgate_core::text::short_hash;
use shardgate_core::vendor::{DeviceKey, Number, Vendor};

/// It is stored in the state directory, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Device {
    pub(crate) vendor: Vendor,
    /// What rules and per-device resources call it. On Ascend this is the physical id.
    pub(crate) index: u32,
    /// The driver's present number for it, where that differs. `index` stays, so that a rule
    /// keeps matching the same device.
    pub(crate) driver_index: Option<u32>,
    pub(crate) uuid: String,
    pub(crate) model: String,
    pub(crate) memory_mib: Option<u64>,
    /// The part of `memory_mib` that the driver keeps for itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reserved_mib: Option<u64>,
    /// Compute units or AI cores, on the vendors whose slices are made of them.
    pub(crate) cores: Option<u32>,
    pub(crate) pci_address: Option<String>,
    /// Empty where unknown.
    pub(crate) numa_nodes: Vec<u16>,
    pub(crate) minor: Option<u32>,
    pub(crate) drm_card: Option<u32>,
    pub(crate) drm_render: Option<u32>,
    /// Ascend's other number, by which its library knows it.
    pub(crate) logic_id: Option<u32>,
    /// Whether its node and its runtime go by `logic_id` too, as on the Ascend 950.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) by_logic_id: bool,
    /// The number by which AMD's runtime and ROCm know it, if no other device has the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) kfd_id: Option<u64>,
    /// Whether it shares the host's memory.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) integrated: bool,
    /// Whether its driver says when it needs a reset. If not, we must remember that ourselves.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) reports_recovery: bool,
    /// Whether its driver can hold a container to an amount of memory, and we check that it does.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) limits_memory: bool,
    /// Present while MIG is on, which leaves the device unusable as a whole.
    pub(crate) mig: Option<Vec<MigInstance>>,
    /// Indexes of the devices that it reaches over NVLink or XGMI.
    pub(crate) peers: Vec<u32>,
    /// The command that lets a second container use it, if it would refuse one now.
    pub(crate) share_command: Option<String>,
    /// Why it must not be given to new pods.
    #[serde(flatten, with = "super::stored_fault")]
    pub(crate) fault: Option<Problem>,
    /// The ID by which an administrator can clear `fault`, if it does not pass by itself.
    #[serde(skip)]
    pub(crate) fault_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MigInstance {
    pub(crate) uuid: String,
    /// Such as `1g.20gb`.
    pub(crate) profile: String,
    pub(crate) memory_mib: Option<u64>,
    pub(crate) gpu_instance: u32,
    pub(crate) compute_instance: u32,
    /// A fault that spares the device's other instances.
    #[serde(skip)]
    pub(crate) fault: Option<Problem>,
}

impl Device {
    /// A healthy device of which nothing else is known yet.
    pub(crate) fn new(vendor: Vendor, index: u32, uuid: String) -> Self {
        Self {
            vendor,
            index,
            driver_index: None,
            uuid,
            model: String::new(),
            memory_mib: None,
            reserved_mib: None,
            cores: None,
            pci_address: None,
            numa_nodes: Vec::new(),
            minor: None,
            drm_card: None,
            drm_render: None,
            logic_id: None,
            by_logic_id: false,
            kfd_id: None,
            integrated: false,
            reports_recovery: false,
            limits_memory: false,
            mig: None,
            peers: Vec::new(),
            share_command: None,
            fault: None,
            fault_id: None,
        }
    }

    /// Its name in a ResourceSlice. That outlasts a change of index, since claims keep it.
    pub(crate) fn published_name(&self) -> String {
        format!("{}-{}", self.vendor, short_hash(&self.name(), 10))
    }

    /// The `<device>` of its shard IDs.
    pub(crate) fn name(&self) -> String {
        match self.vendor.profile().named_by {
            DeviceKey::Uuid => self.uuid.clone(),
            DeviceKey::Index => self.index.to_string(),
        }
    }

    /// A name that is unique on the node, such as `nvidia/GPU-5c88`.
    pub(crate) fn key(&self) -> String {
        format!("{}/{}", self.vendor, self.name())
    }

    /// The memory that programs can get, and so the most that slices may add up to.
    pub(crate) fn usable_mib(&self) -> Option<u64> {
        Some(self.memory_mib?.saturating_sub(self.reserved_mib.unwrap_or(0)))
    }

    /// Whether a quota leaves nothing of the device to others. One of 0 cores is not throttled.
    pub(crate) fn is_taken_whole_by(&self, memory_mib: u64, cores: u8) -> bool {
        self.usable_mib().is_some_and(|usable| memory_mib >= usable) && matches!(cores, 0 | 100)
    }

    pub(crate) fn driver_index(&self) -> u32 {
        self.driver_index.unwrap_or(self.index)
    }

    /// Whether an administrator means this device by a UUID or an index.
    pub(crate) fn is_called(&self, name: &str) -> bool {
        node::names_device(name, self.index, &self.uuid)
    }

    /// What the vendor's container runtime calls it.
    pub(crate) fn runtime_name(&self) -> String {
        match (self.kfd_id, self.vendor.profile().runtime_env_takes) {
            (Some(id), _) => format!("{id:#x}"),
            (None, DeviceKey::Uuid) => self.uuid.clone(),
            (None, DeviceKey::Index) => self.runtime_index().to_string(),
        }
    }

    /// The index that its node, and the vendor's runtime and CDI spec, go by.
    pub(crate) fn runtime_index(&self) -> u32 {
        match self.logic_id {
            Some(id) if self.by_logic_id => id,
            _ => self.driver_index(),
        }
    }

    pub(crate) fn compact_uuid(&self) -> String {
        node::compact_uuid(&self.uuid)
    }

    pub(crate) fn number(&self, number: Number) -> Option<u32> {
        match number {
            Number::Index => Some(self.runtime_index()),
            Number::Minor => self.minor,
            Number::DrmCard => self.drm_card,
            Number::DrmRender => self.drm_render,
        }
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} device {}", self.vendor, self.index)
    }
}
