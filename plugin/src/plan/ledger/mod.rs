//! What each device has listed, and how that follows its layout.
//!
//! An offer drains before the next is listed, so the holders of a device never add up to more than
//! the device. Only replicas may join others. A held ID that the ledger lacks is adopted by
//! `recovery`, or else holds its device as `foreign`. A `dynamic` device lists both an ID and a
//! capacity, and its `custody` says which of them can be had.

mod custody;
mod foreign;
mod recovery;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::custody::{Custody, IdHolder};
pub(crate) use self::foreign::{ForeignHolds, StoredHolders};
pub(super) use self::recovery::{adopt_claimed_devices, adopt_held_ids};
use self::stored::StoredEntry;
use crate::model::{CapacityTerms, Device, Layout, Offer, Shard, ShardKind, Stage};
use crate::observe::Observed;
use crate::store::Stored;

/// By [`Device::key`]. It is stored, because pods keep their shards while the plugin restarts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger(BTreeMap<String, LedgerEntry>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredEntry", into = "StoredEntry")]
struct LedgerEntry {
    device: Device,
    listing: Listing,
}

pub(crate) type Listing = Offer<ListedShard, ListedCapacity>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ListedShard {
    #[serde(flatten)]
    pub(crate) shard: Shard,
    pub(crate) stage: Stage,
    #[serde(skip)]
    free_since: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ListedCapacity {
    #[serde(flatten)]
    pub(crate) terms: CapacityTerms,
    /// Capacity retires without the taint, because the kubelet never fails a pod over a claim.
    pub(crate) is_retired: bool,
    #[serde(default = "Custody::without_reservation")]
    pub(crate) custody: Custody,
    #[serde(skip)]
    free_since: Option<Duration>,
}

/// What decides whether a shard may leave or join now.
pub(crate) struct Conditions<'a> {
    pub(crate) observed: &'a Observed,
    /// That of the configuration which this plan uses.
    pub(crate) settle_period: Duration,
}

impl Conditions<'_> {
    /// While the checkpoint cannot be read, every shard counts as held.
    fn is_held(&self, shard: &Shard) -> bool {
        self.observed.checkpoint.is_none()
            || self.observed.assignments().iter().any(|it| it.holds(shard))
    }

    /// Whether something that is retired has been free for the settle period.
    fn has_settled(&self, is_held: bool, free_since: &mut Option<Duration>) -> bool {
        if is_held {
            *free_since = None;
            return false;
        }
        let now = self.observed.now;
        now - *free_since.get_or_insert(now) >= self.settle_period
    }
}

impl Stored for Ledger {
    const FILE: &str = "ledger.json";
}

impl Ledger {
    /// Moves each device one step towards its layout.
    pub(crate) fn advance(&mut self, layouts: &[Layout], conditions: &Conditions<'_>) {
        let present: BTreeMap<_, _> = layouts.iter().map(|it| (it.device.key(), it)).collect();
        for (key, layout) in &present {
            let device = Device { fault: None, fault_id: None, ..layout.device.clone() };
            let mut listing = self.0.remove(key).map_or(Offer::NOTHING, |entry| entry.listing);
            listing.drain(&device, layout.wanted(), conditions);
            if let Some(wanted) = layout.wanted() {
                listing.fill(wanted);
            }
            let holder = listing.id_holder(conditions.observed);
            if let Some(capacity) = &mut listing.capacity {
                capacity.custody.advance(&device, holder, conditions);
            }
            self.0.insert(key.clone(), LedgerEntry { device, listing });
        }
        for (key, entry) in &mut self.0 {
            if conditions.observed.is_complete && !present.contains_key(key) {
                entry.listing.abandon(&entry.device, conditions);
            }
        }
        self.0.retain(|_, entry| !entry.listing.is_empty());
    }

    pub(crate) fn listing(&self, device: &Device) -> &Listing {
        static NOTHING: Listing = Offer::NOTHING;
        self.0.get(&device.key()).map_or(&NOTHING, |entry| &entry.listing)
    }

    pub(crate) fn devices(&self) -> impl Iterator<Item = &Device> {
        self.0.values().map(|entry| &entry.device)
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = &ListedShard> {
        self.0.values().flat_map(|entry| &entry.listing.shards)
    }

    fn set(&mut self, device: &Device, listing: Listing) {
        self.0.insert(device.key(), LedgerEntry { device: device.clone(), listing });
    }
}

impl Listing {
    /// Whether some of it belongs to an earlier layout.
    pub(crate) fn is_draining(&self) -> bool {
        self.shards.iter().any(|listed| listed.stage != Stage::Active)
            || self.capacity.as_ref().is_some_and(|capacity| capacity.is_retired)
    }

