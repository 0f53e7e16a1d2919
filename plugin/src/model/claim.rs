//! What the kubelet has had us prepare of the `dynamic` devices.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::files::Edits;
use super::quota::Quota;

/// By the claim's UID.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PreparedClaims(pub(crate) BTreeMap<String, PreparedClaim>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PreparedClaim {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// The UIDs of the pods that it is reserved for.
    pub(crate) pods: BTreeSet<String>,
    /// In the order of the devices' indexes, which is their order in a container.
    pub(crate) parts: Vec<Part>,
    /// Whether we learnt of it from a running pod, and so may never be told to unprepare it.
    pub(crate) is_recovered: bool,
    /// How its devices were injected when the kubelet last asked.
    pub(crate) injected: Option<Injected>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Injected {
    pub(crate) edits: Edits,
    /// The devices of other specs, whose names the kubelet replays.
    pub(crate) cdi_devices: BTreeSet<String>,
}

/// What a claim has of one device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Part {
    /// The device's [`key`](super::Device::key).
    pub(crate) device: String,
    /// Absent on a device that is only served whole.
    pub(crate) quota: Option<Quota>,
}

impl PreparedClaims {
    /// The keys of their devices.
    pub(crate) fn devices(&self) -> BTreeSet<String> {
        self.0.values().flat_map(|claim| &claim.parts).map(|part| part.device.clone()).collect()
    }

    /// What each claim has of this device.
    pub(crate) fn parts_of(&self, device: &str) -> impl Iterator<Item = &Part> {
        self.0.values().flat_map(|claim| &claim.parts).filter(move |part| part.device == device)
    }
}
