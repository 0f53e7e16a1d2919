//! Keeps a waiting percentage open to the sizes of device that join the cluster.
//!
//! A claim has no percentages, so admission lists an amount for each size that it knows.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::time::Duration;

use shardgate_core::resource::MEMORY_COUNTER;
use shardgate_core::vendor::Vendor;

use crate::objects::{Node, Pod};
use crate::stuck::Impasse;
use crate::timers::{Condition, Timers};
use crate::{Action, Snapshot};

/// Admission's own view of the nodes must have the new size too.
const DELAY: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(300);

/// Replaces an unallocated claim with one that also takes these sizes of device.
#[derive(Clone, Debug, PartialEq)]
pub struct Widening {
    /// Its namespace and name.
    pub claim: String,
    pub sizes: Vec<u64>,
    /// Whether a budget of memory has charged the pod for the claim as it is.
    pub is_charged: bool,
}

/// The nodes that have devices of each size which can be sliced.
type NodesBySize<'a> = BTreeMap<(Vendor, u64), Vec<&'a Node>>;

/// A pod also counts as `stuck`, which has an effect only if its claim is still narrow much later.
pub(crate) fn widen<'a>(
    snapshot: &'a Snapshot,
    waiting: &[&'a Pod],
    timers: &mut Timers,
    stuck: &mut Vec<(&'a Pod, Impasse)>,
) -> Vec<Action> {
    let nodes_by_size = LazyCell::new(|| nodes_by_size(snapshot));
    let mut actions = Vec::new();
    for pod in waiting {
        let Some(unscheduled) = &pod.unscheduled else { continue };
        let mut impasse = None;
        for key in &pod.claims {
            let demand = snapshot.claims.get(key).and_then(|claim| claim.demand.as_ref());
            let Some((vendor, listed)) = demand.and_then(|it| it.percentage_sizes()) else {
                continue;
            };
            let is_open = |size: &u64| {
                let mut nodes = nodes_by_size.get(&(vendor, *size)).into_iter().flatten();
                nodes.any(|node| unscheduled.constraints.admit(node))
            };
            let all = nodes_by_size.keys().filter(|(of, _)| *of == vendor).map(|(_, size)| *size);
            let sizes = Vec::from_iter(all.filter(|size| !listed.contains(size) && is_open(size)));
            if sizes.is_empty() {
                continue;
            }
            let has_others = listed.iter().any(|size| nodes_by_size.contains_key(&(vendor, *size)));
            impasse = Some(if has_others { Impasse::SizeMissing } else { Impasse::SizesGone });
            // Kubernetes 1.34 would lose track of the pod's other claims.
            if pod.claims.len() == 1 && timers.recurs(Condition::Narrow(key.clone()), DELAY, RETRY)
            {
                let is_charged = pod.requests.get(MEMORY_COUNTER) > 0;
                actions.push(Action::Widen(Widening { claim: key.clone(), sizes, is_charged }));
            }
        }
        stuck.extend(impasse.map(|impasse| (*pod, impasse)));
    }
    actions
}

fn nodes_by_size(snapshot: &Snapshot) -> NodesBySize<'_> {
    let mut found = NodesBySize::new();
    for (_, node) in snapshot.nodes.iter() {
        for device in node.devices.iter().filter(|device| device.slices.is_some()) {
            let nodes = found.entry((device.vendor, device.memory_mib)).or_default();
            if nodes.last().is_none_or(|last| last.name != node.name) {
                nodes.push(node);
            }
        }
    }
    found
}
