//! What the API server knows of this node. The plugin also works without it.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use serde::{Deserialize, Serialize};
use shardgate_daemon::cluster::{self, View};
use tokio::sync::watch;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeFacts {
    /// Such as `containerd://2.1.4`.
    pub(crate) runtime: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
}

pub(crate) struct OwnNode {
    name: String,
    view: watch::Receiver<View<NodeFacts>>,
}

impl OwnNode {
    pub(crate) async fn follow(name: Option<String>) -> Option<Self> {
        let name = name?;
        let client = cluster::connect()
            .await
            .inspect_err(|error| tracing::warn!(%error, "no cluster; the Node cannot be read"))
            .ok()?;
        let view = cluster::follow_named(Api::all(client), &name, facts);
        Some(Self { name, view })
    }

    pub(crate) fn facts(&self) -> Option<NodeFacts> {
        self.view.borrow().get(&self.name).cloned()
    }

    /// Gives the API server `patience` to answer for the first time.
    pub(crate) async fn settle(&mut self, patience: Duration) {
        let answered = self.view.wait_for(|view| *view != View::Pending);
        drop(tokio::time::timeout(patience, answered).await);
    }
}

fn facts(node: Node) -> NodeFacts {
    let runtime = node.status.and_then(|it| it.node_info).map(|it| it.container_runtime_version);
    NodeFacts {
        runtime: runtime.filter(|it| !it.is_empty()),
        labels: node.metadata.labels.unwrap_or_default(),
    }
}
