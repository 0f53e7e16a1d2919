//! A pod. Most are bound, and of those little more is kept than what they request.

use std::time::Duration;

use internment::ArcIntern;
use k8s_openapi::api::core::v1::{self as api, PodCondition, PodSpec, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use shardgate_core::footprint::footprint;
use shardgate_core::pod::MIRROR;
use shardgate_core::reservation::is_reservation;
use shardgate_core::resource::is_meant_as_accelerator;
use shardgate_core::text::Interned;

use super::unstarted::lists_only_some;
use super::{Resources, Unstarted, key_beside, unix_time};
use crate::constraints::Constraints;
use crate::neighbours::{Labels, Rule};
use crate::status::Doubt;

const USUAL_BYTES: usize = 8 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub namespace: Interned,
    pub name: Box<str>,
    pub uid: Interned,
    pub node: Option<Interned>,
    /// Unix times. The second is the first again until the pod is bound.
    pub created: Duration,
    pub(crate) bound: Duration,
    pub(crate) priority: i32,
    pub(crate) stage: Stage,
    /// The UID of its controller.
    pub(crate) controller: Option<Interned>,
    pub(crate) labels: ArcIntern<Labels>,
    pub(crate) requests: ArcIntern<Resources>,
    /// Once it is bound, only those that keep other pods away.
    pub(crate) rules: Box<[Rule]>,
    /// The keys of its ResourceClaims, until it has started.
    pub(crate) claims: Box<[String]>,
    /// Present if it has claims, and none of its containers has ever started.
    pub(crate) unstarted: Option<Box<Unstarted>>,
    /// Present while the scheduler may place it.
    pub(crate) unscheduled: Option<Box<Unscheduled>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    /// No disruption budget protects it yet.
    Pending,
    Running,
    /// It has been deleted, and its grace period ends at this Unix time.
    Ending(Duration),
    /// The kubelet runs it from a file, so an eviction would not end it.
    Static,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Unscheduled {
    /// Whether the scheduler has tried, and found no node.
    pub(crate) is_unschedulable: bool,
    /// Where the scheduler is making room for it.
    pub(crate) nominated_node: Option<Interned>,
    /// False under `preemptionPolicy: Never`.
    pub(crate) may_preempt: bool,
    pub(crate) constraints: Constraints,
    /// The keys of its PersistentVolumeClaims.
    pub(crate) volume_claims: Vec<String>,
    pub(crate) doubt: Option<Doubt>,
    /// The size of its constraints and rules, which each plan tests on every node.
    pub(crate) bytes: usize,
}

impl Pod {
    /// Returns `None` for a reservation, which is read from a watch of its own, and for a pod that
    /// neither has a node nor waits for a device.
    pub fn of(pod: api::Pod) -> Option<Self> {
        if is_reservation(pod.spec.as_ref()?.priority_class_name.as_deref()) {
            return None;
        }
        let pod = Self::new(pod);
        let needs_device = pod.unstarted.is_some()
            || pod.requests.iter().any(|(name, _)| is_meant_as_accelerator(name));
        let waits = pod.unscheduled.is_some() && needs_device || pod.has_lost_claim();
        (pod.node.is_some() || waits).then_some(pod)
    }

    pub fn new(api::Pod { metadata, spec, status }: api::Pod) -> Self {
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        let stage = Stage::of(&metadata, &status);
        let is_gated = spec.scheduling_gates.iter().flatten().next().is_some();
        let is_ready = !is_gated && !lists_only_some(&spec, &status);
        let is_waiting = spec.node_name.is_none() && is_ready && stage == Stage::Pending;
        let requests = Resources::of_pod(&spec);
        let unstarted = Unstarted::of(&metadata, &spec, &status, stage);

        let named = spec.resource_claims.iter().flatten().map(|it| &it.resource_claim_name);
        let made = status.resource_claim_statuses.iter().flatten();
        let names = named.chain(made.map(|it| &it.resource_claim_name)).flatten();
        let mut claims = Box::<[String]>::default();
        if unstarted.is_some() {
            claims = Box::from_iter(names.map(|name| key_beside(&metadata, name)));
        }
        let mut rules = Rule::of(metadata.namespace.as_deref().unwrap_or_default(), &spec);
        rules.retain(|rule| is_waiting || rule.repels());

        let mut owners = metadata.owner_references.iter().flatten();
        let controller = owners.find(|owner| owner.controller == Some(true));
        let created = metadata.creation_timestamp.as_ref().map(unix_time).unwrap_or_default();
        let binding = condition(&status, "PodScheduled").filter(|it| it.status == "True");
        Self {
            created,
            bound: binding
                .and_then(|it| it.last_transition_time.as_ref())
                .map_or(created, unix_time),
            priority: spec.priority.unwrap_or(0),
            stage,
            controller: controller.map(|owner| Interned::from_ref(&owner.uid)),
            unstarted: unstarted.map(Box::new),
            claims,
            unscheduled: is_waiting
                .then(|| Unscheduled::new(&metadata, &spec, &status, &rules).into()),
            rules: rules.into(),
            requests: requests.into(),
            node: spec.node_name.map(Interned::new),
            labels: Labels::new(metadata.labels.iter().flatten()).into(),
            namespace: metadata.namespace.unwrap_or_default().into(),
            name: metadata.name.unwrap_or_default().into(),
            uid: metadata.uid.unwrap_or_default().into(),
        }
    }

    /// What it counts against its namespace's allowance. The nodes limit how many pods are bound, so
    /// those count only if they are unusually large.
    pub fn cost(&self) -> usize {
        footprint(self).saturating_sub(if self.node.is_some() { USUAL_BYTES } else { 0 })
    }

    /// Its `resourceVersion`, if it has claims and has never started.
    pub fn unstarted_version(&self) -> Option<&str> {
        Some(&self.unstarted.as_ref()?.version)
    }

    /// Whether it is in the [`Impasse::ClaimLost`](crate::Impasse::ClaimLost).
    pub fn has_lost_claim(&self) -> bool {
        self.unstarted.as_ref().is_some_and(|unstarted| unstarted.has_lost_claim)
    }

    /// Whether the scheduler treats two waiting pods alike, apart from their claims.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let has_same_controller = self.controller.is_some() && self.controller == other.controller;
        self.namespace == other.namespace
            && self.priority == other.priority
            && self.requests == other.requests
            && (self.labels == other.labels || has_same_controller)
            && self.rules == other.rules
            && self.unscheduled == other.unscheduled
    }

    pub fn is_ending(&self) -> bool {
        matches!(self.stage, Stage::Ending(_))
    }
}

