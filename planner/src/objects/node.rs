//! A Node, with the `dynamic` devices that its plugin reports.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{self as api, Taint};
use shardgate_core::reservation::{DYNAMIC_DEVICES, DynamicDevice};

use super::Resources;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub(crate) name: String,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) taints: Vec<Taint>,
    pub(crate) allocatable: Resources,
    /// In the order in which the scheduler tries them: the small ones first.
    pub(crate) devices: Vec<DynamicDevice>,
}

impl From<api::Node> for Node {
    fn from(api::Node { metadata, spec, status }: api::Node) -> Self {
        let reported = metadata.annotations.as_ref().and_then(|all| all.get(DYNAMIC_DEVICES));
        let mut devices: Vec<DynamicDevice> =
            reported.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        devices.sort_by_key(|device| (device.memory_mib, device.index));

        let spec = spec.unwrap_or_default();
        let mut taints = spec.taints.unwrap_or_default();
        // The scheduler honours a cordon before a controller has turned it into this taint.
        if spec.unschedulable == Some(true) {
            let key = "node.kubernetes.io/unschedulable".to_owned();
            taints.push(Taint { key, effect: "NoSchedule".into(), ..Taint::default() });
        }
        Self {
            name: metadata.name.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default(),
            taints,
            allocatable: Resources::of(status.unwrap_or_default().allocatable.as_ref()),
            devices,
        }
    }
}
