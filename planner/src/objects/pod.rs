//! A pod. Most are bound, and of those little more is kept than what they request.

use k8s_openapi::api::core::v1::{self as api, PodSpec, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use shardgate_core::reservation::is_reservation;

use super::{Resources, key_beside};
use crate::constraints::Constraints;
use crate::neighbours::{Labels, Rule};

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub(crate) labels: Labels,
    pub(crate) node: Option<String>,
    pub(crate) requests: Resources,
    /// The keys of its ResourceClaims.
    pub(crate) claims: Vec<String>,
    /// Whether it has claims and a controller, and has not started on its node.
    pub(crate) is_replaceable: bool,
    /// Present while the scheduler may place it.
    pub(crate) unscheduled: Option<Box<Unscheduled>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Unscheduled {
    pub(crate) priority: i32,
    pub(crate) created: Option<Time>,
    /// Whether the scheduler has tried, and found no node.
    pub(crate) is_unschedulable: bool,
    /// Where the scheduler is making room for it.
    pub(crate) nominated_node: Option<String>,
    pub(crate) constraints: Constraints,
    pub(crate) rules: Vec<Rule>,
    /// The keys of its PersistentVolumeClaims.
    pub(crate) volume_claims: Vec<String>,
}

impl From<api::Pod> for Pod {
    fn from(api::Pod { metadata, spec, status }: api::Pod) -> Self {
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        // Reservations are read from a watch of their own, and must not count twice.
        let is_counted = !is_reservation(spec.priority_class_name.as_deref());
        let is_ending = metadata.deletion_timestamp.is_some();
        let is_gated = spec.scheduling_gates.iter().flatten().next().is_some();
        let is_waiting = is_counted && spec.node_name.is_none() && !is_gated && !is_ending;

        let named = spec.resource_claims.iter().flatten().map(|it| &it.resource_claim_name);
        let made = status.resource_claim_statuses.iter().flatten();
        let names = named.chain(made.map(|it| &it.resource_claim_name)).flatten();
        let claims = Vec::from_iter(names.map(|name| key_beside(&metadata, name)));

        let mut owners = metadata.owner_references.iter().flatten();
        let has_started = status.phase.as_deref() == Some("Running")
            || condition(&status, "PodReadyToStartContainers") == Some("True");
        Self {
            is_replaceable: !claims.is_empty()
                && owners.any(|owner| owner.controller == Some(true))
                && spec.node_name.is_some()
                && !has_started
                && !is_ending,
            claims,
            unscheduled: is_waiting.then(|| Unscheduled::new(&metadata, &spec, &status).into()),
            requests: if is_counted { Resources::of_pod(&spec) } else { Resources::default() },
            node: spec.node_name,
            labels: Labels::new(metadata.labels.iter().flatten()),
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
        }
    }
}

impl Unscheduled {
    fn new(metadata: &ObjectMeta, spec: &PodSpec, status: &PodStatus) -> Self {
        let volumes = spec.volumes.iter().flatten();
        let volume_claims = volumes.filter_map(|volume| volume.persistent_volume_claim.as_ref());
        Self {
            priority: spec.priority.unwrap_or(0),
            created: metadata.creation_timestamp.clone(),
            is_unschedulable: condition(status, "PodScheduled") == Some("False"),
            nominated_node: status.nominated_node_name.clone(),
            constraints: Constraints::of(spec),
            rules: Rule::of(metadata.namespace.as_deref().unwrap_or_default(), spec),
            volume_claims: volume_claims.map(|it| key_beside(metadata, &it.claim_name)).collect(),
        }
    }
}

fn condition<'a>(status: &'a PodStatus, name: &str) -> Option<&'a str> {
    let found = status.conditions.iter().flatten().find(|condition| condition.type_ == name);
    found.map(|condition| condition.status.as_str())
}
