//! What tells whether a pod with claims is stuck, for as long as it has never started.

use ahash::HashSet;
use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus, PodSpec, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use shardgate_core::dra::CLAIM_PREFIX;
use shardgate_core::pod::{DEVICES, PREPARE_AGAIN};

use super::pod::condition;
use super::{Stage, key_beside};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Unstarted {
    /// Its `resourceVersion`. It must not be deleted if that has changed.
    pub(crate) version: String,
    pub(crate) mark: PluginMark,
    /// The keys of the hand-written templates from which it has no claim yet.
    pub(crate) unmade: Vec<String>,
    /// Whether it [`lists_only_some`] claims, and the webhook has given it one.
    pub(crate) has_lost_claim: bool,
}

/// What the pod shows of its node's plugin. An author who forges this misleads us only about that pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PluginMark {
    None,
    Unprepared,
    Prepared,
}

impl Unstarted {
    pub(super) fn of(
        metadata: &ObjectMeta,
        spec: &PodSpec,
        status: &PodStatus,
        stage: Stage,
    ) -> Option<Self> {
        let entries = spec.resource_claims.as_deref().unwrap_or_default();
        let containers = status.container_statuses.iter().chain(&status.init_container_statuses);
        if entries.is_empty() || stage != Stage::Pending || containers.flatten().any(has_started) {
            return None;
        }
        let has = |key| metadata.annotations.as_ref().is_some_and(|all| all.contains_key(key));
        let has_sandbox =
            condition(status, "PodReadyToStartContainers").is_some_and(|it| it.status == "True");
        let mark = if has_sandbox || has(DEVICES) {
            PluginMark::Prepared
        } else if has(PREPARE_AGAIN) {
            PluginMark::Unprepared
        } else {
            PluginMark::None
        };
        let made = status.resource_claim_statuses.iter().flatten();
        let made = HashSet::<_>::from_iter(made.map(|claim| &claim.name));
        let unmade = entries.iter().filter(|entry| !made.contains(&entry.name));
        let templates = unmade.flat_map(|entry| &entry.resource_claim_template_name);
        let hand_written = templates.filter(|name| !name.starts_with(CLAIM_PREFIX));
        let mut all = entries.iter().flat_map(|entry| &entry.resource_claim_template_name);
        let is_ours = all.any(|name| name.starts_with(CLAIM_PREFIX));
        Some(Self {
            version: metadata.resource_version.clone().unwrap_or_default(),
            mark,
            unmade: hand_written.map(|name| key_beside(metadata, name)).collect(),
            has_lost_claim: is_ours && lists_only_some(spec, status),
        })
    }
}

/// Whether the status names some of the claims that were made for the pod, but not all.
///
/// When Kubernetes 1.34 adds one claim to that list, it drops the others. It then swaps them for
/// ever, and the pod cannot start: <https://github.com/kubernetes/kubernetes/issues/138407>.
pub(super) fn lists_only_some(spec: &PodSpec, status: &PodStatus) -> bool {
    let entries = spec.resource_claims.iter().flatten();
    let all = entries.filter(|entry| entry.resource_claim_template_name.is_some()).count();
    (1..all).contains(&status.resource_claim_statuses.iter().flatten().count())
}

/// A pod can be Pending after its init containers, or after a reboot.
fn has_started(container: &ContainerStatus) -> bool {
    let ran = |state: &ContainerState| state.running.is_some() || state.terminated.is_some();
    container.restart_count > 0 || container.state.iter().chain(&container.last_state).any(ran)
}
