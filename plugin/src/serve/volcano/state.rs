//! What Allocate and the heartbeat share.

use std::collections::VecDeque;
use std::path::PathBuf;

use tokio::sync::Mutex;

use crate::model::{ShardKind, Vnpu};
use crate::observe::cluster::NodeAccess;
use crate::observe::host::Host;
use crate::plan::{PlannedDevice, PlannedShard};

pub(crate) struct Volcano {
    pub(super) access: Option<NodeAccess>,
    pub(super) host: Host,
    /// It has a directory for each pod, named by the pod's UID.
    pub(super) directory: PathBuf,
    /// The UIDs of the latest pods that we answered for. Their status may not show it yet.
    pub(super) served: Mutex<VecDeque<String>>,
}

impl Volcano {
    pub(crate) fn new(access: Option<NodeAccess>, host: Host, directory: PathBuf) -> Self {
        Self { access, host, directory, served: Mutex::default() }
    }
}

/// The first shard of a chip in `scheduled` mode, and how the chip is sliced.
pub(super) fn scheduled_shard(chip: &PlannedDevice) -> Option<(&PlannedShard, &Vnpu)> {
    chip.offer.shards.iter().find_map(|listed| match &listed.shard.terms.kind {
        ShardKind::Scheduled(terms) => Some((listed, terms)),
        _ => None,
    })
}
