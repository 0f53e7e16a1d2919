//! The loop from the node's state to what is served. One pass observes, plans, stores, serves and
//! reports, in that order.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use shardgate_core::node::{CORDON, InjectionReport};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::text::quoted;
use shardgate_daemon::config::Loaded;
use shardgate_k8s::retry::LastError;
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;

use crate::apply::files::Writer;
use crate::apply::taint::{Demand, TaintTask};
use crate::model::{Device, DeviceWithFiles, NodeFacts};
use crate::observe::assignments::Assignments;
use crate::observe::cluster::{OwnNode, PodNames};
use crate::observe::discovery::{Health, Source};
use crate::observe::host::{Observer, find_device_files};
use crate::plan::ledger::{Ledger, StoredHolders};
use crate::plan::{self, History, NodeState, Plan, PlannedDevice};
use crate::report::{Holders, NodeEdits, NodeStatus, SharedStatus, labels};
use crate::serve::device_plugin::Endpoints;
use crate::serve::dra::Driver;
use crate::store::{Format, Memory, StateDir};

pub(crate) struct Reconciler {
    pub(crate) server: Option<ApiServer>,
    pub(crate) edits: watch::Receiver<Loaded>,
    /// The latest configuration that suited this node.
    pub(crate) config: Loaded,
    pub(crate) gfd_labels: bool,
    /// Whether we sample usage, but from outside the host's PID namespace.
    pub(crate) misses_processes: bool,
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
    /// Whether this instance is about to stop serving, and so needs the taint.
    pub(crate) is_leaving: bool,
    pub(crate) taint: TaintTask,
    pub(crate) endpoints: Endpoints,
    pub(crate) driver: Driver,
    pub(crate) status: Arc<SharedStatus>,
}

impl Reconciler {
    /// Resolves when another pass is due.
    pub(crate) async fn tick(&mut self) {
        tokio::select! {
            () = self.source.tick() => {}
            () = self.taint.changed() => {}
            () = self.status.registration.notified() => {}
            Ok(()) = self.edits.changed() => {}
        }
    }

    /// Ends every stream, and leaves the taint as it is.
    pub(crate) async fn stop(self) {
        self.taint.stop().await;
        self.driver.stop().await;
        self.endpoints.close().await;
    }

    /// With `strict`, a mistake in a rule is an error. Otherwise it only freezes its device's layout.
    pub(crate) async fn pass(&mut self, strict: bool) -> anyhow::Result<()> {
        let mut preparer = self.driver.preparer.clone().lock_owned().await;
        // The watch runs on another thread, so the whole pass uses one look at the Node. With a
        // second look, an uncordon in between would seem a lost cordon, and be written back.
        let seen = self.node.as_ref().and_then(OwnNode::facts);
        let (node, edit) = (self.remember_node(seen.clone()), self.edits.borrow().clone());
        let devices = self.devices(&node);
        let (config, edited) = (&*self.config.config, &*edit.config);
        let host = self.observer.observe(node.runtime.as_deref(), &[config, edited]);
        self.assignments.refresh();
        let is_complete = self.source.is_settled();

        let state = NodeState {
            config,
            // An edit is taken or rejected whole, so it waits until we know every device.
            edit: Some(edited).filter(|edited| is_complete && *edited != config),
            node: &node,
            host: &host,
            devices: &devices,
            is_complete,
            is_tainted: self.taint.is_effective(),
            assignments: self.assignments.current(),
            claimed: &self.driver.devices_in_use(&preparer),
            now: self.started.elapsed(),
            registered: self.assignments.registered(),
            is_readmitting: self.status.is_readmitting(),
        };
        let mut plan = plan::plan(&state, std::mem::take(&mut self.history));
        let unsuitable = plan.rejected_edit.as_ref().map(|mistake| edit.locate(mistake));
        let (rejected, reloads) = (edit.rejected.clone().or(unsuitable), edit.reloads);
        if is_complete && plan.rejected_edit.is_none() {
            self.config = edit;
        }
        let mistake = plan.mistake().map(|it| self.config.locate(&it));
        if let Some(mistake) = mistake.clone().filter(|_| strict) {
            anyhow::bail!(mistake);
        }

        self.write_files(&mut plan);
        for device in plan.devices.iter_mut().filter(|device| device.dynamic().is_some()) {
            device.unpublished = self.driver.problem();
        }
        self.assignments.check_pods(plan.awaited_pods, &self.pod_names);
        self.history = plan.history;
        let node_uid = seen.as_ref().and_then(|seen| seen.uid.clone());
        let node_edits = seen.filter(|_| is_complete).map_or_else(NodeEdits::default, |seen| {
            self.node_edits(&seen, &node.cordon, &plan.devices, &plan.injection)
        });
        let is_config_good = is_complete && mistake.is_none();
        let status = NodeStatus {
            warnings: self.warnings(&node, &plan.devices),
            devices: plan.devices.into_iter().map(Arc::new).collect(),
            config_error: rejected.or(mistake),
            reloads,
            inventory_error: self.source.rejected(),
            holders: Holders::new(
                &self.assignments,
                preparer.claims(),
                &self.history,
                &self.pod_names,
            ),
            node_edits,
            is_complete,
            overrun: self.config.config.node.overrun,
        };
        self.save(status.devices != self.status.latest().devices, is_config_good);
        if is_complete {
            preparer.update(&status.devices, &host.enforcers);
            self.driver.publish(&status.devices, node_uid);
        }
        drop(preparer);
        self.serve(status).await;
        self.endpoints.revive(&node.none_allocatable).await;
        Ok(())
    }

