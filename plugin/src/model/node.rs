//! What we know of the node as a whole.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use shardgate_core::vendor::Vendor;

/// What we read from the Node object.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NodeFacts {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) uid: Option<String>,
    /// Such as `containerd://2.1.4`.
    pub(crate) runtime: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
    /// UUIDs or indexes of the devices that are not to be offered.
    pub(crate) cordon: Vec<String>,
    /// The IDs of the faults that an administrator has cleared.
    #[serde(skip)]
    pub(crate) cleared_faults: Vec<String>,
    /// The resources that the Node lists at zero.
    #[serde(skip)]
    pub(crate) none_allocatable: BTreeSet<String>,
    #[serde(skip)]
    pub(crate) annotations: BTreeMap<String, String>,
    /// Whether the Node has our taint.
    #[serde(skip)]
    pub(crate) is_tainted: bool,
}

impl NodeFacts {
    /// A Node that was deleted and made again has lost its cordons. This keeps the earlier ones,
    /// and the earlier UID with them, until they have been written to the new Node.
    pub(crate) fn keeping_cordons_of(self, earlier: &Self) -> Self {
        let is_new = earlier.uid.is_some() && earlier.uid != self.uid;
        if is_new && self.cordon.is_empty() && !earlier.cordon.is_empty() {
            return Self { uid: earlier.uid.clone(), cordon: earlier.cordon.clone(), ..self };
        }
        self
    }
}

/// The hosts on which NVIDIA's devices are not the usual ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Platform {
    #[default]
    Usual,
    Wsl,
    Tegra,
    Gke,
}

impl Platform {
    /// Whether only the vendor's runtime knows what a container needs.
    pub(crate) fn hides_nodes_of(self, vendor: Vendor) -> bool {
        vendor == Vendor::Nvidia && matches!(self, Self::Wsl | Self::Tegra)
    }
}

/// Which of our CDI specs some answer has named. The kubelet replays old answers when a container
/// restarts, so we go on writing these.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NamedSpecs {
    #[serde(rename = "cdiVendors")]
    pub(crate) devices: BTreeSet<Vendor>,
    #[serde(rename = "cdiSliceVendors")]
    pub(crate) slices: BTreeSet<Vendor>,
    /// The one that we derive from the GPU Operator's.
    #[serde(rename = "derivedSpec")]
    pub(crate) derived: bool,
}
