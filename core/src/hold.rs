//! What the planner and the plugins tell each other about holds.
//!
//! A hold keeps a device's free room for one waiting pod. The planner writes it on the Node, the
//! plugin publishes it as two attributes of the device, and a selector in every claim of ours reads
//! those.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text::Interned;

/// On a Node: its [`NodeHolds`], as JSON.
pub const HOLDS: &str = "shardgate.dev/holds";
/// The plugin ignores holds whose version has not changed for this long.
pub const LIFETIME: Duration = Duration::from_secs(60);
/// An attribute has room for 64 characters, which limits the keys on one device.
pub const KEY_DIGITS: usize = 12;
pub const MAX_KEYS: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeHolds {
    /// Every write raises it. The plugin confirms it on each held device.
    pub version: u64,
    pub holds: Vec<Hold>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hold {
    /// The waiting pod's UID and priority.
    pub pod: Interned,
    pub priority: i32,
    pub devices: Vec<Interned>,
    /// A claim gets these devices only with at least this priority, or with this key.
    pub min_priority: i32,
    /// A pod that waits for whole devices has none.
    pub key: Option<String>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Purpose {
    /// The room is free, or soon will be.
    Placement,
    /// Victims must leave first.
    Eviction,
    /// Pods that came after it must end first. They get until this Unix time.
    Turn { until: u64 },
}

/// All holds on one device, as its attributes say them.
#[derive(Clone, Debug, PartialEq)]
pub struct HoldAttributes {
    pub min_priority: i64,
    pub held_for: String,
}

impl NodeHolds {
    /// Absent if the device is not held.
    pub fn attributes_of(&self, device: &Interned) -> Option<HoldAttributes> {
        let holds = self.holds.iter().filter(|hold| hold.devices.contains(device));
        let keys = BTreeSet::from_iter(holds.clone().filter_map(|hold| hold.key.as_deref()));
        Some(HoldAttributes {
            min_priority: holds.map(|hold| hold.min_priority).max()?.into(),
            held_for: Vec::from_iter(keys).join(","),
        })
    }
}
