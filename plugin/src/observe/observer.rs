//! Takes one look at the node for each pass of the reconciler.

use std::sync::Arc;
use std::time::Instant;

use shardgate_core::config::Config;
use shardgate_core::problem::Problem;

use super::assignments::Assignments;
use super::cluster::{HoldWatch, NodeAccess, ReservationWatch};
use super::discovery::{Health, Source};
use super::host::{Host, HostReader, find_device_files};
use super::observed::Observed;
use crate::model::NodeFacts;
use crate::store::{StateDir, StoredNode};

pub(crate) struct Observer {
    host: Host,
    host_reader: HostReader,
    pub(crate) source: Source,
    health: Health,
    pub(crate) assignments: Assignments,
    pub(crate) reservations: ReservationWatch,
    pub(crate) holds: HoldWatch,
    access: Option<NodeAccess>,
    /// The Node as it was last seen, perhaps by an earlier run.
    pub(crate) last_node: Option<NodeFacts>,
    started: Instant,
}

impl Observer {
    pub(crate) fn new(
        host_reader: HostReader,
        source: Source,
        assignments: Assignments,
        access: Option<NodeAccess>,
        store: &StateDir,
    ) -> Self {
        Self {
            host: host_reader.host().clone(),
            host_reader,
            source,
            health: store.load::<Health>().after_restart(),
            assignments,
            reservations: ReservationWatch::new(access.as_ref().map(|it| it.pods.clone())),
            holds: HoldWatch::new(access.as_ref().map(|it| it.facts.clone())),
            access,
            last_node: store.load::<StoredNode>().node,
            started: Instant::now(),
        }
    }

    /// What only the plugin's own tasks know is left at its default.
    pub(crate) fn observe(&mut self, config: &Arc<Config>, edited: &Arc<Config>) -> Observed {
        // The watch runs on another thread, so the whole pass uses one look at the Node. With a
        // second look, an uncordon in between would seem a lost cordon, and be written back.
        let seen_node = self.access.as_ref().and_then(NodeAccess::facts);
        if let Some(seen) = seen_node.clone() {
            let earlier = self.last_node.take().unwrap_or_default();
            self.last_node = Some(seen.keeping_cordons_of(&earlier));
        }
        let node = self.last_node.clone().unwrap_or_default();

        self.source.set_pace(config);
        let mut devices = find_device_files(&self.host, self.source.devices());
        self.health.judge_all(&mut devices, &self.source.evidence(&self.host, config, &node));
        let is_complete = self.source.is_settled();
        let checkpoint = self.assignments.read();
        Observed {
            config: config.clone(),
            // An edit is taken or rejected whole, so it waits until we know every device.
            edit: (is_complete && edited != config).then(|| edited.clone()),
            host: self.host_reader.read(node.runtime.as_deref(), &[config, edited]),
            holds: self.holds.look(seen_node.as_ref(), Instant::now()),
            seen_node,
            node,
            devices,
            is_complete,
            pods: self.reservations.look(checkpoint.as_ref().map_or(&[], |it| &it.assignments)),
            checkpoint,
            now: self.started.elapsed(),
            ..Observed::default()
        }
    }

    /// What it cannot see.
    pub(crate) fn warnings(&self, config: &Config) -> Vec<Problem> {
        let mut warnings = self.source.problems();
        warnings.extend(self.assignments.warnings());
        if self.last_node.is_none() && config.matches_node_labels() {
            let cause = "the node's labels are unknown, so no `nodeLabels` match";
            warnings.push(Problem::advice(cause, "see --node-name"));
        }
        warnings
    }

    /// Stores the devices and their health.
    pub(crate) fn save(&self, store: &StateDir) -> anyhow::Result<()> {
        store.save(&self.health).and(store.save(&self.source.known()))
    }
}
