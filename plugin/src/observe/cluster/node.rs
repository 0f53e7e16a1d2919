//! The API server as this node uses it: one watch of the Node, and one of its pods.

use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::Reporter;
use kube::{Api, Resource};
use serde_json::{Value, json};
use shardgate_core::node::{CLEARED_FAULTS, CORDON, entries};
use shardgate_core::view::View;
use shardgate_k8s::api::{ApiError, merge_patch};
use shardgate_k8s::events::Events;
use shardgate_k8s::node::has_taint;
use shardgate_k8s::objects::{Node, Pod};
use shardgate_k8s::watch::{ApiServer, await_answer};
use tokio::sync::watch;

use super::pod_cache::{self, LivePod};
use crate::model::NodeFacts;

/// Its clones share the watches.
#[derive(Clone)]
pub(crate) struct NodeAccess {
    pub(crate) server: ApiServer,
    /// Our Node's name.
    pub(crate) node: String,
    /// By UID.
    pub(crate) pods: watch::Receiver<View<LivePod>>,
    pub(crate) facts: watch::Receiver<View<NodeFacts>>,
}

impl NodeAccess {
    pub(crate) fn follow(server: ApiServer, node: String) -> Self {
        let facts = server.follow_named(Api::all(server.client.clone()), &node, facts);
        Self { pods: pod_cache::follow(&server, &node), server, node, facts }
    }

    pub(crate) fn nodes(&self) -> Api<Node> {
        Api::all(self.server.client.clone())
    }

    pub(crate) fn api<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.server.client.clone(), namespace)
    }

    /// The UID makes the patch fail on a later pod of the same name.
    pub(crate) async fn annotate_pod(
        &self,
        namespace: &str,
        name: &str,
        uid: &str,
        annotations: Value,
    ) -> Result<(), ApiError> {
        let patch = json!({"metadata": {"uid": uid, "annotations": annotations}});
        merge_patch(&self.api::<Pod>(namespace), name, patch).await
    }

    /// Records Events on `object`.
    pub(crate) fn events(&self, object: ObjectReference) -> Events {
        let instance = Some(self.node.clone());
        let reporter = Reporter { controller: "shardgate-plugin".into(), instance };
        Events::new(self.server.client.clone(), object, reporter)
    }

    pub(crate) fn facts(&self) -> Option<NodeFacts> {
        self.facts.borrow().get(&self.node).cloned()
    }

    /// A watch can lag, so `false` does not prove that the pod is gone. Only a list can.
    pub(crate) fn is_seen_live(&self, uid: &str) -> bool {
        pod_cache::find_pod(&self.pods.borrow(), uid).is_some()
    }

    /// Waits for the API server's first answer about the Node, but no longer than `limit`.
    pub(crate) async fn await_first_answer(&self, limit: Duration) {
        await_answer(&mut self.facts.clone(), limit).await;
    }

    /// Waits for the API server's first answer about the pods, but no longer than `limit`.
    pub(crate) async fn await_pods(&self, limit: Duration) {
        await_answer(&mut self.pods.clone(), limit).await;
    }

    /// Waits until the Node is unknown or meets a condition, but no longer than `limit`.
    pub(crate) async fn await_facts(&self, limit: Duration, meets: impl Fn(&NodeFacts) -> bool) {
        let mut facts = self.facts.clone();
        let met = facts.wait_for(|view| view.get(&self.node).is_none_or(&meets));
        drop(tokio::time::timeout(limit, met).await);
    }
}

fn facts(node: Node) -> NodeFacts {
    let is_tainted = has_taint(&node);
    let runtime = node.status.node_info.container_runtime_version;
    let at_zero = node.status.allocatable.into_iter().filter(|(_, count)| count.0 == "0");
    let annotations = node.metadata.annotations.unwrap_or_default();
    let listed_in = |key| annotations.get(key).map(|list| entries(list)).unwrap_or_default();
    NodeFacts {
        uid: node.metadata.uid,
        is_tainted,
        runtime: (!runtime.is_empty()).then_some(runtime),
        labels: node.metadata.labels.unwrap_or_default(),
        cordon: listed_in(CORDON),
        cleared_faults: listed_in(CLEARED_FAULTS),
        annotations,
        none_allocatable: at_zero.map(|(resource, _)| resource).collect(),
    }
}
