//! What the API server knows of this node. The plugin also works without it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use shardgate_core::node::{CORDON, INJECTION, cordoned};
use shardgate_daemon::cluster::{self, View};
use shardgate_daemon::objects::Node;
use tokio::sync::watch;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NodeFacts {
    /// Such as `containerd://2.1.4`.
    pub(crate) runtime: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
    /// UUIDs or indexes of the devices that are not to be offered.
    pub(crate) cordon: Vec<String>,
    /// The resources that the Node lists at zero.
    #[serde(skip)]
    pub(crate) none_allocatable: BTreeSet<String>,
    /// The value of the annotation [`INJECTION`].
    #[serde(skip)]
    pub(crate) injection: Option<String>,
}

/// A way to the API server, and our node's name there.
#[derive(Clone)]
pub(crate) struct Access {
    pub(crate) client: Client,
    pub(crate) node: String,
}

impl Access {
    pub(crate) fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }
}

pub(crate) struct OwnNode {
    name: String,
    view: watch::Receiver<View<NodeFacts>>,
}

impl OwnNode {
    pub(crate) fn follow(access: &Access) -> Self {
        let view = cluster::follow_named(access.nodes(), &access.node, facts);
        Self { name: access.node.clone(), view }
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
    let status = node.status.unwrap_or_default();
    let runtime = status.node_info.map(|it| it.container_runtime_version);
    let at_zero = status.allocatable.into_iter().flatten().filter(|(_, count)| count.0 == "0");
    let mut annotations = node.metadata.annotations.unwrap_or_default();
    NodeFacts {
        runtime: runtime.filter(|it| !it.is_empty()),
        labels: node.metadata.labels.unwrap_or_default(),
        cordon: cordoned(&annotations.remove(CORDON).unwrap_or_default()),
        injection: annotations.remove(INJECTION),
        none_allocatable: at_zero.map(|(resource, _)| resource).collect(),
    }
}
