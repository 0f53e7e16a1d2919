//! What admission knows about the cluster. Watches keep it current, so a review causes no API
//! call, and we keep answering from the last known state while the API server is down.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{LimitRange, Namespace};
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::core::PartialObjectMeta;
use kube::{Api, ResourceExt as _};
use serde_json::Value;
use shardgate_core::node::{INJECTION, InjectionReport};
use shardgate_core::vendor::Vendor;
use shardgate_core::{quantity, resource};
use shardgate_k8s::objects::{Node, NodeStatus};
use shardgate_k8s::watch::{ApiServer, View};
use tokio::sync::watch;

use crate::controllers::device_class::Support;
use crate::controllers::seen_vendors::Remembered;
use crate::limit_ranges::{self, Limit, LimitRanges};
use crate::seen_vendors::{self, Seen, Sighting};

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
    /// Each resource that some node lists, with the most shards that one node has of it.
    pub(crate) largest: BTreeMap<String, u32>,
    /// The resources of which some shard is healthy.
    pub(crate) allocatable: BTreeSet<String>,
    /// The different sets of per-device indexes that nodes have.
    pub(crate) indexes: BTreeMap<Vendor, BTreeSet<BTreeSet<u32>>>,
    /// Nodes that are alike share one entry, so even a large cluster has few.
    pub(crate) kinds: Vec<NodeKind>,
    /// The vendors whose devices some Node has, or once had.
    pub(crate) vendors: Seen,
    pub(crate) limit_ranges: LimitRanges,
    /// Why requests cannot become claims.
    pub(crate) dra_problem: Option<String>,
    /// The `devices` of the hand-written templates that the pod under review names.
    pub(crate) templates: BTreeMap<String, Value>,
}

/// What we keep of each Node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeResources {
    pub(crate) resources: Vec<String>,
    /// For each of `resources`: how many shards it lists, and whether any is healthy.
    counts: Vec<(u32, bool)>,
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
#[derive(Default)]
pub(crate) struct Caches(Option<Watches>);

struct Watches {
    classes: watch::Receiver<View<Class>>,
    nodes: watch::Receiver<Nodes>,
    namespaces: watch::Receiver<View<Labels>>,
}

pub(crate) type Labels = BTreeMap<String, String>;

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

    /// Adds the vendors that were [seen earlier](crate::seen_vendors).
    pub fn with_vendors(mut self, vendors: &Seen) -> Self {
        if let Nodes::Known(summary) = &mut self.nodes {
            Arc::make_mut(summary).vendors.merge(vendors);
        }
        self
    }

    /// Says why requests cannot become claims. Without this, the cluster is taken to support them.
    pub fn with_dra_problem(mut self, problem: Option<String>) -> Self {
        if let Nodes::Known(summary) = &mut self.nodes {
            Arc::make_mut(summary).dra_problem = problem;
        }
        self
    }

    /// Adds the `spec.spec.devices` of ResourceClaimTemplates in the pod's namespace, by name.
    pub(crate) fn add_templates(&mut self, templates: BTreeMap<String, Value>) {
        if let (Nodes::Known(summary), false) = (&mut self.nodes, templates.is_empty()) {
            Arc::make_mut(summary).templates.extend(templates);
        }
    }
}

impl Caches {
    pub(crate) fn follow(
        server: Option<&ApiServer>,
        support: watch::Receiver<Support>,
        remembered: Option<Remembered>,
    ) -> Self {
        let nothing = || watch::channel(View::Known(Arc::default())).1;
        let remembered = remembered.unwrap_or_else(nothing);
        Self(server.map(|server| {
            let client = server.client.clone();
            let (summary, nodes) = watch::channel(Nodes::Pending);
            let ranges = Api::all(client.clone());
            let ranges = server.follow_by(ranges, "", limit_ranges::key, limit_ranges::limits);
            let by_node = server.follow(Api::all(client.clone()), "", node_resources);
            tokio::spawn(summarise(by_node, ranges, support, remembered, summary));
            let labels = |it: PartialObjectMeta<Namespace>| it.metadata.labels.unwrap_or_default();
            let namespaces = server.follow(Api::all(client.clone()), "", labels);
            Watches { classes: server.follow(Api::all(client), "", class), nodes, namespaces }
        }))
    }

