//! The node lock, by which the scheduler names the one pod that it is placing, and that pod's
//! bind phase.

use anyhow::{Context as _, bail};
use kube::ResourceExt as _;
use serde_json::{Value, json};
use shardgate_core::resource::is_dns_subdomain;
use shardgate_core::text::quoted;
use shardgate_k8s::api::call;
use shardgate_k8s::node;
use shardgate_k8s::objects::{Node, Pod};

use crate::observe::cluster::NodeAccess;

const LOCK: &str = "vnpu/mutex.lock";
pub(super) const PHASE: &str = "huawei.com/bind-phase";

pub(super) struct Lock<'a> {
    access: &'a NodeAccess,
    /// The annotation's whole value, including its time.
    text: String,
    namespace: String,
    name: String,
}

impl<'a> Lock<'a> {
    /// Whether the Node is locked, or unknown. This asks the watch, so an idle node costs no calls.
    pub(super) fn may_be_taken(access: &NodeAccess) -> bool {
        access
            .facts()
            .is_none_or(|node| node.annotations.get(LOCK).is_some_and(|it| !it.is_empty()))
    }

    pub(super) async fn read(access: &'a NodeAccess) -> anyhow::Result<Option<Self>> {
        let Some(text) = holder(&call(access.nodes().get(&access.node)).await?).cloned() else {
            return Ok(None);
        };
        let (namespace, name) = match Vec::from_iter(text.split(','))[..] {
            [_, namespace, name] if is_dns_subdomain(namespace) && is_dns_subdomain(name) => {
                (namespace, name)
            }
            _ => bail!("{LOCK} is {}, and not time,namespace,pod", quoted(&text)),
        };
        Ok(Some(Self { access, namespace: namespace.to_owned(), name: name.to_owned(), text }))
    }

    pub(super) async fn pod(&self) -> anyhow::Result<Option<Pod>> {
        Ok(call(self.access.api(&self.namespace).get_opt(&self.name)).await?)
    }

    /// Returns `None` while the pod is not bound to any node.
    pub(super) fn is_bound_here(&self, pod: &Pod) -> Option<bool> {
        Some(*pod.spec.node_name.as_ref()? == self.access.node)
    }

    pub(super) async fn annotate(&self, pod: &Pod, annotations: Value) -> anyhow::Result<()> {
        let uid = pod.uid().unwrap_or_default();
        Ok(self.access.annotate_pod(&self.namespace, &self.name, &uid, annotations).await?)
    }

    /// Leaves the lock alone if it has been taken again since.
    pub(super) async fn release(&self) -> anyhow::Result<()> {
        let patch = json!({"metadata": {"annotations": {LOCK: null}}});
        let decide = |node| Ok((holder(&node) == Some(&self.text)).then(|| patch.clone()));
        let edited = node::edit(&self.access.server.client, &self.access.node, decide).await;
        edited.map(drop).context("cannot release the node lock")
    }
}

fn holder(node: &Node) -> Option<&String> {
    node.metadata.annotations.as_ref()?.get(LOCK).filter(|text| !text.is_empty())
}
