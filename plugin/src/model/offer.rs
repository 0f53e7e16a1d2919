//! What a device offers: shards to the kubelet, or its capacity to DRA, but never both.

use serde::{Deserialize, Serialize};
use shardgate_core::config::Allocation;

use super::quota::Quota;
use super::shard::Shard;

/// The parameters let the ledger and the plan add what they know to each shard, or to the capacity.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Offer<S = Shard, C = CapacityTerms> {
    Shards(Vec<S>),
    Capacity(C),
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
    pub(crate) const NOTHING: Self = Self::Shards(Vec::new());

    pub(crate) fn shards(&self) -> &[S] {
        match self {
            Self::Shards(shards) => shards,
            Self::Capacity(_) => &[],
        }
    }

    pub(crate) fn capacity(&self) -> Option<&C> {
        match self {
            Self::Shards(_) => None,
            Self::Capacity(capacity) => Some(capacity),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        matches!(self, Self::Shards(shards) if shards.is_empty())
    }
}

impl Offer {
    /// Absent if nothing is offered.
    pub(crate) fn allocation(&self) -> Option<Allocation> {
        match self {
            Self::Shards(shards) => Some(shards.first()?.terms.policy.allocation),
            Self::Capacity(terms) => Some(terms.allocation),
        }
    }
}
