//! Idle times beyond one container: by pod for the planner, and in a file for the next start.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Usage;
use crate::store::Stored;

/// Nothing is known of a longer gap between two instances of the plugin, so it ends all idle times.
const LONGEST_GAP: Duration = Duration::from_secs(300);

/// The idle containers. Times are in seconds since the Unix epoch.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct StoredIdleTimes {
    /// When this was true. It is rounded down to a minute, so that the file seldom changes.
    pub(super) at: u64,
    pub(super) containers: Vec<IdleContainer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct IdleContainer {
    pub(super) device: String,
    pub(super) pod: String,
    pub(super) container: String,
    pub(super) since: u64,
}

impl Stored for StoredIdleTimes {
    const FILE: &str = "idle.json";
}

impl StoredIdleTimes {
    pub(super) fn is_recent(&self, now: u64) -> bool {
        now.checked_sub(self.at).is_some_and(|gap| gap <= LONGEST_GAP.as_secs())
    }
}

/// For how long each pod has been idle in all of its containers and on all of its devices, by UID.
pub(crate) fn idle_pods(usage: &Usage) -> BTreeMap<String, Duration> {
    let mut least = BTreeMap::<&str, Option<u64>>::new();
    for row in usage.values().flat_map(|device| &device.containers) {
        let seconds = least.entry(&row.uid).or_insert(row.idle_seconds);
        // An unknown time is less than any other.
        *seconds = row.idle_seconds.min(*seconds);
    }
    let known =
        |(uid, seconds): (&str, Option<u64>)| Some((uid.to_owned(), Duration::from_secs(seconds?)));
    least.into_iter().filter_map(known).collect()
}