    pub(crate) fn current(&self) -> Cluster {
        match &self.0 {
            Some(Watches { classes, nodes, .. }) => {
                Cluster { runtime_classes: classes.borrow().clone(), nodes: nodes.borrow().clone() }
            }
            None => Cluster { runtime_classes: View::Pending, nodes: Nodes::NoCluster },
        }
    }

    pub(crate) fn nodes(&self) -> Option<watch::Receiver<Nodes>> {
        self.0.as_ref().map(|watches| watches.nodes.clone())
    }

    /// The labels of each namespace. Absent without a cluster.
    pub(crate) fn namespaces(&self) -> Option<View<Labels>> {
        self.0.as_ref().map(|watches| watches.namespaces.borrow().clone())
    }

    pub(crate) fn ready(&self) -> Result<(), String> {
        let kind = match self.current() {
            Cluster { nodes: Nodes::NoCluster, .. } => return Ok(()),
            Cluster { runtime_classes: View::Pending, .. } => "RuntimeClasses",
            Cluster { nodes: Nodes::Pending, .. } => "Nodes and LimitRanges",
            _ if matches!(self.namespaces(), Some(View::Pending)) => "Namespaces",
            _ => return Ok(()),
        };
        Err(format!("the API server has not listed the {kind} yet"))
    }
}

impl NodeKind {
    pub(crate) fn offers(&self, resource: &str) -> bool {
        self.resources.iter().any(|name| name == resource)
    }
}

impl NodeSummary {
    /// The vendors whose devices some Node has now.
    pub(crate) fn present_vendors(&self) -> Seen {
        let mut seen = Seen::default();
        seen.add(
            self.largest.keys().filter_map(|name| Vendor::of_resource(name)),
            Sighting::Listed,
        );
        for report in self.reports() {
            let sized = report.device_mib.keys().chain(report.dynamic_mib.keys()).copied();
            seen.add(sized.chain(report.nvidia_names.map(|_| Vendor::Nvidia)), Sighting::Served);
        }
        seen
    }

    pub(crate) fn reports(&self) -> impl Iterator<Item = &InjectionReport> + Clone {
        self.kinds.iter().filter_map(|kind| kind.injection.as_ref())
    }
}

impl Nodes {
    /// Summarises a map from each node's name to its extended resources.
    pub fn new(by_node: Arc<BTreeMap<String, Vec<String>>>) -> Self {
        let node = |(name, resources): (_, Vec<_>)| {
            let counts = vec![(u32::MAX, true); resources.len()];
            (name, NodeResources { resources, counts, injection: None })
        };
        let by_node = Arc::unwrap_or_clone(by_node).into_iter().map(node);
        Self::known(Arc::new(by_node.collect()), LimitRanges::default())
    }

    fn known(by_node: Arc<BTreeMap<String, NodeResources>>, limit_ranges: LimitRanges) -> Self {
        let (mut largest, mut indexes) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<_>>::new());
        let (mut kinds, mut allocatable) = (Vec::new(), BTreeSet::new());
        for NodeResources { resources, counts, injection } in BTreeSet::from_iter(by_node.values())
        {
            let injection = injection.as_ref().and_then(|text| serde_json::from_str(text).ok());
            kinds.push(NodeKind { resources: resources.clone(), injection });
            for (name, (count, is_healthy)) in resources.iter().zip(counts) {
                let most = largest.entry(name.clone()).or_default();
                *most = u32::max(*most, *count);
                allocatable.extend(is_healthy.then(|| name.clone()));
            }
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
        let mut summary = NodeSummary {
            by_node,
            largest,
            allocatable,
            indexes,
            kinds,
            vendors: Seen::default(),
            limit_ranges,
            dra_problem: None,
            templates: BTreeMap::new(),
        };
        summary.vendors = summary.present_vendors();
        Self::Known(Arc::new(summary))
    }

