//! What the servers answer at `/v1/status`, and the kubectl plugin reads.
//!
//! The two may be of different releases, so keys are only ever added, and each has a default.

mod usage;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use self::usage::{ContainerUsage, DeviceUsage, EnforcedBy};
use crate::reason::Code;
use crate::vendor::Vendor;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WebhookStatus {
    pub version: String,
    pub waiting_for: Option<String>,
    pub config_error: Option<String>,
    /// Absent while they cannot be listed.
    pub runtime_classes: Option<Vec<String>>,
    /// RFC 3339.
    pub certificate_expires: String,
    /// The watches that lack a permission.
    pub refused_watches: Vec<String>,
    /// Why requests cannot become claims, though a rule has `mode: dynamic`.
    pub dra_error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PluginStatus {
    pub version: String,
    pub waiting_for: Option<String>,
    pub config_error: Option<String>,
    pub inventory_error: Option<String>,
    pub warnings: Vec<String>,
    /// The [`Code`] of each warning, in the same order.
    pub warning_codes: Vec<String>,
    pub devices: Vec<DeviceStatus>,
    pub resources: BTreeMap<String, ResourceStatus>,
    /// Holders of vNPUs. Volcano picks their chips, and their IDs do not say which.
    pub unplaced: Vec<Holder>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourceStatus {
    pub registered: bool,
    /// Whether the kubelet has another plugin's IDs under this name.
    pub contested: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceStatus {
    /// A word of [`Vendor`], or of a later release's.
    pub vendor: String,
    pub index: u32,
    /// The `<device>` of its IDs.
    pub device: String,
    pub uuid: String,
    pub model: String,
    pub memory_mib: Option<u64>,
    /// Whether MIG is on.
    pub mig: bool,
    /// Whether it shares the host's memory.
    pub integrated: bool,
    pub mode: String,
    /// How many IDs it offers in each.
    pub resources: BTreeMap<String, usize>,
    /// How many IDs of an earlier layout it still lists.
    pub retiring: usize,
    /// Whether the kubelet can still give out some of those.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub leaving: bool,
    pub cordoned: bool,
    /// Why it does not offer what its rule says.
    pub withheld: Option<String>,
    pub withheld_code: Option<String>,
    pub allocation: Option<String>,
    pub allocation_reason: Option<String>,
    pub placement: Option<String>,
    pub healthy: bool,
    pub fault: Option<String>,
    /// A word of [`Code`], or of a later release. So is `withheld_code`.
    pub fault_code: Option<String>,
    /// Present for a fault that stays until a reboot, or until an administrator clears it.
    pub fault_id: Option<String>,
    /// What a container that holds it should find, by resource.
    pub files: BTreeMap<String, ContainerFiles>,
    pub holders: Vec<Holder>,
    /// What each claim has of a `dynamic` device, by the ID that its holder lists.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub claims: BTreeMap<String, Claimed>,
    /// Who holds each slice in use to its memory, by the ID that its holder lists.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub enforcers: BTreeMap<String, EnforcedBy>,
    /// Present if the plugin samples usage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<DeviceUsage>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Claimed {
    /// Absent for a whole device whose memory is unknown.
    pub memory_mib: Option<u64>,
    /// Percent. 0 reserves none, and is not throttled.
    pub cores: u8,
}

/// Paths in a container. A vendor's runtime or CDI spec may add more.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerFiles {
    /// The device's own nodes, and its driver's main one. Empty where they are unknown.
    pub nodes: BTreeSet<String>,
    pub mounts: BTreeSet<String>,
}

/// A pod, and the IDs of one resource that it holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Holder {
    pub uid: String,
    /// Empty, like `pod`, while the node's pods cannot be read.
    pub namespace: String,
    pub pod: String,
    pub resource: String,
    pub ids: Vec<String>,
}

impl PluginStatus {
    pub fn coded_warnings(&self) -> impl Iterator<Item = (Option<Code>, &str)> {
        let code = |position| Code::known(self.warning_codes.get(position).map(String::as_str));
        self.warnings
            .iter()
            .enumerate()
            .map(move |(position, text): (usize, _)| (code(position), &**text))
    }
}

impl DeviceStatus {
    pub fn known_vendor(&self) -> Option<Vendor> {
        Vendor::try_from(self.vendor.clone()).ok()
    }

    /// Whether new pods can have it.
    pub fn is_offered(&self) -> bool {
        self.healthy && !self.resources.is_empty()
    }

    /// How its vendor's devices are injected, and why. Absent if it is hidden, or cannot be injected.
    pub fn injection(&self) -> Option<String> {
        let (allocation, reason) = self.allocation.as_ref().zip(self.allocation_reason.as_ref())?;
        Some(format!("{} is injected by {allocation}: {reason}", self.vendor))
    }

    /// How many IDs it lists.
    pub fn shards(&self) -> usize {
        self.resources.values().fold(self.retiring, |sum, count| sum.saturating_add(*count))
    }
}
