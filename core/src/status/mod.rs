//! What the servers answer at `/v1/status`, and the kubectl plugin reads.
//!
//! The two may be of different releases, so keys are only ever added, and each has a default.

mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::usage::{ContainerUsage, DeviceUsage, EnforcedBy};
use crate::config::ModeName;
use crate::problem::{Code, Problem};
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
    /// The watches that are broken, or that leave out some of a namespace's objects.
    pub watch_problems: Vec<Problem>,
    /// Why requests cannot become claims, though a rule has `mode: dynamic`.
    pub dra_error: Option<String>,
    pub dra_remedy: Option<String>,
    /// Whether this replica runs the planner.
    pub leader: bool,
    /// Why the planner's latest actions failed.
    pub planner_error: Option<String>,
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
    /// The remedy of each warning, in the same order.
    pub warning_remedies: Vec<String>,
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
    pub mode: ReportedMode,
    /// How many IDs it offers in each.
    pub resources: BTreeMap<String, usize>,
    /// How many IDs of an earlier layout it still lists.
    pub retiring: usize,
    /// Whether new pods can still get some of those.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub leaving: bool,
    pub cordoned: bool,
    /// Whether slices have this `dynamic` device, so that no pod can get it whole.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub reserved: bool,
    /// The pod of ours that holds it for them. A reserved device without one has its ID retired.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservation: Option<String>,
    /// Why this `dynamic` device can serve no claim, though pods can have it whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim_error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim_remedy: Option<String>,
    /// Why it does not offer what its rule says.
    pub withheld: Option<String>,
    pub withheld_code: Option<String>,
    pub withheld_remedy: Option<String>,
    pub allocation: Option<String>,
    pub allocation_reason: Option<String>,
    /// Present if it cannot be injected.
    pub allocation_remedy: Option<String>,
    pub placement: Option<String>,
    pub healthy: bool,
    pub fault: Option<String>,
    /// A word of [`Code`], or of a later release. So is `withheld_code`.
    pub fault_code: Option<String>,
    pub fault_remedy: Option<String>,
    /// Present for a fault that stays until a reboot, or until an administrator clears it.
    pub fault_id: Option<String>,
    /// What a container that holds it should find, by resource.
    pub files: BTreeMap<String, ContainerFiles>,
    pub holders: Vec<Holder>,
    /// What each claim has of a `dynamic` device, by the ID that its holder lists.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub claims: BTreeMap<String, Claimed>,
    /// What its holders have of it together. Absent if that is unknown of one of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_reserved_mib: Option<u64>,
    /// The same of its compute, from 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cores_reserved: Option<f64>,
    /// Who holds each slice in use to its memory, by the ID that its holder lists.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub enforcers: BTreeMap<String, EnforcedBy>,
    /// Present if the plugin samples usage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<DeviceUsage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ReportedMode {
    Known(ModeName),
    /// A mode of a later release.
    Unknown(String),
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

impl WebhookStatus {
    pub fn dra_problem(&self) -> Option<Problem> {
        let remedy = self.dra_remedy.as_deref().unwrap_or("read the webhook's log");
        Some(Problem::new(Code::DraUnavailable, self.dra_error.as_ref()?, remedy))
    }
}

impl PluginStatus {
    /// A warning with a code of a later release counts as advice.
    pub fn warnings(&self) -> impl Iterator<Item = Problem> {
        self.warnings.iter().enumerate().map(|(position, text)| {
            let code = Code::known(self.warning_codes.get(position).map(String::as_str));
            let remedy = self.warning_remedies.get(position).map(String::as_str);
            Problem::received(code.unwrap_or(Code::Advice), text, remedy)
        })
    }
}

impl DeviceStatus {
    /// Why it is unhealthy.
    pub fn fault(&self) -> Option<Problem> {
        let code = Code::known(self.fault_code.as_deref()).unwrap_or(Code::DeviceFault);
        Some(Problem::received(code, self.fault.as_ref()?, self.fault_remedy.as_deref()))
    }

    /// Why it does not offer what its rule says.
    pub fn withheld(&self) -> Option<Problem> {
        let code = Code::known(self.withheld_code.as_deref()).unwrap_or(Code::NotOffered);
        Some(Problem::received(code, self.withheld.as_ref()?, self.withheld_remedy.as_deref()))
    }

    /// Why it can serve no claim.
    pub fn claim_problem(&self) -> Option<Problem> {
        let remedy = self.claim_remedy.as_deref();
        Some(Problem::received(Code::DraUnavailable, self.claim_error.as_ref()?, remedy))
    }

    /// Why no method of injection works for its vendor's devices.
    pub fn injection_problem(&self) -> Option<Problem> {
        let (None, Some(text)) = (&self.allocation, &self.allocation_reason) else { return None };
        Some(Problem::received(Code::InjectionUnavailable, text, self.allocation_remedy.as_deref()))
    }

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

impl Default for ReportedMode {
    fn default() -> Self {
        Self::Unknown(String::new())
    }
}

impl PartialEq<ModeName> for ReportedMode {
    fn eq(&self, name: &ModeName) -> bool {
        *self == Self::Known(*name)
    }
}

impl fmt::Display for ReportedMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(name) => name.fmt(f),
            Self::Unknown(word) => word.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_mode_of_a_later_release_is_read_and_keeps_its_word() {
        for (word, is_whole) in [("whole", true), ("later", false)] {
            let device: DeviceStatus = from_value(json!({"mode": word})).unwrap();
            assert_eq!(device.mode == ModeName::Whole, is_whole);
            assert_eq!(json!(device)["mode"], word);
        }
    }
}
