//! The loop from the node's state to what is served. One pass observes, plans, stores, serves and
//! reports, in that order.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use shardgate_core::node::{CORDON, InjectionReport};
use shardgate_core::reason::{Code, Reason};
use shardgate_core::text::quoted;
use shardgate_daemon::config::Loaded;
use shardgate_daemon::last_error::LastError;
use tokio::sync::watch;

use crate::cluster::{OwnNode, PodNames};
use crate::device_plugin::Endpoints;
use crate::discovery::{Health, Source};
use crate::inject::{Observer, Writer, find_device_files};
use crate::model::{Device, DeviceWithFiles, NodeFacts, Stage};
use crate::plan::{self, History, NodeState, Plan, PlannedDevice};
use crate::relayout::{Assignments, Demand, Ledger, StoredHolders, TaintTask};
use crate::status::{Holders, NodeEdits, NodeStatus, SharedStatus, labels};
use crate::store::{Memory, StateDir};

pub(crate) struct Reconciler {
    pub(crate) edits: watch::Receiver<Loaded>,
    /// The latest configuration that suited this node.
    pub(crate) config: Loaded,
    pub(crate) gfd_labels: bool,
    pub(crate) started: Instant,

    pub(crate) source: Source,
    pub(crate) node: Option<OwnNode>,
    pub(crate) pod_names: PodNames,
    pub(crate) observer: Observer,
    pub(crate) assignments: Assignments,

    /// The Node as it was last seen, perhaps by an earlier run.
    pub(crate) last_node: Option<NodeFacts>,
    pub(crate) health: Health,
    pub(crate) history: History,
    pub(crate) store: StateDir,
    pub(crate) store_error: LastError,

    pub(crate) writer: Writer,
    pub(crate) taint: TaintTask,
    pub(crate) endpoints: Endpoints,
    pub(crate) status: Arc<SharedStatus>,
}

impl Reconciler {
    /// Resolves when another pass is due.
    pub(crate) async fn tick(&mut self) {
        tokio::select! {
            () = self.source.tick() => {}
            () = self.taint.changed() => {}
            Ok(()) = self.edits.changed() => {}
        }
    }

    /// With `strict`, a mistake in a rule is an error. Otherwise it only freezes its device's layout.
    pub(crate) async fn pass(&mut self, strict: bool) -> anyhow::Result<()> {
        self.last_node = self.node.as_ref().and_then(OwnNode::facts).or(self.last_node.take());
        let (node, edit) =
            (self.last_node.clone().unwrap_or_default(), self.edits.borrow().clone());
        let devices = self.devices(&node);
        let host =
            self.observer.observe(node.runtime.as_deref(), &[&self.config.config, &edit.config]);
        self.assignments.refresh();
        let is_complete = self.source.is_settled();

        let state = NodeState {
            config: &self.config.config,
            edit: Some(&*edit.config).filter(|edit| **edit != *self.config.config),
            node: &node,
            host: &host,
            devices: &devices,
            is_complete,
            is_tainted: self.taint.is_effective(),
            assignments: self.assignments.current(),
            now: self.started.elapsed(),
        };
        let is_edited = state.edit.is_some();
        let mut plan = plan::plan(&state, std::mem::take(&mut self.history));
        let rejected =
            plan.rejected_edit.as_ref().map(|it| edit.locate(it)).or(edit.rejected.clone());
        let reloads = edit.reloads;
        if is_edited && plan.rejected_edit.is_none() {
            self.config = edit;
        }
        let mistake = plan.mistake().map(|it| self.config.locate(&it));
        if let Some(mistake) = mistake.clone().filter(|_| strict) {
            anyhow::bail!(mistake);
        }

        self.write_files(&mut plan);
        self.assignments.check_pods(plan.awaited_pods);
        self.history = plan.history;
        let node_edits = self.node_edits(&plan.devices, &plan.injection).unwrap_or_default();
        let status = NodeStatus {
            warnings: self.warnings(&node, &plan.devices),
            devices: plan.devices.into_iter().map(Arc::new).collect(),
            config_error: rejected.or(mistake),
            reloads,
            inventory_error: self.source.rejected(),
            holders: Holders::new(&self.assignments, &self.history.ledger, &self.pod_names),
            node_edits,
            is_complete,
        };
        self.save(status.devices != self.status.latest().devices);
        self.serve(status).await;
        self.endpoints.revive(&node.none_allocatable).await;
        Ok(())
    }

