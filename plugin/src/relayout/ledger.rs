//! The shards that the kubelet has been told of, and how they follow the layouts.
//!
//! A device lists either part of one layout or only replicas, because new shards join only once
//! every listed one is wanted. The shards in use therefore never add up to more than the device.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{Assignment, Device, Layout, Shard, ShardKind, Stage};
use crate::store::Stored;

/// By [`Device::key`]. It is stored, because pods keep their shards while the plugin restarts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger(BTreeMap<String, Entry>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Entry {
    device: Device,
    #[serde(rename = "shares")]
    shards: Vec<Listed>,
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
    pub(crate) settle_period: Duration,
    /// The time since the plugin started.
    pub(crate) now: Duration,
}

impl Conditions<'_> {
    fn is_held(&self, shard: &Shard) -> bool {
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
            let shards = follow(shards, layout.wanted(), conditions);
            self.0.insert(key.clone(), Entry { device, shards });
        }
        // No pod can start on a device that is gone, so its shards retire without the taint.
        for (_, entry) in
            self.0.iter_mut().filter(|it| conditions.is_complete && !present.contains_key(it.0))
        {
            entry.shards.retain(|it| it.stage != Stage::Retired || conditions.is_held(&it.shard));
            entry.shards.iter_mut().for_each(|listed| listed.stage = Stage::Retired);
        }
        self.0.retain(|_, entry| !entry.shards.is_empty());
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
    mut listed: Vec<Listed>,
    wanted: Option<&[Shard]>,
    conditions: &Conditions<'_>,
) -> Vec<Listed> {
    let by_key: Option<HashMap<_, _>> =
        wanted.map(|all| all.iter().map(|it| (it.key(), it)).collect());
    listed.retain_mut(|entry| {
        // A whole device and its first replica have the same ID, and may have the same resource.
        let is_same_kind = |wanted: &&&Shard| wanted.terms.kind == entry.shard.terms.kind;
        let still_wanted =
            by_key.as_ref().map(|all| all.get(&entry.shard.key()).filter(is_same_kind));
        match (still_wanted, entry.stage) {
            (Some(Some(&shard)), _) => *entry = Listed::active(shard.clone()),
            (None, Stage::Active) => {}
            (_, Stage::Active | Stage::Leaving) if conditions.is_tainted => {
                entry.stage = Stage::Retired
            }
            (_, Stage::Active | Stage::Leaving) => entry.stage = Stage::Leaving,
            (_, Stage::Retired) if conditions.is_held(&entry.shard) => entry.free_since = None,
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

impl Listed {
    fn active(shard: Shard) -> Self {
        Self { shard, stage: Stage::Active, free_since: None }
    }
}
