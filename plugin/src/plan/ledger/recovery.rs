//! Finds out what a held ID stands for when the ledger does not know it: the ledger was lost, or
//! NVIDIA's time-slicing gave the ID out, in a resource that is now ours.

use std::collections::BTreeMap;

use super::{Custody, Ledger, ListedCapacity, ListedShard};
use crate::model::{Assignment, CapacityTerms, Device, Layout, Offer, Shard, ShardKind, Stage};
use crate::observe::DraFacts;

/// Lists such IDs as retired, so that they count like those of any earlier layout.
///
/// `registered` has the IDs that the kubelet last saw in each resource.
pub(crate) fn adopt_held_ids(
    ledger: &mut Ledger,
    layouts: &[Layout],
    assignments: &[Assignment],
    registered: &BTreeMap<String, Vec<String>>,
) {
    for layout in layouts {
        let Offer { shards: listed, capacity: None } = ledger.listing(&layout.device) else {
            continue;
        };
        // A replica can join other replicas. Beside anything else, it counts as a foreign hold.
        if !listed.iter().all(|it| it.shard.terms.kind == ShardKind::Replica) {
            continue;
        }
        let is_listed = |held: &&Assignment| listed.iter().any(|it| held.holds(&it.shard));
        let prefix = format!("{}::", layout.device.name());
        let unknown = assignments.iter().filter(|it| it.id.starts_with(&prefix) && !is_listed(it));
        let mut shards = Vec::from_iter(
            unknown.filter_map(|held| identify(layout, held, assignments, registered)),
        );
        shards.retain(|shard| listed.is_empty() || shard.terms.kind == ShardKind::Replica);
        shards.retain(|shard| !layout.wanted().is_some_and(|it| it.shards.contains(shard)));
        shards.sort_by(|a, b| a.key().cmp(&b.key()));
        shards.dedup();
        if !shards.is_empty() {
            let retired = shards.into_iter().map(|shard| ListedShard::new(shard, Stage::Retired));
            let all = listed.iter().cloned().chain(retired).collect();
            ledger.set(&layout.device, Offer::of_shards(all));
        }
    }
}

/// Keeps a device that claims hold from another mode, even if the ledger has forgotten them.
pub(crate) fn adopt_claimed_devices(ledger: &mut Ledger, layouts: &[Layout], dra: &DraFacts) {
    for layout @ Layout { device, rule, .. } in layouts {
        let stays = layout.wanted().is_some_and(|offer| offer.capacity.is_some());
        if !stays && dra.claimed.contains(&device.key()) && ledger.listing(device).is_empty() {
            let terms =
                CapacityTerms { holders: 1, whole: None, allocation: rule.policy.allocation };
            let capacity = ListedCapacity::new(terms, Custody::without_reservation());
            let capacity = Some(ListedCapacity { is_retired: true, ..capacity });
            ledger.set(device, Offer { shards: Vec::new(), capacity });
        }
    }
}

/// Returns `None` outside the layout's own resources, where listing the ID would take the
/// resource from another plugin.
fn identify(
    layout: &Layout,
    held: &Assignment,
    assignments: &[Assignment],
    registered: &BTreeMap<String, Vec<String>>,
) -> Option<Shard> {
    let device = &layout.device;
    number(device, &held.id)?;
    let mut shards = layout.offer.iter().flat_map(|offer| &offer.shards);
    let terms = &shards.find(|it| it.terms.resource == held.resource)?.terms;
    if !matches!(terms.kind, ShardKind::Whole | ShardKind::Replica) {
        return None;
    }
    // A whole device and its first replica have the same ID. In doubt it is whole, which is safe.
    let same_resource = assignments.iter().filter(|it| it.resource == held.resource);
    let mut ids =
        same_resource.map(|it| &it.id).chain(registered.get(&held.resource).into_iter().flatten());
    // Only NVIDIA's time-slicing counts from 0, and then all of the resource is replicas.
    let is_replica =
        ids.any(|id| id.ends_with("::0") || number(device, id).is_some_and(|it| it != 1));
    let kind = if is_replica { ShardKind::Replica } else { ShardKind::Whole };
    Some(Shard::new(held.id.clone(), held.resource.clone(), kind, terms.policy))
}

/// The number of a whole device or a replica. The IDs of slices go on with a hash.
fn number(device: &Device, id: &str) -> Option<u16> {
    id.strip_prefix(&device.name())?.strip_prefix("::")?.parse().ok()
}
