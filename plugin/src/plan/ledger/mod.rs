//! The shards that the kubelet has been told of, and how they follow the layouts.
//!
//! A device lists either part of one layout or only replicas, because new shards join only once
//! every listed one is wanted. The shards in use therefore never add up to more than the device.

mod foreign;
mod recovery;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::foreign::{ForeignHolds, StoredHolders};
pub(super) use self::recovery::{adopt_claimed_devices, adopt_held_ids};
use crate::model::{Assignment, Device, Layout, Shard, ShardKind, Stage};
use crate::store::Stored;

/// By [`Device::key`]. It is stored, because pods keep their shards while the plugin restarts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger(BTreeMap<String, Entry>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredEntry", into = "StoredEntry")]
struct Entry {
    device: Device,
    shards: Vec<Listed>,
}

/// 0.1.0 would discard the whole file over a kind of shard that it does not know.
#[derive(Serialize, Deserialize)]
struct StoredEntry {
    device: Device,
    shares: Vec<Listed>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    dynamic: Vec<Listed>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Listed {
    #[serde(flatten)]
    pub(crate) shard: Shard,
    pub(crate) stage: Stage,
    #[serde(skip)]
    free_since: Option<Duration>,
}

/// What decides whether a shard may leave or join now.
pub(crate) struct Conditions<'a> {
    /// Whether discovery has finished, so that a device without a layout is gone.
    pub(crate) is_complete: bool,
    /// Whether the taint has taken effect, so that no pod is on its way to this node.
    pub(crate) is_tainted: bool,
    /// While they are unknown, every shard counts as held.
    pub(crate) assignments: Option<&'a [Assignment]>,
    /// The keys of the devices that claims have, or may be about to get.
    pub(crate) claimed: &'a BTreeSet<String>,
    pub(crate) settle_period: Duration,
    /// The time since the plugin started.
    pub(crate) now: Duration,
}

impl Conditions<'_> {
    fn is_held(&self, device: &str, shard: &Shard) -> bool {
        if shard.is_dynamic() {
            return self.claimed.contains(device);
        }
        self.assignments.is_none_or(|all| all.iter().any(|it| it.holds(shard)))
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
            let shards = self.0.remove(key).map(|entry| entry.shards).unwrap_or_default();
            let shards = follow(key, shards, layout.wanted(), conditions);
            self.0.insert(key.clone(), Entry { device, shards });
        }
        // No pod can start on a device that is gone, so its shards retire without the taint.
        for (key, entry) in
            self.0.iter_mut().filter(|it| conditions.is_complete && !present.contains_key(it.0))
        {
            entry
                .shards
                .retain(|it| it.stage != Stage::Retired || conditions.is_held(key, &it.shard));
            entry.shards.iter_mut().for_each(|listed| listed.stage = Stage::Retired);
        }
        self.0.retain(|_, entry| !entry.shards.is_empty());
    }

    /// Adds shards that pods already hold. They retire, unless the layout wants them.
    pub(super) fn adopt(&mut self, device: &Device, shards: Vec<Shard>) {
        for shard in shards {
            let new = || Entry { device: device.clone(), shards: Vec::new() };
            let listed = Listed { shard, stage: Stage::Retired, free_since: None };
            self.0.entry(device.key()).or_insert_with(new).shards.push(listed);
        }
    }

    pub(crate) fn listed(&self, device: &Device) -> &[Listed] {
        self.0.get(&device.key()).map_or(&[], |entry| &entry.shards)
    }

    pub(crate) fn devices(&self) -> impl Iterator<Item = &Device> {
        self.0.values().map(|entry| &entry.device)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Listed> {
        self.0.values().flat_map(|entry| &entry.shards)
    }
}

fn follow(
    device: &str,
    mut listed: Vec<Listed>,
    wanted: Option<&[Shard]>,
    conditions: &Conditions<'_>,
) -> Vec<Listed> {
    // No claim holds a particular shard of a dynamic device, so their number can change at once.
    if let Some(wanted @ [first, ..]) = wanted
        && first.is_dynamic()
        && listed.iter().all(|it| it.shard.terms.kind == first.terms.kind)
    {
        return wanted.iter().cloned().map(Listed::active).collect();
    }
    let by_key: Option<HashMap<_, _>> =
        wanted.map(|all| all.iter().map(|it| (it.key(), it)).collect());
    listed.retain_mut(|entry| {
        // A whole device and its first replica have the same ID, and may have the same resource.
        let is_same_kind = |wanted: &&&Shard| wanted.terms.kind.continues(&entry.shard.terms.kind);
        let still_wanted =
            by_key.as_ref().map(|all| all.get(&entry.shard.key()).filter(is_same_kind));
        match (still_wanted, entry.stage) {
            (Some(Some(&shard)), _) => *entry = Listed::active(shard.clone()),
            (None, Stage::Active) => {}
            (_, Stage::Active | Stage::Leaving) if conditions.is_tainted => {
                entry.stage = Stage::Retired
            }
            (_, Stage::Active | Stage::Leaving) => entry.stage = Stage::Leaving,
            (_, Stage::Retired) if conditions.is_held(device, &entry.shard) => {
                entry.free_since = None
            }
            (_, Stage::Retired) => {
                let free_for = conditions.now - *entry.free_since.get_or_insert(conditions.now);
                return free_for < conditions.settle_period;
            }
        }
        true
    });
    let Some(wanted) = wanted else { return listed };
    if listed.iter().all(|it| it.stage == Stage::Active) {
        return wanted.iter().cloned().map(Listed::active).collect();
    }
    // Replicas differ only in their number, so one need not wait for another.
    if listed.iter().map(|it| &it.shard).chain(wanted).all(|it| it.terms.kind == ShardKind::Replica)
    {
        let taken: HashSet<String> = listed.iter().map(|it| it.shard.id.clone()).collect();
        listed.extend(
            wanted.iter().filter(|it| !taken.contains(&it.id)).cloned().map(Listed::active),
        );
    }
    listed
}

impl From<StoredEntry> for Entry {
    fn from(StoredEntry { device, shares, dynamic }: StoredEntry) -> Self {
        Self { device, shards: [shares, dynamic].concat() }
    }
}

impl From<Entry> for StoredEntry {
    fn from(Entry { device, shards }: Entry) -> Self {
        let (dynamic, shares) = shards.into_iter().partition(|it| it.shard.is_dynamic());
        Self { device, shares, dynamic }
    }
}

impl Listed {
    /// Among how many a device is shared. Retired replicas would make each share look smaller than
    /// it is about to be.
    pub(crate) fn count_replicas(listed: &[Self]) -> u64 {
        let active = listed.iter().filter(|it| it.stage == Stage::Active).count();
        (if active > 0 { active } else { listed.len() }) as u64
    }

    fn active(shard: Shard) -> Self {
        Self { shard, stage: Stage::Active, free_since: None }
    }
}