    /// Among how many the device is shared. Retired replicas would make each share look smaller
    /// than it is about to be.
    pub(crate) fn replicas(&self) -> u64 {
        let active = self.shards.iter().filter(|it| it.stage == Stage::Active).count();
        (if active > 0 { active } else { self.shards.len() }) as u64
    }

    /// Only a `dynamic` device has one.
    pub(crate) fn id_holder<'a>(&self, observed: &'a Observed) -> IdHolder<'a> {
        let Some(capacity) = &self.capacity else { return IdHolder::Nobody };
        capacity.custody.holder(self.shards.first().map(|listed| &listed.shard), observed)
    }

    /// Moves what is not wanted one step on its way out. Without `wanted`, what is active stays.
    fn drain(&mut self, device: &Device, wanted: Option<&Offer>, conditions: &Conditions<'_>) {
        drain_shards(&mut self.shards, wanted.map(|offer| &offer.shards[..]), conditions);
        let Some(listed) = &mut self.capacity else { return };
        // No claim has a particular share, so the number of holders can change at once.
        let terms = wanted.and_then(|offer| offer.capacity.as_ref());
        if terms.is_some_and(|terms| terms.whole == listed.terms.whole) {
            listed.is_retired = false;
            listed.free_since = None;
        } else if listed.is_retired || wanted.is_some() {
            let is_in_use = conditions.observed.dra.is_in_use(device);
            let is_idle = !is_in_use && !listed.custody.is_reserved();
            if is_idle || conditions.has_settled(is_in_use, &mut listed.free_since) {
                self.capacity = None;
            } else {
                listed.is_retired = true;
            }
        }
    }

    /// Lists as much of `wanted` as can be held beside what still drains.
    fn fill(&mut self, wanted: &Offer) {
        let active = |shard: &Shard| ListedShard::new(shard.clone(), Stage::Active);
        if !self.is_draining() {
            let custody = self.capacity.take().map_or_else(Custody::unreserved, |it| it.custody);
            self.capacity = wanted.capacity.clone().map(|it| ListedCapacity::new(it, custody));
            self.shards = wanted.shards.iter().map(active).collect();
        } else if self.capacity.is_none() {
            // Replicas differ only in their number, so one need not wait for another.
            let mut all = self.shards.iter().map(|it| &it.shard).chain(&wanted.shards);
            if all.all(|shard| shard.terms.kind == ShardKind::Replica) {
                let taken: HashSet<_> = self.shards.iter().map(|it| it.shard.id.clone()).collect();
                let new = wanted.shards.iter().filter(|shard| !taken.contains(&shard.id));
                self.shards.extend(new.map(active));
            }
        }
    }

    /// No pod can start on a device that is gone, so it needs neither the taint nor time to settle.
    fn abandon(&mut self, device: &Device, conditions: &Conditions<'_>) {
        self.shards.retain(|it| it.stage != Stage::Retired || conditions.is_held(&it.shard));
        self.shards.iter_mut().for_each(|listed| listed.stage = Stage::Retired);
        let is_in_use = conditions.observed.dra.is_in_use(device);
        self.capacity.take_if(|listed| listed.is_retired && !is_in_use);
        self.capacity.iter_mut().for_each(|listed| listed.is_retired = true);
    }
}

fn drain_shards(
    listed: &mut Vec<ListedShard>,
    wanted: Option<&[Shard]>,
    conditions: &Conditions<'_>,
) {
    let by_key: HashMap<_, _> = wanted.into_iter().flatten().map(|it| (it.key(), it)).collect();
    listed.retain_mut(|entry| {
        // A whole device and its first replica have the same ID, and may have the same resource.
        let same_id = by_key.get(&entry.shard.key()).copied();
        let successor = same_id.filter(|it| it.terms.kind.continues(&entry.shard.terms.kind));
        match (successor, entry.stage) {
            (Some(shard), _) => *entry = ListedShard::new(shard.clone(), Stage::Active),
            (None, Stage::Active) if wanted.is_none() => {}
            (None, Stage::Retired) => {
                let is_held = conditions.is_held(&entry.shard);
                return !conditions.has_settled(is_held, &mut entry.free_since);
            }
            (None, _) if conditions.observed.is_tainted => entry.stage = Stage::Retired,
            (None, _) => entry.stage = Stage::Leaving,
        }
        true
    });
}

impl ListedShard {
    fn new(shard: Shard, stage: Stage) -> Self {
        Self { shard, stage, free_since: None }
    }
}

impl ListedCapacity {
    fn new(terms: CapacityTerms, custody: Custody) -> Self {
        Self { terms, is_retired: false, custody, free_since: None }
    }
}