impl Stage {
    fn of(metadata: &ObjectMeta, status: &PodStatus) -> Self {
        if metadata.annotations.as_ref().is_some_and(|all| all.contains_key(MIRROR)) {
            Self::Static
        } else if let Some(deadline) = &metadata.deletion_timestamp {
            Self::Ending(unix_time(deadline))
        } else if status.phase.as_deref().is_none_or(|phase| phase == "Pending") {
            Self::Pending
        } else {
            Self::Running
        }
    }
}

impl Unscheduled {
    fn new(metadata: &ObjectMeta, spec: &PodSpec, status: &PodStatus, rules: &[Rule]) -> Self {
        let constraints = Constraints::of(spec);
        let volumes = spec.volumes.iter().flatten();
        let volume_claims = volumes.filter_map(|volume| volume.persistent_volume_claim.as_ref());
        let nominated_node = status.nominated_node_name.as_ref().filter(|name| !name.is_empty());
        Self {
            is_unschedulable: condition(status, "PodScheduled")
                .is_some_and(|it| it.status == "False"),
            nominated_node: nominated_node.map(Interned::from_ref),
            may_preempt: spec.preemption_policy.as_deref() != Some("Never"),
            bytes: footprint(&(&constraints, rules)),
            constraints,
            volume_claims: volume_claims.map(|it| key_beside(metadata, &it.claim_name)).collect(),
            doubt: doubt(spec),
        }
    }
}

/// What the spec alone shows that we cannot judge.
fn doubt(spec: &PodSpec) -> Option<Doubt> {
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let mut ports = containers.flat_map(|container| &container.ports).flatten();
    if spec.scheduler_name.as_deref().is_some_and(|name| name != "default-scheduler") {
        Some(Doubt::Scheduler)
    } else if ports.any(|port| port.host_port > Some(0)) {
        Some(Doubt::HostPort)
    } else if spec.volumes.iter().flatten().any(|volume| volume.ephemeral.is_some()) {
        Some(Doubt::Volume)
    } else {
        None
    }
}

pub(super) fn condition<'a>(status: &'a PodStatus, name: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == name)
}
