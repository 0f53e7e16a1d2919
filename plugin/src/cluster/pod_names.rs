//! The names of this node's live pods, which show users who holds each shard.
//!
//! No decision depends on them, because a watch can lag and so cannot prove that a pod is gone.

use kube::Api;
use kube::core::PartialObjectMeta;
use shardgate_core::status::Holder;
use shardgate_daemon::cluster::{self, View};
use shardgate_daemon::objects::Pod;
use tokio::sync::watch;

use super::node::Access;
use super::pods::uids;

pub(crate) struct PodNames(Option<watch::Receiver<View<(String, String)>>>);

impl PodNames {
    pub(crate) fn follow(access: Option<&Access>) -> Self {
        Self(access.map(|Access { client, node }| {
            let live = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
            cluster::follow_by(Api::all(client.clone()), &live, kubelet_uid, name)
        }))
    }

    /// Returns `None` for a pod that has ended. While pods are unknown, a holder has only its UID.
    pub(crate) fn holder(&self, uid: &str) -> Option<Holder> {
        let (namespace, pod) = match self.0.as_ref().map(|view| view.borrow()).as_deref() {
            Some(View::Known(pods)) => pods.get(uid)?.clone(),
            _ => Default::default(),
        };
        Some(Holder { uid: uid.to_owned(), namespace, pod, ..Holder::default() })
    }
}

fn kubelet_uid(pod: &PartialObjectMeta<Pod>) -> String {
    uids(&pod.metadata).last().cloned().unwrap_or_default()
}

fn name(pod: PartialObjectMeta<Pod>) -> (String, String) {
    (pod.metadata.namespace.unwrap_or_default(), pod.metadata.name.unwrap_or_default())
}
