//! A device's entry in `ledger.json`, as any release has written it.

use serde::{Deserialize, Serialize};
use shardgate_core::config::Policy;

use super::{LedgerEntry, ListedCapacity, ListedShard};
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
            stored.capacity = Some(ListedCapacity::new(terms, stage != Stage::Active));
        }
        let listing = stored.capacity.map_or(Offer::Shards(stored.shards), Offer::Capacity);
        Self { device: stored.device, listing }
    }
}

impl From<LedgerEntry> for StoredEntry {
    fn from(LedgerEntry { device, listing }: LedgerEntry) -> Self {
        let capacity = listing.capacity().cloned();
        Self { device, shards: listing.shards().to_vec(), capacity, dynamic: Vec::new() }
    }
}
