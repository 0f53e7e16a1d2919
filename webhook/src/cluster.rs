//! What admission knows of the cluster. It comes from watches, so no review causes an API call,
//! and it is kept while the API server is away.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::node::v1::RuntimeClass;
use kube::{Api, Client, ResourceExt as _};
use shardgate_core::resource;
use shardgate_core::vendor::Vendor;
use shardgate_daemon::cluster::{View, follow};
use shardgate_daemon::objects::Node;
use tokio::sync::watch;

#[derive(Clone, Debug)]
pub struct Cluster {
    pub runtime_classes: View<Class>,
    pub nodes: Nodes,
}

/// What the API server adds to a pod of this RuntimeClass.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Class {
    pub node_selector: BTreeMap<String, String>,
    pub overhead: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub enum Nodes {
    NoCluster,
    Pending,
    Forbidden,
    Known(Arc<Offers>),
}

/// The extended resources of all nodes, summed up once and not for each review.
#[derive(Debug)]
pub struct Offers {
    pub(crate) by_node: Arc<BTreeMap<String, Vec<String>>>,
    pub(crate) all: BTreeSet<String>,
    /// The different sets of per-device indexes that nodes have.
    pub(crate) indexes: BTreeMap<Vendor, BTreeSet<BTreeSet<u32>>>,
}

/// Absent when there is no cluster to ask.
pub(crate) struct Caches(Option<(watch::Receiver<View<Class>>, watch::Receiver<Nodes>)>);

impl Cluster {
    /// For those who list once, and do not watch.
    pub fn of(classes: Vec<RuntimeClass>, nodes: Vec<Node>) -> Self {
        let classes = classes.into_iter().map(|it| (it.name_any(), class(it)));
        let nodes = nodes.into_iter().map(|it| (it.name_any(), resources(it)));
        Self {
            runtime_classes: View::Known(Arc::new(classes.collect())),
            nodes: Nodes::new(Arc::new(nodes.collect())),
        }
    }
}

impl Caches {
    pub(crate) fn follow(client: Option<Client>) -> Self {
        Self(client.map(|client| {
            let (summary, nodes) = watch::channel(Nodes::Pending);
            tokio::spawn(summarise(follow(Api::all(client.clone()), "", resources), summary));
            (follow(Api::all(client), "", class), nodes)
        }))
    }

    pub(crate) fn current(&self) -> Cluster {
        match &self.0 {
            Some((classes, nodes)) => {
                Cluster { runtime_classes: classes.borrow().clone(), nodes: nodes.borrow().clone() }
            }
            None => Cluster { runtime_classes: View::Pending, nodes: Nodes::NoCluster },
        }
    }

    pub(crate) fn ready(&self) -> Result<(), String> {
        let kind = match self.current() {
            Cluster { nodes: Nodes::NoCluster, .. } => return Ok(()),
            Cluster { runtime_classes: View::Pending, .. } => "RuntimeClasses",
            Cluster { nodes: Nodes::Pending, .. } => "Nodes",
            _ => return Ok(()),
        };
        Err(format!("the API server has not listed the {kind} yet"))
    }
}

impl Nodes {
    pub fn new(by_node: Arc<BTreeMap<String, Vec<String>>>) -> Self {
        let (mut all, mut indexes) = (BTreeSet::new(), BTreeMap::<_, BTreeSet<_>>::new());
        for resources in BTreeSet::from_iter(by_node.values()) {
            all.extend(resources.iter().cloned());
            for vendor in Vendor::ALL {
                let index = |name: &String| {
                    resource::device_index(vendor.profile().base, name)?.parse().ok()
                };
                let set: BTreeSet<u32> = resources.iter().filter_map(index).collect();
                if !set.is_empty() {
                    indexes.entry(*vendor).or_default().insert(set);
                }
            }
        }
        Self::Known(Arc::new(Offers { by_node, all, indexes }))
    }

    pub(crate) fn offers(&self) -> Option<&Offers> {
        if let Self::Known(offers) = self { Some(offers) } else { None }
    }
}

async fn summarise(mut nodes: watch::Receiver<View<Vec<String>>>, summary: watch::Sender<Nodes>) {
    while nodes.changed().await.is_ok() {
        let view = nodes.borrow_and_update().clone();
        summary.send_replace(match view {
            View::Pending => Nodes::Pending,
            View::Forbidden => Nodes::Forbidden,
            View::Known(by_node) => Nodes::new(by_node),
        });
        // Nodes join in crowds.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Capacity counts unhealthy devices too, and falls to zero once a plugin has left.
fn resources(node: Node) -> Vec<String> {
    let status = node.status.unwrap_or_default();
    let amounts = status.capacity.into_iter().chain(status.allocatable).flatten();
    let offered = amounts.filter(|(name, amount)| name.contains('/') && amount.0 != "0");
    BTreeSet::from_iter(offered.map(|(name, _)| name)).into_iter().collect()
}

fn class(class: RuntimeClass) -> Class {
    let overhead = class.overhead.and_then(|it| it.pod_fixed).into_iter().flatten();
    Class {
        node_selector: class.scheduling.and_then(|it| it.node_selector).unwrap_or_default(),
        overhead: overhead.map(|(name, amount)| (name, amount.0)).collect(),
    }
}
