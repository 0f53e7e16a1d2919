//! The loop from the node's state to what is served. Each pass observes, plans, applies and
//! reports, in that order.

mod start;

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use anyhow::bail;
use shardgate_core::problem::{Code, Problem};
use shardgate_daemon::config::Loaded;
use shardgate_k8s::retry::LastError;
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub(crate) use self::start::Setup;
use crate::apply::files::Writer;
use crate::apply::node::NodeWriter;
use crate::apply::taint::{TaintDemand, TaintTask};
use crate::observe::cluster::NodeAccess;
use crate::observe::{Observed, Observer};
use crate::plan::ledger::{Ledger, StoredHolders};
use crate::plan::{History, Plan, Proposal, plan};
use crate::report::{Holders, PassStatus, SharedStatus};
use crate::serve::EndpointStates;
use crate::serve::device_plugin::Endpoints;
use crate::serve::dra::DraDriver;
use crate::store::{StateDir, StateFormat, StoredNode};

pub(crate) struct Reconciler {
    edits: watch::Receiver<Loaded>,
    /// The latest configuration that suited this node.
    config: Loaded,
    history: History,
    plans: watch::Sender<Arc<Plan>>,
    /// A mistake in a rule is fatal only until a first start has seen every device. Later, exiting
    /// would take the other devices away, so it only freezes its device's layout.
    is_first_start: bool,
    /// Whether this instance is about to stop serving, and so needs the taint.
    is_leaving: bool,
    samples_usage: bool,
    observer: Observer,

    writer: Writer,
    store: StateDir,
    store_error: LastError,
    node_writer: NodeWriter,
    taint: TaintTask,
    driver: DraDriver,
    endpoints: Endpoints,
    endpoint_states: Arc<EndpointStates>,

    status: Arc<SharedStatus>,
    server: Option<ApiServer>,
    access: Option<NodeAccess>,
    /// What is wrong with how the plugin was started.
    standing_warnings: BTreeSet<Problem>,
    /// All that writes to the cluster between passes.
    tasks: JoinSet<()>,
    /// Cancelled once any task has panicked, so that the plugin exits and is restarted.
    panicked: CancellationToken,
}

impl Reconciler {
    /// Makes passes until `is_done`, or until `stop` resolves. A pass is never left half done.
    pub(crate) async fn run(
        &mut self,
        stop: impl Future<Output = ()>,
        is_done: impl Fn(&Self) -> bool,
    ) -> anyhow::Result<()> {
        let mut stop = pin!(stop);
        while !is_done(self) {
            self.pass().await?;
            tokio::select! {
                () = &mut stop => break,
                () = self.panicked.cancelled() => panic!("a task panicked; please report this bug"),
                () = self.observer.source.tick() => {}
                () = self.observer.reservations.changed() => {}
                () = self.observer.holds.changed() => {}
                () = self.driver.changed() => {}
                () = self.taint.changed() => {}
                () = self.endpoint_states.changed() => {}
                Ok(()) = self.edits.changed() => {}
            }
        }
        Ok(())
    }

    /// The resources that are served to the kubelet.
    pub(crate) fn resources(&self) -> BTreeSet<String> {
        self.endpoints.healthy().into_keys().collect()
    }

    /// Has the following passes withdraw the reserved devices, so that no new claim gets one.
    pub(crate) fn close_to_claims(&mut self) {
        self.driver.is_closed = true;
    }

    /// Each as its namespace and name.
    pub(crate) async fn claims(&self) -> Vec<String> {
        let claims = self.driver.facts().await.claims.0.into_values();
        claims.map(|claim| format!("{}/{}", claim.namespace, claim.name)).collect()
    }

    /// Has the following passes taint the node.
    pub(crate) fn prepare_to_leave(&mut self) {
        self.is_leaving = true;
    }

    pub(crate) fn is_tainted(&self) -> bool {
        self.taint.is_effective()
    }

    /// Ends every task and stream, and leaves the taint as it is.
    pub(crate) async fn stop(mut self) {
        self.tasks.shutdown().await;
        self.endpoints.close().await;
    }

