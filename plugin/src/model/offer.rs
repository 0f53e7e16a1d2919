//! What a device offers: shards to the kubelet and, if it is `dynamic`, its capacity to DRA.

use serde::{Deserialize, Serialize};
use shardgate_core::config::Allocation;

use super::quota::Quota;
use super::shard::Shard;

/// The parameters let the ledger and the plan add what they know to each shard, or to the capacity.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Offer<S = Shard, C = CapacityTerms> {
    pub(crate) shards: Vec<S>,
    /// Beside this, the only shard is the whole device. Claims and that shard take turns.
    pub(crate) capacity: Option<C>,
}

/// What claims may take of a device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CapacityTerms {
    /// How many claims may share it.
    pub(crate) holders: u16,
    /// The quota of all of it. Absent if it cannot be sliced, so that one claim takes it whole.
    pub(crate) whole: Option<Quota>,
    pub(crate) allocation: Allocation,
}

impl<S, C> Offer<S, C> {
    pub(crate) const NOTHING: Self = Self { shards: Vec::new(), capacity: None };

    pub(crate) fn of_shards(shards: Vec<S>) -> Self {
        Self { shards, capacity: None }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shards.is_empty() && self.capacity.is_none()
    }
}

impl Offer {
    /// Absent if nothing is offered.
    pub(crate) fn allocation(&self) -> Option<Allocation> {
        match &self.capacity {
            Some(terms) => Some(terms.allocation),
            None => Some(self.shards.first()?.terms.policy.allocation),
        }
    }
}
