//! What we keep of each of this node's pods that has not ended.

use std::collections::BTreeSet;

use kube::Api;
use shardgate_core::pod::{DEVICES, MIRROR};
use shardgate_core::reservation::{RELEASED, WANTED_DEVICE, is_reservation};
use shardgate_core::text::{clipped, short_hash};
use shardgate_core::vendor::Vendor;
use shardgate_core::view::View;
use shardgate_k8s::objects::{Container, Pod};
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;

use super::pods::{annotation, awaits_devices, containers};
use crate::model::Reservation;

/// Admission refuses an accelerator pod with more.
const MAX_CONTAINERS: usize = 500;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LivePod {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// A mirror pod stands for a static one, which the kubelet knows by this UID.
    pub(crate) static_uid: Option<String>,
    /// The annotation [`DEVICES`], as [`digest`] gives it.
    pub(crate) devices: Option<String>,
    /// The names of its ResourceClaims.
    pub(crate) claims: BTreeSet<String>,
    /// The kubelet makes the sandbox only once it has all claims prepared.
    pub(crate) has_sandbox: bool,
    /// Present while it waits for the kubelet to give it devices.
    pub(crate) arrival: Option<Arrival>,
    /// Present if the pod is one.
    pub(crate) reservation: Option<Reservation>,
    /// The ordinary ones come first.
    pub(crate) containers: Vec<LiveContainer>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Arrival {
    /// Its resource version. Until the kubelet reports on a pod, that is the one of its binding.
    pub(crate) version: u64,
    /// Each once for every container that asks for it.
    pub(crate) resources: Vec<String>,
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
    server.follow_by(Api::all(server.client.clone()), &fields, key, live_pod)
}

/// The pod that the kubelet knows by `uid`, with its own UID. Anyone can annotate their pod as a
/// mirror, so that never hides a pod which really has the UID.
pub(crate) fn find_pod<'a>(
    pods: &'a View<LivePod>,
    uid: &str,
) -> Option<(&'a String, &'a LivePod)> {
    let pods = pods.last_seen()?;
    let mirror = || pods.iter().find(|(_, pod)| pod.static_uid.as_deref() == Some(uid));
    pods.get_key_value(uid).or_else(mirror)
}

/// An author can fill any annotation with 256 KiB.
pub(crate) fn digest(annotation: &str) -> String {
    short_hash(annotation, 16)
}

fn key(pod: &Pod) -> String {
    pod.metadata.uid.clone().unwrap_or_default()
}

fn live_pod(pod: Pod) -> LivePod {
    let mut conditions = pod.status.conditions.iter();
    LivePod {
        static_uid: annotation(&pod, MIRROR).map(|uid| clipped(uid, 64).to_owned()),
        devices: annotation(&pod, DEVICES).map(digest),
        claims: claim_names(&pod, |_| true),
        has_sandbox: conditions
            .any(|it| it.type_ == "PodReadyToStartContainers" && it.status == "True"),
        arrival: awaits_devices(&pod).then(|| arrival(&pod)),
        reservation: reservation(&pod),
        containers: containers(&pod)
            .take(MAX_CONTAINERS)
            .map(|container| live_container(&pod, container))
            .collect(),
        namespace: pod.metadata.namespace.unwrap_or_default(),
        name: pod.metadata.name.unwrap_or_default(),
    }
}

fn arrival(pod: &Pod) -> Arrival {
    let limits = containers(pod).flat_map(|container| &container.resources.limits).flatten();
    let version = pod.metadata.resource_version.as_ref().and_then(|it| it.parse().ok());
    Arrival {
        version: version.unwrap_or_default(),
        resources: limits
            .filter(|(name, count)| count.0 != "0" && Vendor::of_resource(name).is_some())
            .map(|(name, _)| name.clone())
            .collect(),
    }
}

fn reservation(pod: &Pod) -> Option<Reservation> {
    is_reservation(pod.spec.priority_class_name.as_deref()).then(|| Reservation {
        wanted: annotation(pod, WANTED_DEVICE).map(str::to_owned),
        is_released: annotation(pod, RELEASED).is_some(),
        is_ending: pod.metadata.deletion_timestamp.is_some(),
    })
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_mirror_annotation_never_hides_another_pod() {
        let entry = |name: &str, mirrors: Option<&str>| {
            let annotations = mirrors.map(|uid| json!({"kubernetes.io/config.mirror": uid}));
            let metadata = json!({"name": name, "uid": name, "annotations": annotations});
            let pod: Pod = from_value(json!({"metadata": metadata})).unwrap();
            (key(&pod), live_pod(pod))
        };
        let pods = View::from_iter([
            entry("holder", None),
            entry("forger", Some("holder")),
            entry("mirror", Some("static")),
        ]);
        assert_eq!(pods.get("holder").unwrap().name, "holder");
        for (uid, name) in [("holder", "holder"), ("forger", "forger"), ("static", "mirror")] {
            assert_eq!(find_pod(&pods, uid).unwrap().1.name, name);
        }
    }
}