    fn remember_node(&mut self, seen: Option<NodeFacts>) -> NodeFacts {
        if let Some(seen) = seen {
            let earlier = self.last_node.take().unwrap_or_default();
            self.last_node = Some(seen.keeping_cordons_of(&earlier));
        }
        self.last_node.clone().unwrap_or_default()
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

    fn warnings(&self, node: &NodeFacts, devices: &[PlannedDevice]) -> BTreeSet<Problem> {
        let mut warnings = BTreeSet::from_iter(devices.iter().flat_map(PlannedDevice::warnings));
        warnings.extend(self.source.problems().into_iter().chain(self.assignments.warnings()));
        let refusals = self.server.iter().flat_map(ApiServer::refused_watches);
        warnings.extend(refusals.map(|text| Problem::usual(Code::WatchRefused, text)));
        if self.misses_processes {
            let cause = "the plugin cannot see the host's processes, so what pods use is unknown";
            warnings.insert(Problem::new(Code::UsageIncomplete, cause, "give it `hostPID: true`"));
        }
        if self.last_node.is_none() && self.config.config.matches_node_labels() {
            let cause = "the node's labels are unknown, so no `nodeLabels` match";
            warnings.insert(Problem::new(Code::Advice, cause, "see --node-name"));
        }
        for name in node.cordon.iter().filter(|_| self.source.is_settled()) {
            if !devices.iter().any(|it| it.layout.device.is_called(name)) {
                let cause = format!("{CORDON} names {}, which is no device here", quoted(name));
                warnings.insert(Problem::new(Code::Advice, cause, "remove it from the annotation"));
            }
        }
        warnings
    }

    fn node_edits(
        &self,
        node: &NodeFacts,
        cordon: &[String],
        planned: &[PlannedDevice],
        report: &InjectionReport,
    ) -> NodeEdits {
        let mut devices: Vec<&Device> = planned.iter().map(|it| &it.layout.device).collect();
        devices.retain(|device| device.fault.as_ref().is_none_or(|it| it.code != Code::DeviceGone));
        let mut wanted = labels::ours(if self.config.config.node.labels { &devices } else { &[] });
        if self.gfd_labels {
            wanted.extend(labels::of_feature_discovery(&devices, &node.labels));
        }
        NodeEdits::new(node, wanted, (!devices.is_empty()).then_some(report), cordon)
    }

    fn save(&mut self, devices_changed: bool, is_config_good: bool) {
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
            if is_config_good { store.save(&Some(self.config.document.clone())) } else { Ok(()) },
            store.save(&Format::CURRENT),
        ];
        if let Some(error) =
            self.store_error.news(&saved.into_iter().collect::<anyhow::Result<()>>())
        {
            tracing::warn!(%error, "a restart will forget what we know of this node");
        }
    }

    async fn serve(&mut self, status: NodeStatus) {
        let before = self.status.latest();
        let is_withdrawing = self.is_leaving || status.devices.iter().any(|it| it.needs_taint());
        let is_complete = status.is_complete;
        if status != *before {
            status.log_changes_since(&before);
            let resources = plan::resources(&status.devices);
            self.endpoints.publish(resources, &status.holders.contested).await;
            self.status.node.send_replace(Arc::new(status));
        }
        self.taint.demand(Demand {
            is_withdrawing,
            healthy: is_complete.then(|| self.endpoints.healthy()),
            is_registered: self.status.serving().is_ok(),
        });
    }
}
