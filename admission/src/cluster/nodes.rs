//! What the Nodes offer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use shardgate_core::node::{INJECTION, InjectionReport};
use shardgate_core::text::Interned;
use shardgate_core::vendor::Vendor;
use shardgate_core::view::View;
use shardgate_core::{quantity, resource};

use super::{SeenVendors, Sighting};

#[derive(Clone, Debug)]
pub enum Nodes {
    NoCluster,
    Pending,
    Forbidden,
    Known(Arc<NodeSummary>),
}

/// It is rebuilt when a Node changes, so that no review walks all Nodes.
#[derive(Debug, Default)]
pub struct NodeSummary {
    pub by_node: Arc<BTreeMap<String, NodeOffer>>,
    /// The vendors whose devices some Node has now.
    pub vendors: SeenVendors,
    /// Each resource that some node lists, with the most shards that one node has of it.
    pub(crate) largest: BTreeMap<String, u32>,
    /// The resources of which some shard is healthy.
    pub(crate) allocatable: BTreeSet<String>,
    /// The different sets of per-device indexes that nodes have.
    pub(crate) indexes: BTreeMap<Vendor, BTreeSet<BTreeSet<u32>>>,
    /// Nodes that are alike share one entry, so even a large cluster has few.
    pub(crate) kinds: Vec<NodeKind>,
}

/// What we keep of each Node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeOffer {
    resources: Vec<ListedResource>,
    /// The annotation [`INJECTION`]. It stays unparsed, because nodes that are alike share the text.
    injection: Option<Interned>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ListedResource {
    name: String,
    count: u32,
    is_allocatable: bool,
}

#[derive(Debug)]
pub(crate) struct NodeKind {
    offer: NodeOffer,
    /// This is `None` unless our plugin has reported on the node.
    pub(crate) injection: Option<InjectionReport>,
}

impl From<View<NodeOffer>> for Nodes {
    fn from(view: View<NodeOffer>) -> Self {
        let by_node = match view {
            View::Pending => return Self::Pending,
            View::Forbidden => return Self::Forbidden,
            View::Known(by_node) | View::Stale(by_node) => by_node,
        };
        let mut summary = NodeSummary { by_node: by_node.clone(), ..NodeSummary::default() };
        for offer in BTreeSet::from_iter(by_node.values()) {
            summary.add(offer);
        }
        Self::Known(Arc::new(summary))
    }
}

impl Nodes {
    /// From a list, for a caller that does not watch.
    pub fn of(nodes: &[Node]) -> Self {
        let none = BTreeMap::new();
        let entry = |node: &Node| {
            let status = node.status.as_ref();
            let capacity = status.and_then(|it| it.capacity.as_ref()).unwrap_or(&none);
            let allocatable = status.and_then(|it| it.allocatable.as_ref()).unwrap_or(&none);
            let name = node.metadata.name.clone().unwrap_or_default();
            (name, NodeOffer::new(&node.metadata, capacity, allocatable))
        };
        View::from_iter(nodes.iter().map(entry)).into()
    }

    pub fn summary(&self) -> Option<&NodeSummary> {
        if let Self::Known(summary) = self { Some(summary) } else { None }
    }
}

impl NodeSummary {
    fn add(&mut self, offer: &NodeOffer) {
        let mut indexes = BTreeMap::<Vendor, BTreeSet<u32>>::new();
        for ListedResource { name, count, is_allocatable } in &offer.resources {
            let most = self.largest.entry(name.clone()).or_default();
            *most = u32::max(*most, *count);
            if *is_allocatable {
                self.allocatable.insert(name.clone());
            }
            let Some(vendor) = Vendor::of_resource(name) else { continue };
            self.vendors.extend([(vendor, Sighting::Listed)]);
            if let Some(Ok(index)) =
                resource::device_index(vendor.profile().base, name).map(str::parse)
            {
                indexes.entry(vendor).or_default().insert(index);
            }
        }
        for (vendor, set) in indexes {
            self.indexes.entry(vendor).or_default().insert(set);
        }
        let injection: Option<InjectionReport> =
            offer.injection.as_ref().and_then(|text| serde_json::from_str(text).ok());
        if let Some(report) = &injection {
            let sized = report.device_mib.keys().chain(report.dynamic_mib.keys()).copied();
            let served = sized.chain(report.nvidia_names.map(|_| Vendor::Nvidia));
            self.vendors.extend(served.map(|vendor| (vendor, Sighting::Served)));
            for (vendor, sizes) in &report.dynamic_mib {
                for size in sizes {
                    let reserved = report.reserved_mib.get(vendor).and_then(|it| it.get(size));
                    self.vendors.add_size(*vendor, *size, reserved.copied().unwrap_or(0));
                }
            }
        }
        self.kinds.push(NodeKind { offer: offer.clone(), injection });
    }
}

impl NodeOffer {
    /// We read the capacity too, because it counts unhealthy devices. A plugin that has left shows 0.
    pub fn new(
        metadata: &ObjectMeta,
        capacity: &BTreeMap<String, Quantity>,
        allocatable: &BTreeMap<String, Quantity>,
    ) -> Self {
        let annotations = metadata.annotations.as_ref();
        let injection = annotations.and_then(|all| all.get(INJECTION)).map(Interned::from_ref);
        // HAMi's plugin fails every pod that its own scheduler did not send.
        let mut keys = annotations.into_iter().flat_map(BTreeMap::keys);
        let is_hamis = injection.is_none()
            && keys.any(|key| key.starts_with("hami.io/node-") && key.contains("register"));

        let count_in = |amounts: &BTreeMap<String, Quantity>, name: &str| {
            amounts.get(name).and_then(|amount| quantity::parse(&amount.0)).unwrap_or(0.0) as u32
        };
        let listed = |name: &String| ListedResource {
            name: name.clone(),
            count: count_in(capacity, name).max(count_in(allocatable, name)),
            is_allocatable: !is_hamis && count_in(allocatable, name) > 0,
        };
        let names = capacity.keys().chain(allocatable.keys()).filter(|name| name.contains('/'));
        let resources = BTreeSet::from_iter(names).into_iter().map(listed);
        Self { resources: resources.filter(|resource| resource.count > 0).collect(), injection }
    }

    pub fn lists(&self, name: &str) -> bool {
        self.resources.iter().any(|resource| resource.name == name)
    }
}

impl NodeKind {
    pub(crate) fn offers(&self, resource: &str) -> bool {
        self.offer.lists(resource)
    }
}
