//! The names of this node's live pods, which show users who holds each shard.
//!
//! A watch can lag, so it cannot prove that a pod is gone. It only tells us when to make a list.

use kube::Api;
use kube::core::PartialObjectMeta;
use shardgate_core::pod::DEVICES;
use shardgate_core::status::Holder;
use shardgate_k8s::objects::Pod;
use shardgate_k8s::watch::View;
use tokio::sync::watch;

use super::node::Access;
use super::pods::{live_on, uids};

#[derive(Clone)]
pub(crate) struct PodNames(Option<watch::Receiver<View<Seen>>>);

#[derive(Clone, Default, PartialEq)]
struct Seen {
    namespace: String,
    name: String,
    /// A mirror pod stands for a static one, which the kubelet knows by another UID.
    is_mirror: bool,
    /// The annotation [`DEVICES`].
    devices: Option<String>,
}

impl PodNames {
    pub(crate) fn follow(access: Option<&Access>) -> Self {
        Self(access.map(|Access { server, node }| {
            server.follow_by(Api::all(server.client.clone()), &live_on(node), kubelet_uid, seen)
        }))
    }

    pub(crate) fn is_seen_live(&self, uid: &str) -> bool {
        self.0.as_ref().is_some_and(|view| view.borrow().get(uid).is_some())
    }

    /// Whether this is a live pod that we can annotate, and its list of devices is not this one.
    pub(crate) fn lacks_devices(&self, uid: &str, devices: &str) -> bool {
        let lacks = |pod: &Seen| !pod.is_mirror && pod.devices.as_deref() != Some(devices);
        self.0.as_ref().is_some_and(|view| view.borrow().get(uid).is_some_and(lacks))
    }

    /// Returns `None` for a pod that has ended. While pods are unknown, a holder has only its UID.
    pub(crate) fn holder(&self, uid: &str) -> Option<Holder> {
        let Seen { namespace, name: pod, .. } =
            match self.0.as_ref().map(|view| view.borrow()).as_deref() {
                Some(View::Known(pods)) => pods.get(uid)?.clone(),
                _ => Default::default(),
            };
        Some(Holder { uid: uid.to_owned(), namespace, pod, ..Holder::default() })
    }
}

fn kubelet_uid(pod: &PartialObjectMeta<Pod>) -> String {
    uids(&pod.metadata).last().cloned().unwrap_or_default()
}

fn seen(PartialObjectMeta { metadata, .. }: PartialObjectMeta<Pod>) -> Seen {
    Seen {
        is_mirror: uids(&metadata).count() > 1,
        devices: metadata.annotations.and_then(|mut all| all.remove(DEVICES)),
        namespace: metadata.namespace.unwrap_or_default(),
        name: metadata.name.unwrap_or_default(),
    }
}
