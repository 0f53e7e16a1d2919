//! What admission knows about the cluster. Watches keep it current, so a review causes no API
//! call, and we keep answering from the last known state while the API server is down.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::LimitRange;
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::{Api, Client, ResourceExt as _};
use shardgate_core::node::{INJECTION, InjectionReport};
use shardgate_core::resource;
use shardgate_core::vendor::Vendor;
use shardgate_daemon::cluster::{View, follow, follow_by};
use shardgate_daemon::objects::Node;
use tokio::sync::watch;

use crate::limit_ranges::{self, Limit, LimitRanges};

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
    Known(Arc<NodeSummary>),
}

/// The name of [`NodeSummary`] in 0.1.0.
pub type Offers = NodeSummary;

/// What the nodes offer. It is rebuilt when a Node changes, so reviews never walk all Nodes.
#[derive(Clone, Debug)]
pub struct NodeSummary {
    pub(crate) by_node: Arc<BTreeMap<String, NodeResources>>,
    pub(crate) resources: BTreeSet<String>,
    /// The different sets of per-device indexes that nodes have.
    pub(crate) indexes: BTreeMap<Vendor, BTreeSet<BTreeSet<u32>>>,
    /// Nodes that are alike share one entry, so even a large cluster has few.
    pub(crate) kinds: Vec<NodeKind>,
    pub(crate) limit_ranges: LimitRanges,
}

/// What we keep of each Node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeResources {
    pub(crate) resources: Vec<String>,
    /// The annotation [`INJECTION`]. It stays unparsed, because the text takes less memory.
    pub(crate) injection: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct NodeKind {
    pub(crate) resources: Vec<String>,
    /// This is `None` unless our plugin has reported on the node.
    pub(crate) injection: Option<InjectionReport>,
}

/// The results of the watches, or `None` when there is no cluster to watch.
pub(crate) struct Caches(Option<(watch::Receiver<View<Class>>, watch::Receiver<Nodes>)>);

impl Cluster {
    /// Builds the view from lists, for a caller such as `explain` that does not watch.
    pub fn of(classes: Vec<RuntimeClass>, nodes: Vec<Node>) -> Self {
        let classes = classes.into_iter().map(|it| (it.name_any(), class(it)));
        let nodes = nodes.into_iter().map(|it| (it.name_any(), node_resources(it)));
        Self {
            runtime_classes: View::Known(Arc::new(classes.collect())),
            nodes: Nodes::known(Arc::new(nodes.collect()), LimitRanges::default()),
        }
    }

    /// Adds the LimitRanges, which bear on the requests that we rename.
    pub fn with_limit_ranges(mut self, ranges: Vec<LimitRange>) -> Self {
        if let Nodes::Known(summary) = &mut self.nodes {
            Arc::make_mut(summary).limit_ranges = LimitRanges::of(ranges);
        }
        self
    }
}

impl Caches {
    pub(crate) fn follow(client: Option<Client>) -> Self {
        Self(client.map(|client| {
            let (summary, nodes) = watch::channel(Nodes::Pending);
            let ranges = Api::all(client.clone());
            let ranges = follow_by(ranges, "", limit_ranges::key, limit_ranges::limits);
            let by_node = follow(Api::all(client.clone()), "", node_resources);
            tokio::spawn(summarise(by_node, ranges, summary));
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
            Cluster { nodes: Nodes::Pending, .. } => "Nodes and LimitRanges",
            _ => return Ok(()),
        };
        Err(format!("the API server has not listed the {kind} yet"))
    }
}

impl NodeSummary {
    pub(crate) fn reports(&self) -> impl Iterator<Item = &InjectionReport> + Clone {
        self.kinds.iter().filter_map(|kind| kind.injection.as_ref())
    }
}

impl Nodes {
    /// Summarises a map from each node's name to its extended resources.
    pub fn new(by_node: Arc<BTreeMap<String, Vec<String>>>) -> Self {
        let node = |(name, resources)| (name, NodeResources { resources, injection: None });
        let by_node = Arc::unwrap_or_clone(by_node).into_iter().map(node);
        Self::known(Arc::new(by_node.collect()), LimitRanges::default())
    }

    fn known(by_node: Arc<BTreeMap<String, NodeResources>>, limit_ranges: LimitRanges) -> Self {
        let (mut all, mut indexes) = (BTreeSet::new(), BTreeMap::<_, BTreeSet<_>>::new());
        let mut kinds = Vec::new();
        for NodeResources { resources, injection } in BTreeSet::from_iter(by_node.values()) {
            let injection = injection.as_ref().and_then(|text| serde_json::from_str(text).ok());
            kinds.push(NodeKind { resources: resources.clone(), injection });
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
        Self::Known(Arc::new(NodeSummary { by_node, resources: all, indexes, kinds, limit_ranges }))
    }

    pub(crate) fn summary(&self) -> Option<&NodeSummary> {
        if let Self::Known(summary) = self { Some(summary) } else { None }
    }
}

async fn summarise(
    mut nodes: watch::Receiver<View<NodeResources>>,
    mut ranges: watch::Receiver<View<Vec<Limit>>>,
    summary: watch::Sender<Nodes>,
) {
    loop {
        tokio::select! {
            Ok(()) = nodes.changed() => {}
            Ok(()) = ranges.changed() => {}
            else => return,
        }
        let views = (nodes.borrow_and_update().clone(), ranges.borrow_and_update().clone());
        summary.send_replace(match views {
            (View::Forbidden, _) => Nodes::Forbidden,
            (View::Pending, _) | (_, View::Pending) => Nodes::Pending,
            (View::Known(nodes), View::Known(ranges)) => Nodes::known(nodes, LimitRanges(ranges)),
            // The roles of an earlier chart do not allow us to list LimitRanges.
            (View::Known(nodes), View::Forbidden) => Nodes::known(nodes, LimitRanges::default()),
        });
        // Nodes often join many at a time, and this pause lets one summary cover them all.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// We read the capacity too, because it counts unhealthy devices. A plugin that has left shows 0.
fn node_resources(node: Node) -> NodeResources {
    let status = node.status.unwrap_or_default();
    let amounts = status.capacity.into_iter().chain(status.allocatable).flatten();
    let offered = amounts.filter(|(name, amount)| name.contains('/') && amount.0 != "0");
    NodeResources {
        resources: BTreeSet::from_iter(offered.map(|(name, _)| name)).into_iter().collect(),
        injection: node.metadata.annotations.and_then(|mut all| all.remove(INJECTION)),
    }
}

fn class(class: RuntimeClass) -> Class {
    let overhead = class.overhead.and_then(|it| it.pod_fixed).into_iter().flatten();
    Class {
        node_selector: class.scheduling.and_then(|it| it.node_selector).unwrap_or_default(),
        overhead: overhead.map(|(name, amount)| (name, amount.0)).collect(),
    }
}
