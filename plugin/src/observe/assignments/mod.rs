//! Which shards are in use: those in the kubelet's checkpoint, unless their pod is known to be dead.

mod checkpoint;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Context as _;
use futures_util::FutureExt as _;
use shardgate_core::problem::Problem;
use shardgate_k8s::retry::{Backoff, LastError};
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::checkpoint::{Checkpoint, known_resources, read as read_checkpoint};
use super::cluster::{NodeAccess, pods};

#[derive(Default)]
pub(crate) struct Assignments {
    plugin_dir: PathBuf,
    /// The UIDs of dead pods that the checkpoint still has.
    pub(crate) dead: BTreeSet<String>,
    /// A list of pods that is under way. It gives the pods that turned out to be dead.
    listing: Option<AbortOnDropHandle<anyhow::Result<BTreeSet<String>>>>,
    next_list: Option<Instant>,
    /// Spaces out the lists that fail, or that find no pod dead.
    backoff: Backoff,
    read_error: LastError,
    list_error: LastError,
}

impl Assignments {
    pub(crate) fn new(plugin_dir: PathBuf, dead: BTreeSet<String>) -> Self {
        Self { plugin_dir, dead, ..Self::default() }
    }

    /// The checkpoint without its dead pods. Absent while it cannot be read.
    pub(super) fn read(&mut self) -> Option<Checkpoint> {
        let finished = self.listing.take_if(|task| task.is_finished());
        if let Some(Ok(dead)) = finished.and_then(|task| task.now_or_never()) {
            self.list_error.news(&dead);
            let dead = dead.unwrap_or_default();
            if !dead.is_empty() {
                self.backoff.reset();
            }
            self.dead.extend(dead);
        }
        let checkpoint = checkpoint::read(&self.plugin_dir);
        self.read_error.news(&checkpoint);
        let mut checkpoint = checkpoint.ok()?;
        self.dead.retain(|pod| checkpoint.assignments.iter().any(|it| it.pod == *pod));
        checkpoint.assignments.retain(|it| !self.dead.contains(&it.pod));
        Some(checkpoint)
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = Problem> {
        let causes =
            [&self.read_error, &self.list_error].into_iter().filter_map(LastError::current);
        causes.map(|cause| {
            Problem::advice(
                format!("IDs count as held while their pods are unknown: {cause}"),
                "check the plugin's access to the kubelet and the API server",
            )
        })
    }

    /// Asks in the background whether these pods still exist, unless the watch shows them all.
    /// They were in the checkpoint before the list is made, so one that the list lacks is dead,
    /// and not merely new.
    pub(crate) fn check_pods(&mut self, mut pods: BTreeSet<String>, access: Option<&NodeAccess>) {
        pods.retain(|uid| !access.is_some_and(|access| access.is_seen_live(uid)));
        if pods.is_empty() {
            self.list_error = LastError::default();
            self.backoff.reset();
            self.next_list = None;
        } else if self.listing.is_none() && self.next_list.is_none_or(|due| due <= Instant::now()) {
            let access = access.cloned();
            self.next_list = Some(Instant::now() + self.backoff.next_pause());
            let task = tokio::spawn(async move {
                let access = access.context(
                    "there is no API access, which they need to be freed; see --node-name",
                )?;
                for pod in pods::live(&access).await? {
                    pods::uids(&pod.metadata).for_each(|uid| _ = pods.remove(uid));
                }
                Ok(pods)
            });
            self.listing = Some(AbortOnDropHandle::new(task));
        }
    }
}
