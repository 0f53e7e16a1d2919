//! The few fields of Pods and Nodes that we read.
//!
//! With k8s-openapi's own types, a list would hold every image of every Node in memory. Writing
//! one of these partial objects back would erase the other fields, so we only ever patch.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{self as full, ResourceRequirements, Taint};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::{Metadata, Resource};
use serde::{Deserialize, Deserializer};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<String>,
    pub priority_class_name: Option<String>,
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub resource_claims: Vec<full::PodResourceClaim>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub resources: ResourceRequirements,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: String,
    pub reason: Option<String>,
    pub start_time: Option<Time>,
    pub conditions: Vec<full::PodCondition>,
    pub container_statuses: Vec<ContainerStatus>,
    pub init_container_statuses: Vec<ContainerStatus>,
    /// The claims that were made from templates.
    pub resource_claim_statuses: Vec<full::PodResourceClaim>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: String,
    /// Such as `containerd://5c88`.
    #[serde(rename = "containerID")]
    pub container_id: String,
    pub state: full::ContainerState,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Node {
    #[serde(deserialize_with = "without_managed_fields")]
    pub metadata: ObjectMeta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSpec {
    pub taints: Vec<Taint>,
    pub unschedulable: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub capacity: BTreeMap<String, Quantity>,
    pub allocatable: BTreeMap<String, Quantity>,
    pub node_info: NodeInfo,
    pub conditions: Vec<full::NodeCondition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeInfo {
    pub container_runtime_version: String,
}

impl From<Node> for full::Node {
    fn from(Node { metadata, spec, status }: Node) -> Self {
        let NodeSpec { taints, unschedulable } = spec;
        let spec = full::NodeSpec { taints: Some(taints), unschedulable, ..Default::default() };
        let status = full::NodeStatus {
            capacity: Some(status.capacity),
            allocatable: Some(status.allocatable),
            conditions: Some(status.conditions),
            ..Default::default()
        };
        Self { metadata, spec: Some(spec), status: Some(status) }
    }
}

/// A Node's managed fields are large, and would be parsed into a tree that nothing reads.
fn without_managed_fields<'de, D: Deserializer<'de>>(from: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Kept {
        name: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
    }
    let Kept { name, uid, resource_version, labels, annotations } = Kept::deserialize(from)?;
    Ok(ObjectMeta { name, uid, resource_version, labels, annotations, ..ObjectMeta::default() })
}

macro_rules! impl_resource {
    ($part:ty, $whole:ty) => {
        impl Resource for $part {
            const API_VERSION: &str = <$whole>::API_VERSION;
            const GROUP: &str = <$whole>::GROUP;
            const KIND: &str = <$whole>::KIND;
            const VERSION: &str = <$whole>::VERSION;
            const URL_PATH_SEGMENT: &str = <$whole>::URL_PATH_SEGMENT;
            type Scope = <$whole as Resource>::Scope;
        }

        impl Metadata for $part {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

impl_resource!(Pod, full::Pod);
impl_resource!(Node, full::Node);
