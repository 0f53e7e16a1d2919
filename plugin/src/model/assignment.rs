//! A shard that the kubelet gave to a container.

use super::shard::{Shard, ShardKind};

#[derive(Clone, Debug, Default)]
pub(crate) struct Assignment {
    /// The pod's UID.
    pub(crate) pod: String,
    pub(crate) container: String,
    pub(crate) resource: String,
    pub(crate) id: String,
}

impl Assignment {
    pub(crate) fn holds(&self, shard: &Shard) -> bool {
        // Volcano ignores IDs when it picks a chip, so the holder of any ID may be on this one.
        let is_any_id = matches!(shard.terms.kind, ShardKind::Scheduled(_));
        self.resource == shard.terms.resource && (is_any_id || self.id == shard.id)
    }
}
