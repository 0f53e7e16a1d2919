//! Follows the Node object that the plugin runs on.

use std::time::Duration;

use kube::Api;
use shardgate_core::node::{CLEARED_FAULTS, CORDON, INJECTION, entries};
use shardgate_k8s::node::has_taint;
use shardgate_k8s::objects::Node;
use shardgate_k8s::watch::{ApiServer, View, await_answer};
use tokio::sync::watch;

use crate::model::NodeFacts;

/// The API server, and our Node's name.
#[derive(Clone)]
pub(crate) struct Access {
    pub(crate) server: ApiServer,
    pub(crate) node: String,
}

impl Access {
    pub(crate) fn nodes(&self) -> Api<Node> {
        Api::all(self.server.client.clone())
    }
}

pub(crate) struct OwnNode {
    name: String,
    view: watch::Receiver<View<NodeFacts>>,
}

impl OwnNode {
    pub(crate) fn follow(access: &Access) -> Self {
        let view = access.server.follow_named(access.nodes(), &access.node, facts);
        Self { name: access.node.clone(), view }
    }

    pub(crate) fn facts(&self) -> Option<NodeFacts> {
        self.view.borrow().get(&self.name).cloned()
    }

    /// Waits for the API server's first answer, but no longer than `limit`.
    pub(crate) async fn await_first_answer(&mut self, limit: Duration) {
        await_answer(&mut self.view, limit).await;
    }

    /// Waits until the Node is unknown or meets a condition, but no longer than `limit`.
    pub(crate) async fn await_facts(
        &mut self,
        limit: Duration,
        meets: impl Fn(&NodeFacts) -> bool,
    ) {
        let met = self.view.wait_for(|view| view.get(&self.name).is_none_or(&meets));
        drop(tokio::time::timeout(limit, met).await);
    }
}

fn facts(node: Node) -> NodeFacts {
    let is_tainted = has_taint(&node);
    let runtime = node.status.node_info.container_runtime_version;
    let at_zero = node.status.allocatable.into_iter().filter(|(_, count)| count.0 == "0");
    let mut annotations = node.metadata.annotations.unwrap_or_default();
    NodeFacts {
        uid: node.metadata.uid,
        is_tainted,
        runtime: (!runtime.is_empty()).then_some(runtime),
        labels: node.metadata.labels.unwrap_or_default(),
        cordon: entries(&annotations.remove(CORDON).unwrap_or_default()),
        cleared_faults: entries(&annotations.remove(CLEARED_FAULTS).unwrap_or_default()),
        injection: annotations.remove(INJECTION),
        none_allocatable: at_zero.map(|(resource, _)| resource).collect(),
    }
}
