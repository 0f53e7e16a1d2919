//! A device's entry in `ledger.json`, as any release has written it.

use serde::{Deserialize, Serialize};
use shardgate_core::config::Policy;

use super::{Custody, LedgerEntry, ListedCapacity, ListedShard};
use crate::model::{CapacityTerms, Device, Offer, Quota, Stage};

#[derive(Serialize, Deserialize)]
pub(super) struct StoredEntry {
    device: Device,
    #[serde(rename = "shares")]
    shards: Vec<ListedShard>,
    #[serde(skip_serializing_if = "Option::is_none")]
    capacity: Option<ListedCapacity>,
    /// 0.2.0 stored a capacity as one of these for each holder.
    #[serde(default, skip_serializing)]
    dynamic: Vec<DynamicShard>,
}

#[derive(Deserialize)]
struct DynamicShard {
    cut: DynamicCut,
    policy: Policy,
    stage: Stage,
}

#[derive(Deserialize)]
struct DynamicCut {
    dynamic: Option<Quota>,
}

impl From<StoredEntry> for LedgerEntry {
    fn from(mut stored: StoredEntry) -> Self {
        let holders = u16::try_from(stored.dynamic.len()).unwrap_or(u16::MAX);
        if let Some(DynamicShard { cut, policy, stage }) = stored.dynamic.pop() {
            let terms =
                CapacityTerms { holders, whole: cut.dynamic, allocation: policy.allocation };
            let capacity = ListedCapacity::new(terms, Custody::without_reservation());
            stored.capacity =
                Some(ListedCapacity { is_retired: stage != Stage::Active, ..capacity });
        }
        let listing = Offer { shards: stored.shards, capacity: stored.capacity };
        Self { device: stored.device, listing }
    }
}

impl From<LedgerEntry> for StoredEntry {
    fn from(LedgerEntry { device, listing }: LedgerEntry) -> Self {
        Self { device, shards: listing.shards, capacity: listing.capacity, dynamic: Vec::new() }
    }
}