    pub(crate) fn summary(&self) -> Option<&NodeSummary> {
        if let Self::Known(summary) = self { Some(summary) } else { None }
    }
}

async fn summarise(
    mut nodes: watch::Receiver<View<NodeResources>>,
    mut ranges: watch::Receiver<View<Vec<Limit>>>,
    mut support: watch::Receiver<Support>,
    mut remembered: Remembered,
    summary: watch::Sender<Nodes>,
) {
    loop {
        tokio::select! {
            Ok(()) = nodes.changed() => {}
            Ok(()) = ranges.changed() => {}
            Ok(()) = support.changed() => {}
            Ok(()) = remembered.changed() => {}
            else => return,
        }
        let views = (nodes.borrow_and_update().clone(), ranges.borrow_and_update().clone());
        let support = support.borrow_and_update().clone();
        let earlier_vendors = match &*remembered.borrow_and_update() {
            View::Pending => None,
            View::Forbidden => {
                let mut any = Seen::default();
                any.add(Vendor::ALL.iter().copied(), Sighting::Served);
                Some(any)
            }
            known => Some(known.get(seen_vendors::CONFIG_MAP).cloned().unwrap_or_default()),
        };
        let mut new = match views {
            _ if support == Support::Pending || earlier_vendors.is_none() => Nodes::Pending,
            (View::Forbidden, _) => Nodes::Forbidden,
            (View::Pending, _) | (_, View::Pending) => Nodes::Pending,
            (View::Known(nodes), View::Known(ranges)) => Nodes::known(nodes, LimitRanges(ranges)),
            // The roles of an earlier chart do not allow us to list LimitRanges.
            (View::Known(nodes), View::Forbidden) => Nodes::known(nodes, LimitRanges::default()),
        };
        if let Nodes::Known(known) = &mut new {
            let known = Arc::make_mut(known);
            known.dra_problem = support.problem();
            known.vendors.merge(&earlier_vendors.unwrap_or_default());
        }
        summary.send_replace(new);
        // Nodes often join many at a time, and this pause lets one summary cover them all.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// We read the capacity too, because it counts unhealthy devices. A plugin that has left shows 0.
fn node_resources(node: Node) -> NodeResources {
    let count = |amount: &Quantity| quantity::parse(&amount.0).unwrap_or(0.0) as u32;
    let NodeStatus { capacity, allocatable, .. } = node.status;
    let mut listed = BTreeMap::<&String, u32>::new();
    for (name, amount) in capacity.iter().chain(&allocatable).filter(|it| it.0.contains('/')) {
        let most = listed.entry(name).or_default();
        *most = count(amount).max(*most);
    }
    listed.retain(|_, count| *count > 0);
    let mut annotations = node.metadata.annotations.unwrap_or_default();
    let injection = annotations.remove(INJECTION);
    // HAMi's plugin fails every pod that its own scheduler did not send.
    let is_hamis = injection.is_none()
        && annotations
            .keys()
            .any(|key| key.starts_with("hami.io/node-") && key.contains("register"));
    let is_healthy =
        |name| !is_hamis && allocatable.get(name).is_some_and(|amount| count(amount) > 0);
    NodeResources {
        resources: listed.keys().map(|name| name.to_string()).collect(),
        counts: listed.iter().map(|(name, count)| (*count, is_healthy(*name))).collect(),
        injection,
    }
}

fn class(class: RuntimeClass) -> Class {
    let overhead = class.overhead.and_then(|it| it.pod_fixed).into_iter().flatten();
    Class {
        node_selector: class.scheduling.and_then(|it| it.node_selector).unwrap_or_default(),
        overhead: overhead.map(|(name, amount)| (name, amount.0)).collect(),
    }
}
