//! One physical accelerator.

use shardgate_core::vendor::{Key, Number, Vendor};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Device {
    pub(crate) vendor: Vendor,
    /// What rules and per-device resources call it. On Ascend this is the physical id.
    pub(crate) index: u32,
    pub(crate) uuid: String,
    pub(crate) model: String,
    pub(crate) memory_mib: Option<u64>,
    pub(crate) pci_address: Option<String>,
    /// Empty where unknown.
    pub(crate) numa_nodes: Vec<u16>,
    pub(crate) minor: Option<u32>,
    pub(crate) drm_card: Option<u32>,
    pub(crate) drm_render: Option<u32>,
    /// Whether MIG is on, which leaves the card unusable as a whole.
    pub(crate) mig: bool,
    /// Why it must not be given to new pods.
    pub(crate) fault: Option<String>,
}

impl Device {
    /// A healthy device of which nothing else is known yet.
    pub(crate) fn new(vendor: Vendor, index: u32, uuid: String) -> Self {
        Self {
            vendor,
            index,
            uuid,
            model: String::new(),
            memory_mib: None,
            pci_address: None,
            numa_nodes: Vec::new(),
            minor: None,
            drm_card: None,
            drm_render: None,
            mig: false,
            fault: None,
        }
    }

    /// The `<device>` of its shard IDs.
    pub(crate) fn name(&self) -> String {
        self.key(self.vendor.profile().named_by)
    }

    pub(crate) fn key(&self, key: Key) -> String {
        match key {
            Key::Uuid => self.uuid.clone(),
            Key::Index => self.index.to_string(),
        }
    }

    pub(crate) fn number(&self, number: Number) -> Option<u32> {
        match number {
            Number::Index => Some(self.index),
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
