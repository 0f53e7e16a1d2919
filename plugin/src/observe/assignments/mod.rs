//! Which shards are in use: those in the kubelet's checkpoint, unless their pod is known to be dead.

mod checkpoint;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Context as _;
use futures_util::FutureExt as _;
use shardgate_core::problem::{Code, Problem};
use shardgate_k8s::retry::{Backoff, LastError};
use tokio::task::JoinHandle;

use self::checkpoint::Record;
pub(crate) use self::checkpoint::known_resources;
use super::cluster::{Access, PodNames, pods};
use crate::model::Assignment;

#[derive(Default)]
pub(crate) struct Assignments {
    plugin_dir: PathBuf,
    access: Option<Access>,
    /// The UIDs of dead pods that the checkpoint still has.
    pub(crate) dead: BTreeSet<String>,
    /// Absent while the checkpoint cannot be read.
    record: Option<Record>,
    /// A list of pods that is under way. It gives the pods that turned out to be dead.
    listing: Option<JoinHandle<anyhow::Result<BTreeSet<String>>>>,
    next_list: Option<Instant>,
    /// Spaces out the lists that fail, or that find no pod dead.
    backoff: Backoff,
    read_error: LastError,
    list_error: LastError,
}

impl Assignments {
    pub(crate) fn new(plugin_dir: PathBuf, access: Option<Access>, dead: BTreeSet<String>) -> Self {
        Self { plugin_dir, access, dead, ..Self::default() }
    }

    /// Reads the checkpoint again.
    pub(crate) fn refresh(&mut self) {
        let finished = self.listing.take_if(|task| task.is_finished());
        if let Some(Ok(dead)) = finished.and_then(|task| task.now_or_never()) {
            self.list_error.news(&dead);
            let dead = dead.unwrap_or_default();
            if !dead.is_empty() {
                self.backoff.reset();
            }
            self.dead.extend(dead);
        }
        let record = checkpoint::read(&self.plugin_dir);
        self.read_error.news(&record);
        self.record = record.ok();
        if let Some(Record { assignments, .. }) = &mut self.record {
            self.dead.retain(|pod| assignments.iter().any(|it| it.pod == *pod));
            assignments.retain(|it| !self.dead.contains(&it.pod));
        }
    }

    /// The assignments of pods that may be alive. Absent while the checkpoint cannot be read.
    pub(crate) fn current(&self) -> Option<&[Assignment]> {
        self.record.as_ref().map(|record| record.assignments.as_slice())
    }

    /// The healthy IDs of each resource, from whichever plugin listed it last.
    pub(crate) fn registered(&self) -> &BTreeMap<String, Vec<String>> {
        static NONE: BTreeMap<String, Vec<String>> = BTreeMap::new();
        self.record.as_ref().map_or(&NONE, |record| &record.registered)
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = Problem> {
        let causes =
            [&self.read_error, &self.list_error].into_iter().filter_map(LastError::current);
        causes.map(|cause| {
            Problem::new(
                Code::Advice,
                format!("IDs count as held while their pods are unknown: {cause}"),
                "check the plugin's access to the kubelet and the API server",
            )
        })
    }

    /// Asks in the background whether these pods still exist, unless the watch shows them all.
    /// They were in the checkpoint before the list is made, so one that the list lacks is dead,
    /// and not merely new.
    pub(crate) fn check_pods(&mut self, mut pods: BTreeSet<String>, watched: &PodNames) {
        pods.retain(|uid| !watched.is_seen_live(uid));
        if pods.is_empty() {
            self.list_error = LastError::default();
            self.backoff.reset();
            self.next_list = None;
        } else if self.listing.is_none() && self.next_list.is_none_or(|due| due <= Instant::now()) {
            let access = self.access.clone();
            self.next_list = Some(Instant::now() + self.backoff.next_pause());
            self.listing = Some(tokio::spawn(async move {
                let access = access.context(
                    "there is no API access, which they need to be freed; see --node-name",
                )?;
                for pod in pods::live(&access).await? {
                    pods::uids(&pod.metadata).for_each(|uid| _ = pods.remove(uid));
                }
                Ok(pods)
            }));
        }
    }
}
