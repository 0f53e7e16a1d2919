//! What the Nodes offer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use shardgate_core::node::{INJECTION, InjectionReport};
use shardgate_core::text::Interned;
use shardgate_core::vendor::Vendor;
use shardgate_core::view::View;
use shardgate_core::{quantity, resource};
use shardgate_planner::objects;

use super::{SeenVendors, Sighting};

#[derive(Clone, Debug)]
pub enum Nodes {
    NoCluster,
    Pending,
    Forbidden,
    Known(Arc<NodeSummary>),
}

/// It is rebuilt when a Node changes, so that only a pod which fits nowhere makes a review walk them all.
#[derive(Debug, Default)]
pub struct NodeSummary {
    pub by_node: Arc<BTreeMap<String, NodeOffer>>,
    /// The vendors whose devices some Node has now.
    pub vendors: SeenVendors,
    /// The resources that some node lists.
    pub(crate) listed: BTreeSet<String>,
    /// The resources of which some shard is healthy.
    pub(crate) allocatable: BTreeSet<String>,
    /// The different sets of per-device indexes that nodes have.
    pub(crate) indexes: BTreeMap<Vendor, BTreeSet<BTreeSet<u32>>>,
    /// Nodes that are alike share one entry, so even a large cluster has few.
    pub(crate) kinds: Vec<NodeKind>,
    /// False while the plugin of a node with `dynamic` devices has yet to list them.
    pub(crate) are_devices_reported: bool,
    /// Whether HAMi's plugin serves some node.
    pub(crate) has_hami: bool,
}

/// What we keep of each Node.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeOffer {
    listing: Listing,
    /// What decides whether a pod could fit. Absent for a node that no plugin serves.
    vacant: Option<Arc<objects::Node>>,
}

/// The part that many Nodes have in common.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Listing {
    resources: Vec<ListedResource>,
    /// The annotation [`INJECTION`]. It stays unparsed, because nodes that are alike share the text.
    injection: Option<Interned>,
    has_dynamic_devices: bool,
    is_hamis: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ListedResource {
    name: String,
    is_allocatable: bool,
}

#[derive(Debug)]
pub(crate) struct NodeKind {
    offer: Listing,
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
        let mut summary = NodeSummary {
            by_node: by_node.clone(),
            are_devices_reported: true,
            ..NodeSummary::default()
        };
        for offer in BTreeSet::from_iter(by_node.values().map(|offer| &offer.listing)) {
            summary.add(offer);
        }
        Self::Known(Arc::new(summary))
    }
}

impl Nodes {
    /// From a list, for a caller that does not watch.
    pub fn of(nodes: &[Node]) -> Self {
        let entry =
            |node: &Node| (node.metadata.name.clone().unwrap_or_default(), node.clone().into());
        View::from_iter(nodes.iter().map(entry)).into()
    }

    pub fn summary(&self) -> Option<&NodeSummary> {
        if let Self::Known(summary) = self { Some(summary) } else { None }
    }
}

impl NodeSummary {
    pub(crate) fn vacant(&self) -> impl Iterator<Item = &objects::Node> + Clone {
        self.by_node.values().filter_map(|offer| offer.vacant.as_deref())
    }

    fn add(&mut self, offer: &Listing) {
        self.has_hami |= offer.is_hamis;
        let mut indexes = BTreeMap::<Vendor, BTreeSet<u32>>::new();
        for ListedResource { name, is_allocatable } in &offer.resources {
            self.listed.insert(name.clone());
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
            self.are_devices_reported &= report.dynamic_mib.is_empty() || offer.has_dynamic_devices;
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

impl From<Node> for NodeOffer {
    /// We read the capacity too, because it counts unhealthy devices. A plugin that has left shows 0.
    fn from(node: Node) -> Self {
        let annotations = node.metadata.annotations.as_ref();
        let injection = annotations.and_then(|all| all.get(INJECTION)).map(Interned::from_ref);
        // HAMi's plugin fails every pod that its own scheduler did not send.
        let mut keys = annotations.into_iter().flat_map(BTreeMap::keys);
        let is_hamis = injection.is_none()
            && keys.any(|key| key.starts_with("hami.io/node-") && key.contains("register"));

        let capacity = present(node.status.as_ref().and_then(|it| it.capacity.as_ref()));
        let allocatable = present(node.status.as_ref().and_then(|it| it.allocatable.as_ref()));
        let listed = |name: &&str| ListedResource {
            name: name.to_string(),
            is_allocatable: !is_hamis && allocatable.contains(name),
        };
        let resources = capacity.union(&allocatable).map(listed).collect();
        let vacant = objects::Node::from(node).vacant();
        let has_dynamic_devices = vacant.has_dynamic_devices();
        Self {
            listing: Listing { resources, injection, has_dynamic_devices, is_hamis },
            vacant: vacant.has_extended_resources().then(|| Arc::new(vacant)),
        }
    }
}

impl NodeOffer {
    pub fn lists(&self, name: &str) -> bool {
        self.listing.lists(name)
    }
}

impl Listing {
    fn lists(&self, name: &str) -> bool {
        self.resources.iter().any(|resource| resource.name == name)
    }
}

impl NodeKind {
    pub(crate) fn offers(&self, resource: &str) -> bool {
        self.offer.lists(resource)
    }
}

/// The extended resources whose amount is not 0.
fn present(amounts: Option<&BTreeMap<String, Quantity>>) -> BTreeSet<&str> {
    let extended = amounts.into_iter().flatten().filter(|(name, _)| name.contains('/'));
    let some = extended.filter(|(_, amount)| quantity::parse(&amount.0) >= Some(1.0));
    some.map(|(name, _)| name.as_str()).collect()
}
