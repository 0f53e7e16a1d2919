//! A fresh list of this node's pods, for decisions that a lagging watch could get wrong.

use futures_util::TryStreamExt as _;
use kube::api::ObjectMeta;
use shardgate_core::pod::MIRROR;
use shardgate_core::vendor::Vendor;
use shardgate_k8s::claims::live_pods;
use shardgate_k8s::objects::{Container, Pod};

use super::node::NodeAccess;

/// The pods that have not ended.
pub(crate) async fn live(NodeAccess { server, node, .. }: &NodeAccess) -> anyhow::Result<Vec<Pod>> {
    Ok(live_pods(&server.client, node).try_collect().await?)
}

/// The UIDs that the kubelet may know this pod by. For a static pod it uses the last, which is in
/// an annotation of the mirror pod.
pub(crate) fn uids(pod: &ObjectMeta) -> impl Iterator<Item = &String> {
    let annotations = pod.annotations.as_ref();
    pod.uid.iter().chain(annotations.and_then(|it| it.get(MIRROR)))
}

/// Whether the kubelet has yet to give this pod its accelerators.
pub(crate) fn awaits_devices(pod: &Pod) -> bool {
    let limits = containers(pod).filter_map(|container| container.resources.limits.as_ref());
    // The kubelet reports a start time as soon as it has admitted a pod.
    let admitted = pod.status.start_time.is_some() || pod.status.phase == "Running";
    !admitted && limits.flatten().any(|(name, _)| Vendor::of_resource(name).is_some())
}

/// The pod's containers, init containers included.
pub(crate) fn containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.containers.iter().chain(&pod.spec.init_containers)
}

pub(crate) fn annotation<'a>(pod: &'a Pod, key: &str) -> Option<&'a str> {
    pod.metadata.annotations.as_ref()?.get(key).map(String::as_str)
}
