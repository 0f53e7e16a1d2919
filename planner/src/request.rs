//! A reservation that is yet to be made, and the pod that stands for it.

use std::collections::BTreeMap;

use k8s_openapi::Resource as _;
use k8s_openapi::api::core::v1::{
    Affinity, NodeAffinity, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Pod,
    PodTemplate, ResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::{Value, json};
use shardgate_core::reservation::{CONTAINER, DynamicDevice, NAME, WANTED_DEVICE};
use shardgate_core::text::short_hash;

use crate::constraints::Constraints;
use crate::objects::{CPU, KEY, MEMORY, Node, Resources};

/// In bytes. A resize cannot change a pod's class of service, so some request must remain.
pub(crate) const OWN_MEMORY: i64 = 4 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct NewReservation {
    pub resource: String,
    /// Absent if the scheduler is to choose.
    pub node: Option<String>,
    pub(crate) key: String,
    wanted: Option<String>,
    constraints: Constraints,
    millicores: i64,
    memory_bytes: i64,
}

impl NewReservation {
    /// One for a device that is free, on behalf of a pod with these constraints.
    pub(crate) fn pinned(node: &Node, device: &DynamicDevice, of_pod: &Constraints) -> Self {
        let is_named = NodeSelectorRequirement {
            key: "metadata.name".into(),
            operator: "In".into(),
            values: Some(vec![node.name.to_string()]),
        };
        let term = NodeSelectorTerm { match_fields: Some(vec![is_named]), match_expressions: None };
        Self {
            resource: device.resource.to_string(),
            node: Some(node.name.to_string()),
            key: Self::pinned_key(node, device),
            wanted: Some(device.name.to_string()),
            constraints: Constraints {
                required: Some(NodeSelector { node_selector_terms: vec![term] }),
                tolerations: of_pod.tolerations.clone(),
                ..Constraints::default()
            },
            millicores: 0,
            memory_bytes: OWN_MEMORY,
        }
    }

    pub(crate) fn pinned_key(node: &Node, device: &DynamicDevice) -> String {
        format!("{}/{}", node.name, device.name)
    }

    /// One that waits for a device. It carries the pod's `requests`, so that the node which it gets
    /// has room for the pod too.
    pub(crate) fn unpinned(
        resource: String,
        constraints: Constraints,
        requests: &Resources,
    ) -> Self {
        let millicores = requests.get(CPU);
        let memory_bytes = requests.get(MEMORY).saturating_add(OWN_MEMORY);
        let Constraints { node_selector, required, preferred, tolerations } = &constraints;
        let place = json!([node_selector, required, preferred, tolerations]);
        let key = short_hash(&format!("{resource} {millicores} {memory_bytes} {place}"), 16);
        Self { resource, node: None, key, wanted: None, constraints, millicores, memory_bytes }
    }

    /// Whether it can be bound wherever `other` can.
    pub(crate) fn binds_wherever(&self, other: &Self) -> bool {
        self.resource == other.resource
            && self.constraints == other.constraints
            && self.millicores <= other.millicores
            && self.memory_bytes <= other.memory_bytes
    }

    /// The template is its controller, so that `kubectl drain` evicts it and an uninstall deletes it.
    pub fn pod(&self, template: &PodTemplate) -> Pod {
        let content = template.template.clone().unwrap_or_default();
        let mut metadata = content.metadata.unwrap_or_default();
        metadata.generate_name = Some(format!("{NAME}-"));
        metadata.owner_references = Some(vec![OwnerReference {
            api_version: PodTemplate::API_VERSION.into(),
            kind: PodTemplate::KIND.into(),
            name: NAME.into(),
            uid: template.metadata.uid.clone().unwrap_or_default(),
            controller: Some(true),
            block_owner_deletion: None,
        }]);
        let annotations = metadata.annotations.get_or_insert_default();
        annotations.insert(KEY.into(), self.key.clone());
        annotations.extend(self.wanted.clone().map(|name| (WANTED_DEVICE.into(), name)));

        let mut spec = content.spec.unwrap_or_default();
        let Constraints { node_selector, required, preferred, tolerations } =
            self.constraints.clone();
        let node_affinity = Some(NodeAffinity {
            required_during_scheduling_ignored_during_execution: required,
            preferred_during_scheduling_ignored_during_execution: Some(preferred),
        });
        spec.affinity = Some(Affinity { node_affinity, ..Affinity::default() });
        spec.node_selector = Some(node_selector);
        spec.tolerations = Some(tolerations);
        for container in &mut spec.containers {
            container.resources = Some(ResourceRequirements {
                limits: Some([(self.resource.clone(), Quantity("1".into()))].into()),
                requests: Some(quantities(self.millicores, self.memory_bytes)),
                claims: None,
            });
        }
        Pod { metadata, spec: Some(spec), status: None }
    }
}

/// The strategic merge patch of [`Action::Shrink`](crate::Action::Shrink).
pub fn shrunk() -> Value {
    let resources = json!({"requests": quantities(0, OWN_MEMORY)});
    json!({"spec": {"containers": [{"name": CONTAINER, "resources": resources}]}})
}

fn quantities(millicores: i64, memory_bytes: i64) -> BTreeMap<String, Quantity> {
    let cpu = Quantity(format!("{millicores}m"));
    let memory = Quantity(format!("{}Ki", memory_bytes / 1024));
    [(CPU.into(), cpu), (MEMORY.into(), memory)].into()
}
