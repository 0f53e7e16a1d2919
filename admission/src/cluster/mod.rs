//! What admission knows about the cluster. The webhook fills this from watches, and the command
//! from lists.

mod limit_ranges;
mod nodes;
mod quotas;
mod vendors;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Toleration};
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use shardgate_core::problem::Problem;
use shardgate_core::vendor::Vendor;
use shardgate_core::view::View;

pub use self::limit_ranges::{LimitRanges, ResourceBound};
pub(crate) use self::nodes::NodeKind;
pub use self::nodes::{NodeOffer, NodeSummary, Nodes};
pub use self::quotas::{DeviceQuota, Quotas, UncoveredLimit};
pub use self::vendors::{SeenVendors, Sighting};

/// The memory of a device of which no node has told us.
pub(crate) const UNKNOWN_DEVICE_MIB: u64 = 81_920;

#[derive(Clone, Debug)]
pub struct Cluster {
    pub runtime_classes: View<ClassConstraints>,
    pub nodes: Nodes,
    pub limit_ranges: LimitRanges,
    pub quotas: Quotas,
    /// The vendors whose devices some Node once had.
    pub earlier_vendors: SeenVendors,
    /// Why requests cannot become claims.
    pub dra_problem: Option<Problem>,
}

/// What the API server adds to a pod of one RuntimeClass.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClassConstraints {
    pub node_selector: BTreeMap<String, String>,
    pub overhead: BTreeMap<String, String>,
    pub tolerations: Vec<Toleration>,
}

impl Cluster {
    /// A cluster that supports claims, and has no LimitRanges, no quotas and no past.
    pub fn new(runtime_classes: View<ClassConstraints>, nodes: Nodes) -> Self {
        let limit_ranges = LimitRanges::of(Vec::new());
        let quotas = Quotas::of(Vec::new());
        let earlier_vendors = SeenVendors::default();
        Self { runtime_classes, nodes, limit_ranges, quotas, earlier_vendors, dra_problem: None }
    }

    /// From lists, for a caller that does not watch.
    pub fn of(classes: Vec<RuntimeClass>, nodes: &[Node]) -> Self {
        let entry =
            |class: RuntimeClass| (class.metadata.name.clone().unwrap_or_default(), class.into());
        Self::new(classes.into_iter().map(entry).collect(), Nodes::of(nodes))
    }

    /// What slices can have of every device of this size.
    pub(crate) fn usable_mib(&self, vendor: Vendor, size: u64) -> u64 {
        let now = self.nodes.summary().and_then(|nodes| nodes.vendors.reserved_mib(vendor, size));
        size.saturating_sub(now.or(self.earlier_vendors.reserved_mib(vendor, size)).unwrap_or(0))
    }

    /// The vendors whose devices some Node has, or once had.
    pub(crate) fn vendors(&self) -> SeenVendors {
        let mut all = self.earlier_vendors.clone();
        all.extend(self.nodes.summary().into_iter().flat_map(|nodes| nodes.vendors.iter()));
        all
    }
}

impl From<RuntimeClass> for ClassConstraints {
    fn from(class: RuntimeClass) -> Self {
        let overhead = class.overhead.and_then(|overhead| overhead.pod_fixed).unwrap_or_default();
        let scheduling = class.scheduling.unwrap_or_default();
        Self {
            node_selector: scheduling.node_selector.unwrap_or_default(),
            tolerations: scheduling.tolerations.unwrap_or_default(),
            overhead: overhead.into_iter().map(|(name, amount)| (name, amount.0)).collect(),
        }
    }
}

fn namespaced_key(ObjectMeta { namespace, name, .. }: &ObjectMeta) -> String {
    format!("{}/{}", namespace.as_deref().unwrap_or_default(), name.as_deref().unwrap_or_default())
}