    async fn pass(&mut self) -> anyhow::Result<()> {
        let edit = self.edits.borrow().clone();
        let observed_at = Instant::now();
        let mut observed = self.observe(&edit).await;

        let mut proposal = plan(&observed, &self.history);
        let takes_edit = observed.is_complete && proposal.rejected_edit.is_none();
        let config = if takes_edit { edit.clone() } else { self.config.clone() };
        let mistake = proposal.plan.mistake().map(|mistake| config.locate(&mistake));
        if let Some(mistake) = &mistake
            && self.is_first_start
        {
            bail!("{mistake}");
        }

        // What cannot be written must not be promised, so a failure calls for another plan.
        observed.unwritten = self.writer.write(&proposal.files);
        if !observed.unwritten.is_empty() {
            proposal = plan(&observed, &self.history);
        }
        // Claims are prepared while we plan. If one has overtaken this plan, the next pass sees it.
        if observed.is_complete && !self.driver.accept(&proposal.plan, &observed, observed_at).await
        {
            return Ok(());
        }
        self.config = config;
        self.is_first_start &= !observed.is_complete;
        self.save(&proposal, observed.is_complete && mistake.is_none());
        self.apply(&observed, &proposal).await;

        let unsuitable = proposal.rejected_edit.map(|mistake| edit.locate(&mistake));
        self.history = proposal.history;
        self.observer.assignments.check_pods(proposal.awaited_pods, self.access.as_ref());
        self.status.publish(PassStatus {
            warnings: self.warnings(&observed, &proposal.plan),
            config_error: edit.rejected.or(unsuitable).or(mistake),
            reloads: edit.reloads,
            inventory_error: self.observer.source.rejected(),
            holders: Holders::new(&proposal.plan.holdings, self.access.as_ref()),
            plan: proposal.plan,
        });
        Ok(())
    }

    async fn observe(&mut self, edit: &Loaded) -> Observed {
        let of_node = self.observer.observe(&self.config.config, &edit.config);
        Observed {
            dra: self.driver.facts().await,
            idle: self.status.idle_pods(),
            is_tainted: self.taint.is_effective(),
            is_readmitting: self.endpoint_states.is_readmitting(),
            ..of_node
        }
    }

    fn save(&mut self, proposal: &Proposal, is_config_good: bool) {
        let History { ledger, foreign, specs } = &proposal.history;
        let store = &self.store;
        // The ledger can be large, and changes only when a device does.
        let is_due = proposal.plan.devices != self.plans.borrow().devices
            || self.store_error.current().is_some()
            || !store.has::<Ledger>();
        let dead = self.observer.assignments.dead.clone();
        let outcomes = [
            if is_due { store.save(ledger) } else { Ok(()) },
            store.save(&StoredNode { node: self.observer.last_node.clone(), specs: specs.clone() }),
            store.save(&StoredHolders { dead, foreign: foreign.clone() }),
            self.observer.save(store),
            if is_config_good { store.save(&Some(self.config.document.clone())) } else { Ok(()) },
            store.save(&StateFormat::CURRENT),
        ];
        if let Some(error) = self.store_error.news(&anyhow::Result::<()>::from_iter(outcomes)) {
            tracing::warn!(%error, "a restart will forget what we know of this node");
        }
    }

    async fn apply(&mut self, observed: &Observed, proposal: &Proposal) {
        let plan = &proposal.plan;
        if plan.is_complete {
            // A file that the plan does not need may still be in use, unless we know every held ID.
            if observed.checkpoint.is_some() && proposal.history.foreign.is_empty() {
                self.writer.remove_others(&proposal.files);
            }
            self.driver.publish(plan, observed.seen_node.as_ref().and_then(|it| it.uid.clone()));
        }
        if *plan != *self.plans.borrow() {
            self.endpoints.publish(plan).await;
            self.plans.send_replace(plan.clone());
        }
        self.taint.demand(TaintDemand {
            is_withdrawing: self.is_leaving || plan.devices.iter().any(|it| it.needs_taint()),
            healthy: plan.is_complete.then(|| self.endpoints.healthy()),
            is_registered: plan.is_complete && self.endpoint_states.waiting_for().is_none(),
        });
        self.node_writer.update(observed, proposal, self.config.config.node.labels);
        self.endpoints.revive(&observed.node.none_allocatable).await;
    }

    fn warnings(&self, observed: &Observed, plan: &Plan) -> BTreeSet<Problem> {
        let mut warnings = &plan.warnings(&observed.node) | &self.standing_warnings;
        warnings.extend(self.observer.warnings(&self.config.config));
        if !self.samples_usage && observed.config.admission.reclaim_times().next().is_some() {
            let cause = "`reclaimIdle` has no effect, because the plugin does not sample usage";
            warnings.insert(Problem::new(Code::UsageIncomplete, cause, "set `plugin.usage`"));
        }
        let refusals = self.server.iter().flat_map(ApiServer::refused_watches);
        warnings.extend(refusals.map(|text| Problem::usual(Code::WatchRefused, text)));
        warnings.extend(self.server.iter().flat_map(ApiServer::watch_problems));
        warnings
    }
}
