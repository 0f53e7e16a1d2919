//! The way from a pod's volumes to the nodes that can mount them.

use k8s_openapi::api::core::v1::{NodeSelector, PersistentVolume, PersistentVolumeClaim};

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeClaim {
    /// Absent until it is bound.
    pub(crate) volume: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    pub(crate) nodes: Option<NodeSelector>,
}

impl From<PersistentVolumeClaim> for VolumeClaim {
    fn from(claim: PersistentVolumeClaim) -> Self {
        Self { volume: claim.spec.and_then(|spec| spec.volume_name) }
    }
}

impl From<PersistentVolume> for Volume {
    fn from(volume: PersistentVolume) -> Self {
        Self { nodes: volume.spec.and_then(|spec| spec.node_affinity?.required) }
    }
}
