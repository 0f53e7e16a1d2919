//! What we keep of each of this node's pods that has not ended.

use std::collections::BTreeSet;

use kube::Api;
use shardgate_core::pod::DEVICES;
use shardgate_k8s::objects::{Container, Pod};
use shardgate_k8s::watch::{ApiServer, View};
use tokio::sync::watch;

use super::pods::{annotation, containers, uids};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LivePod {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// A mirror pod stands for a static one, which the kubelet knows by another UID.
    pub(crate) is_mirror: bool,
    /// The annotation [`DEVICES`].
    pub(crate) devices: Option<String>,
    /// The names of its ResourceClaims.
    pub(crate) claims: BTreeSet<String>,
    /// The kubelet makes the sandbox only once it has all claims prepared.
    pub(crate) has_sandbox: bool,
    /// The ordinary ones come first.
    pub(crate) containers: Vec<LiveContainer>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LiveContainer {
    pub(crate) name: String,
    /// The runtime's ID, while it runs.
    pub(crate) id: Option<String>,
    /// The names of the ResourceClaims that it uses.
    pub(crate) claims: BTreeSet<String>,
}

pub(super) fn follow(server: &ApiServer, node: &str) -> watch::Receiver<View<LivePod>> {
    let fields = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
    let uid = |pod: &Pod| uids(&pod.metadata).last().cloned().unwrap_or_default();
    server.follow_by(Api::all(server.client.clone()), &fields, uid, live_pod)
}

fn live_pod(pod: Pod) -> LivePod {
    let mut conditions = pod.status.conditions.iter();
    LivePod {
        is_mirror: uids(&pod.metadata).count() > 1,
        devices: annotation(&pod, DEVICES).map(str::to_owned),
        claims: claim_names(&pod, |_| true),
        has_sandbox: conditions
            .any(|it| it.type_ == "PodReadyToStartContainers" && it.status == "True"),
        containers: containers(&pod).map(|container| live_container(&pod, container)).collect(),
        namespace: pod.metadata.namespace.unwrap_or_default(),
        name: pod.metadata.name.unwrap_or_default(),
    }
}

fn live_container(pod: &Pod, container: &Container) -> LiveContainer {
    let mut statuses =
        pod.status.container_statuses.iter().chain(&pod.status.init_container_statuses);
    let running = statuses.find(|it| it.name == container.name && it.state.running.is_some());
    let used = container.resources.claims.as_deref().unwrap_or_default();
    LiveContainer {
        name: container.name.clone(),
        id: running.and_then(|status| Some(status.container_id.split_once("://")?.1.to_owned())),
        claims: claim_names(pod, |entry| used.iter().any(|it| it.name == entry)),
    }
}

/// The ResourceClaims behind the chosen entries of the pod's `resourceClaims`.
fn claim_names(pod: &Pod, is_chosen: impl Fn(&str) -> bool) -> BTreeSet<String> {
    let entries = pod.spec.resource_claims.iter().chain(&pod.status.resource_claim_statuses);
    let chosen = entries.filter(|entry| is_chosen(&entry.name));
    chosen.filter_map(|entry| entry.resource_claim_name.clone()).collect()
}
