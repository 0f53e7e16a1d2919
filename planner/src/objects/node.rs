//! A Node, with the `dynamic` devices that its plugin reports.

use k8s_openapi::api::core::v1::{self as api, Taint};
use shardgate_core::hold::{HOLDS, NodeHolds};
use shardgate_core::reservation::{DynamicDevice, reported_devices};
use shardgate_core::text::Interned;

use super::Resources;
use crate::constraints::Constraints;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: Interned,
    /// In the order of their keys.
    labels: Vec<(Interned, Interned)>,
    pub(crate) taints: Vec<Taint>,
    pub(crate) allocatable: Resources,
    /// In the order in which the scheduler tries them: the small ones first.
    pub(crate) devices: Vec<DynamicDevice>,
    pub holds: Option<NodeHolds>,
}

impl Node {
    /// Whether a pod's selector and affinity allow this node, whatever its taints.
    pub fn is_selected_by(&self, spec: &api::PodSpec) -> bool {
        Constraints::of(spec).select(self)
    }

    pub(crate) fn label(&self, key: &str) -> Option<&String> {
        let position = self.labels.binary_search_by(|(other, _)| other.as_str().cmp(key)).ok()?;
        Some(&self.labels[position].1)
    }
}

impl From<api::Node> for Node {
    fn from(api::Node { metadata, spec, status }: api::Node) -> Self {
        let annotation = |key| metadata.annotations.as_ref()?.get(key);
        let holds = annotation(HOLDS).map(|text| serde_json::from_str(text).unwrap_or_default());
        let mut devices = reported_devices(metadata.annotations.as_ref());
        devices.sort_by_key(|device| (device.memory_mib, device.index));
        devices.shrink_to_fit();
        let labels = metadata.labels.unwrap_or_default().into_iter();

        let spec = spec.unwrap_or_default();
        let mut taints = spec.taints.unwrap_or_default();
        // The scheduler honours a cordon before a controller has turned it into this taint.
        if spec.unschedulable == Some(true) {
            let key = "node.kubernetes.io/unschedulable".to_owned();
            taints.push(Taint { key, effect: "NoSchedule".into(), ..Taint::default() });
        }
        Self {
            name: metadata.name.unwrap_or_default().into(),
            labels: labels.map(|(key, value)| (key.into(), value.into())).collect(),
            taints,
            allocatable: Resources::of(status.unwrap_or_default().allocatable.as_ref()),
            devices,
            holds,
        }
    }
}
