//! What each device has listed, and how that follows its layout.
//!
//! An offer drains before the next is listed, so the holders of a device never add up to more than
//! the device. Only replicas may join others. A held ID that the ledger lacks is adopted by
//! `recovery`, or else holds its device as `foreign`.

mod foreign;
mod recovery;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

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
            listing.drain(key, layout.wanted(), conditions);
            if let Some(wanted) = layout.wanted() {
                listing.fill(wanted);
            }
            self.0.insert(key.clone(), LedgerEntry { device, listing });
        }
        for (key, entry) in &mut self.0 {
            if conditions.observed.is_complete && !present.contains_key(key) {
                entry.listing.abandon(key, conditions);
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
        self.0.values().flat_map(|entry| entry.listing.shards())
    }

    fn set(&mut self, device: &Device, listing: Listing) {
        self.0.insert(device.key(), LedgerEntry { device: device.clone(), listing });
    }
}

impl Listing {
    /// Whether some of it belongs to an earlier layout.
    pub(crate) fn is_draining(&self) -> bool {
        match self {
            Self::Shards(shards) => shards.iter().any(|it| it.stage != Stage::Active),
            Self::Capacity(capacity) => capacity.is_retired,
        }
    }

    /// Among how many the device is shared. Retired replicas would make each share look smaller
    /// than it is about to be.
    pub(crate) fn replicas(&self) -> u64 {
        let active = self.shards().iter().filter(|it| it.stage == Stage::Active).count();
        (if active > 0 { active } else { self.shards().len() }) as u64
    }

    /// Moves what is not wanted one step on its way out. Without `wanted`, what is active stays.
    fn drain(&mut self, device: &str, wanted: Option<&Offer>, conditions: &Conditions<'_>) {
        let is_claimed = conditions.observed.dra.devices_in_use.contains(device);
        match self {
            Self::Shards(shards) => drain_shards(shards, wanted.map(Offer::shards), conditions),
            Self::Capacity(listed) => {
                // No claim has a particular share, so the number of holders can change at once.
                let terms = wanted.and_then(Offer::capacity);
                if terms.is_some_and(|terms| terms.whole == listed.terms.whole) {
                    listed.is_retired = false;
                } else if !listed.is_retired {
                    listed.is_retired = wanted.is_some();
                } else if conditions.has_settled(is_claimed, &mut listed.free_since) {
                    *self = Self::NOTHING;
                }
            }
        }
    }

    /// Lists as much of `wanted` as can be held beside what still drains.
    fn fill(&mut self, wanted: &Offer) {
        let active = |shard: &Shard| ListedShard::new(shard.clone(), Stage::Active);
        if !self.is_draining() {
            *self = match wanted {
                Offer::Shards(shards) => Self::Shards(shards.iter().map(active).collect()),
                Offer::Capacity(terms) => Self::Capacity(ListedCapacity::new(terms.clone(), false)),
            };
        } else if let (Self::Shards(listed), Offer::Shards(wanted)) = (self, wanted) {
            // Replicas differ only in their number, so one need not wait for another.
            let mut all = listed.iter().map(|it| &it.shard).chain(wanted);
            if all.all(|shard| shard.terms.kind == ShardKind::Replica) {
                let taken: HashSet<_> = listed.iter().map(|it| it.shard.id.clone()).collect();
                listed.extend(wanted.iter().filter(|it| !taken.contains(&it.id)).map(active));
            }
        }
    }

    /// No pod can start on a device that is gone, so it needs neither the taint nor time to settle.
    fn abandon(&mut self, device: &str, conditions: &Conditions<'_>) {
        let is_claimed = conditions.observed.dra.devices_in_use.contains(device);
        match self {
            Self::Shards(shards) => {
                shards.retain(|it| it.stage != Stage::Retired || conditions.is_held(&it.shard));
                shards.iter_mut().for_each(|listed| listed.stage = Stage::Retired);
            }
            Self::Capacity(listed) if listed.is_retired && !is_claimed => *self = Self::NOTHING,
            Self::Capacity(listed) => listed.is_retired = true,
        }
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
    fn new(terms: CapacityTerms, is_retired: bool) -> Self {
        Self { terms, is_retired, free_since: None }
    }
}
