//! Starts the reconciler and its tasks, once this instance holds the state directory's lock.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use shardgate_core::problem::{Code, Problem};
use shardgate_daemon::config::Loaded;
use shardgate_k8s::retry::LastError;
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::Reconciler;
use crate::apply::files::Writer;
use crate::apply::node::NodeWriter;
use crate::apply::taint::TaintTask;
use crate::apply::{overrun, stale_counts};
use crate::observe::Observer;
use crate::observe::assignments::Assignments;
use crate::observe::cluster::NodeAccess;
use crate::observe::discovery::{Sampling, Source, sees_host_processes};
use crate::observe::host::{Host, HostReader};
use crate::plan::ledger::StoredHolders;
use crate::plan::{History, Plan};
use crate::report::{SharedStatus, events, pod_writer, usage};
use crate::serve::device_plugin::{Arrivals, Directory, Endpoints, Peers};
use crate::serve::dra::{DraDriver, Preparer};
use crate::serve::volcano::{Volcano, run_heartbeat};
use crate::serve::{EndpointStates, Interlock};
use crate::store::{StateDir, StoredNode};

/// How long a start waits for the API server to send the Node, or its pods.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// What exists already while an instance waits for its turn.
pub(crate) struct Setup {
    pub(crate) server: Option<ApiServer>,
    pub(crate) access: Option<NodeAccess>,
    pub(crate) host: Host,
    pub(crate) store: StateDir,
    pub(crate) edits: watch::Receiver<Loaded>,
    pub(crate) source: Source,
    pub(crate) sampling: Option<Sampling>,
    pub(crate) directory: Directory,
    pub(crate) endpoint_states: Arc<EndpointStates>,
    pub(crate) status: Arc<SharedStatus>,
    pub(crate) cdi_dir: PathBuf,
    pub(crate) registry_dir: PathBuf,
    pub(crate) gfd_labels: bool,
    pub(crate) panicked: CancellationToken,
}

impl Reconciler {
    pub(crate) async fn start(setup: Setup) -> Self {
        let plans = watch::Sender::default();
        let mut tasks = setup.spawn_tasks(&plans);
        let standing_warnings = setup.warnings();
        let Setup { access, host, store, edits, endpoint_states, .. } = setup;
        let memory: StoredNode = store.load();
        let holders: StoredHolders = store.load();
        let history =
            History { ledger: store.load(), foreign: holders.foreign, specs: memory.specs };
        let is_first_start = history.ledger.devices().next().is_none();
        // Whatever is newer than the stored configuration is judged as an edit, as if we had run on.
        let config = store.last_good_config().unwrap_or_else(|| edits.borrow().clone());

        let mut host_reader = HostReader::new(host.clone(), setup.cdi_dir.clone(), &store.slices());
        // The Node's labels pick rules, and its container runtime decides whether a spec can be used.
        let node_matters = edits.borrow().config.matches_node_labels()
            || !host_reader.read(None, &[]).specs.is_empty();
        if let Some(access) = &access
            && node_matters
            && (memory.node.is_none() || is_first_start)
        {
            access.await_first_answer(FIRST_ANSWER_TIMEOUT).await;
        }

        let assignments = Assignments::new(setup.directory.path().to_owned(), holders.dead);
        let writer =
            |slices_dir| Writer { host: host.clone(), cdi_dir: setup.cdi_dir.clone(), slices_dir };
        let interlock = Interlock::default();
        let preparer = Preparer::new(writer(store.claims()), store.clone(), interlock.clone());
        // After a reboot the claims' reservations have failed, and their IDs must not be listed.
        if let Some(access) = &access
            && preparer.has_claims()
        {
            access.await_pods(FIRST_ANSWER_TIMEOUT).await;
        }
        let volcano = Arc::new(Volcano::new(access.clone(), host.clone(), store.pods()));
        tasks.spawn(run_heartbeat(volcano.clone(), plans.subscribe()));
        let arrivals = Arrivals {
            pods: access.as_ref().map(|access| access.pods.clone()),
            plugin_dir: setup.directory.path().to_owned(),
        };
        let peers = Peers { volcano, interlock, arrivals };
        Self {
            edits,
            config,
            history,
            plans,
            is_first_start,
            is_leaving: false,
            samples_usage: setup.sampling.is_some(),
            observer: Observer::new(host_reader, setup.source, assignments, access.clone(), &store),
            writer: writer(store.slices()),
            store,
            store_error: LastError::default(),
            node_writer: NodeWriter::start(access.as_ref(), setup.gfd_labels, &mut tasks),
            taint: TaintTask::start(access.clone(), &mut tasks),
            driver: DraDriver::start(
                access.clone(),
                setup.registry_dir,
                preparer,
                endpoint_states.clone(),
                &mut tasks,
            ),
            endpoints: Endpoints::new(setup.directory, endpoint_states.clone(), peers),
            endpoint_states,
            status: setup.status,
            server: setup.server,
            access,
            standing_warnings,
            tasks,
            panicked: setup.panicked,
        }
    }
}

impl Setup {
    /// Those that need nothing of the reconciler but its plans and its status.
    fn spawn_tasks(&self, plans: &watch::Sender<Arc<Plan>>) -> JoinSet<()> {
        let Self { access, status, .. } = self;
        let mut tasks = JoinSet::new();
        let overruns = watch::Sender::default();
        if let Some(access) = access {
            let plugin_dir = self.directory.path().to_owned();
            tasks.spawn(events::record(access.clone(), status.subscribe()));
            tasks.spawn(pod_writer::annotate(access.clone(), status.subscribe()));
            tasks.spawn(stale_counts::zero_counts(access.clone(), plugin_dir, plans.subscribe()));
            tasks.spawn(overrun::act(access.clone(), overruns.subscribe(), plans.subscribe()));
        }
        if let Some(sampling) = self.sampling.clone() {
            let plans = plans.subscribe();
            let store = self.store.clone();
            tasks.spawn(usage::run(
                access.clone(),
                sampling,
                plans,
                overruns,
                status.clone(),
                store,
            ));
        }
        tasks
    }

    fn warnings(&self) -> BTreeSet<Problem> {
        if self.sampling.is_none() || sees_host_processes(&self.host) {
            return BTreeSet::new();
        }
        let cause = "the plugin cannot see the host's processes, so what pods use is unknown";
        [Problem::new(Code::UsageIncomplete, cause, "give it `hostPID: true`")].into()
    }
}