    fn devices(&mut self, node: &NodeFacts) -> Vec<DeviceWithFiles> {
        let host = &self.writer.host;
        let mut devices = find_device_files(host, self.source.devices());
        let evidence = self.source.evidence(host, &self.config.config, node);
        self.health.judge_all(&mut devices, &evidence);
        devices
    }

    fn write_files(&self, plan: &mut Plan) {
        for failure in self.writer.write(&plan.files) {
            plan.devices.iter_mut().for_each(|device| device.note_failure(&failure));
        }
        // A file that the plan does not need may still be in use, unless we know every held ID.
        let knows_all = self.assignments.current().is_some() && plan.history.foreign.is_empty();
        if self.source.is_settled() && knows_all {
            self.writer.remove_others(&plan.files);
        }
    }

    fn warnings(&self, node: &NodeFacts, devices: &[PlannedDevice]) -> BTreeSet<Reason> {
        let mut warnings = BTreeSet::from_iter(devices.iter().flat_map(PlannedDevice::warnings));
        warnings.extend(self.source.problems().into_iter().chain(self.assignments.warnings()));
        if self.last_node.is_none() && self.config.config.matches_node_labels() {
            let text = "the node's labels are unknown, so no `nodeLabels` match; see --node-name";
            warnings.insert(Code::Advice.with(text));
        }
        for name in node.cordon.iter().filter(|_| self.source.is_settled()) {
            if !devices.iter().any(|it| it.layout.device.is_called(name)) {
                let text = format!("{CORDON} names {}, which is no device here", quoted(name));
                warnings.insert(Code::Advice.with(text));
            }
        }
        warnings
    }

    /// Absent until both the Node and its devices are known.
    fn node_edits(&self, planned: &[PlannedDevice], report: &InjectionReport) -> Option<NodeEdits> {
        let node = self.node.as_ref()?.facts().filter(|_| self.source.is_settled())?;
        let mut devices: Vec<&Device> = planned.iter().map(|it| &it.layout.device).collect();
        devices.retain(|device| device.fault.as_ref().is_none_or(|it| it.code != Code::DeviceGone));
        let mut wanted = labels::ours(if self.config.config.node.labels { &devices } else { &[] });
        if self.gfd_labels {
            wanted.extend(labels::of_feature_discovery(&devices, &node.labels));
        }
        Some(NodeEdits::new(&node, wanted, (!devices.is_empty()).then_some(report)))
    }

    fn save(&mut self, devices_changed: bool) {
        let (store, History { ledger, foreign, specs }) = (&self.store, &self.history);
        // The ledger can be large, and changes only when a device does.
        let is_due =
            devices_changed || self.store_error.current().is_some() || !store.has::<Ledger>();
        let saved = [
            if is_due { store.save(ledger) } else { Ok(()) },
            store.save(&Memory { node: self.last_node.clone(), specs: specs.clone() }),
            store.save(&self.health),
            store.save(&StoredHolders {
                dead: self.assignments.dead.clone(),
                foreign: foreign.clone(),
            }),
            store.save(&self.source.known()),
        ];
        if let Some(error) =
            self.store_error.news(&saved.into_iter().collect::<anyhow::Result<()>>())
        {
            tracing::warn!(%error, "a restart will forget what we know of this node");
        }
    }

    async fn serve(&mut self, status: NodeStatus) {
        let before = self.status.latest();
        if status == *before {
            return;
        }
        status.log_changes_since(&before);
        let resources = plan::resources(&status.devices);
        let healthy = resources.iter().map(|(name, resource)| (name.clone(), resource.healthy()));
        let mut shards = status.devices.iter().flat_map(|device| &device.shards);
        let demand = Demand {
            is_withdrawing: shards.any(|listed| listed.stage == Stage::Leaving),
            healthy: status.is_complete.then(|| healthy.collect()),
        };
        self.endpoints.publish(resources, &status.holders.contested).await;
        self.taint.demand(demand);
        self.status.node.send_replace(Arc::new(status));
    }
}
