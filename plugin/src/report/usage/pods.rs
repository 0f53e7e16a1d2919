//! The containers of this node's live pods.

use kube::Api;
use shardgate_k8s::objects;
use shardgate_k8s::watch::View;
use tokio::sync::watch;

use crate::observe::cluster::Access;
use crate::observe::cluster::pods::{live_on, uids};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Pod {
    pub(super) namespace: String,
    pub(super) name: String,
    /// The ordinary ones come first.
    pub(super) containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Container {
    pub(super) name: String,
    /// The runtime's ID, while it runs.
    pub(super) id: Option<String>,
    /// The names of the ResourceClaims that it uses.
    pub(super) claims: Vec<String>,
}

/// By the UID that the kubelet knows.
pub(super) fn follow(access: &Access) -> watch::Receiver<View<Pod>> {
    let uid = |pod: &objects::Pod| uids(&pod.metadata).last().cloned().unwrap_or_default();
    access.server.follow_by(
        Api::all(access.server.client.clone()),
        &live_on(&access.node),
        uid,
        keep,
    )
}

fn keep(objects::Pod { metadata, spec, status }: objects::Pod) -> Pod {
    let container = |objects::Container { name, resources }: &objects::Container| {
        let mut statuses = status.container_statuses.iter().chain(&status.init_container_statuses);
        let running = statuses.find(|it| it.name == *name && it.state.running.is_some());
        let id = running.and_then(|it| Some(it.container_id.split_once("://")?.1.to_owned()));
        let entries = spec.resource_claims.iter().chain(&status.resource_claim_statuses);
        let used = entries
            .filter(|entry| resources.claims.iter().flatten().any(|it| it.name == entry.name));
        Container {
            name: name.clone(),
            id,
            claims: used.filter_map(|it| it.resource_claim_name.clone()).collect(),
        }
    };
    Pod {
        containers: spec.containers.iter().chain(&spec.init_containers).map(container).collect(),
        namespace: metadata.namespace.unwrap_or_default(),
        name: metadata.name.unwrap_or_default(),
    }
}
