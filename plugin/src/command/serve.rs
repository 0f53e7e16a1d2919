//! `shardgate-plugin serve`: its flags, and the order in which things start and stop.

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt as _;
use shardgate_daemon::config::{self, Document, Loaded};
use shardgate_daemon::{file, ops, process};
use shardgate_k8s::client;
use shardgate_k8s::watch::ApiServer;
use tokio_util::task::AbortOnDropHandle;

use super::args::NodeArgs;
use super::handover;
use crate::apply::files::Writer;
use crate::apply::taint::{TaintTask, remove_taint};
use crate::observe::assignments::Assignments;
use crate::observe::cluster::{Access, OwnNode, PodNames};
use crate::observe::discovery::{Health, Sampling, sees_host_processes};
use crate::plan::History;
use crate::plan::ledger::{Ledger, StoredHolders};
use crate::reconciler::Reconciler;
use crate::report::node_writer::{self, Part};
use crate::report::{SharedStatus, events, pod_writer, usage};
use crate::serve::device_plugin::{Directory, Endpoints, stale};
use crate::serve::dra::{Driver, Preparer};
use crate::serve::volcano::{Volcano, run_heartbeat};
use crate::store::Memory;

/// How long a first start waits for the API server to send the Node.
const FIRST_NODE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NodeArgs,

    /// A ConfigMap of our namespace whose config.yaml replaces --config while it can be read
    #[arg(long, env = "SHARDGATE_CONFIG_MAP", value_name = "NAME")]
    config_map: Option<String>,

    /// This node's name; without it, the plugin knows neither its Node nor its pods
    #[arg(long, env = "SHARDGATE_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,

    /// Where to serve /healthz, /readyz, /metrics and /v1/status, over plain HTTP
    #[arg(long, env = "SHARDGATE_OPS_LISTEN", default_value = "[::]:8081", value_name = "ADDR")]
    ops_listen: SocketAddr,

    /// The directory of the kubelet's socket
    #[arg(long, env = "SHARDGATE_PLUGIN_DIR", value_name = "DIR")]
    #[arg(default_value = "/var/lib/kubelet/device-plugins")]
    plugin_dir: PathBuf,

    /// The directory in which the kubelet looks for DRA drivers
    #[arg(long, env = "SHARDGATE_REGISTRY_DIR", value_name = "DIR")]
    #[arg(default_value = "/var/lib/kubelet/plugins_registry")]
    registry_dir: PathBuf,

    /// Write GPU feature discovery's labels nvidia.com/gpu.product, .memory and .count
    #[arg(long, env = "SHARDGATE_GFD_LABELS")]
    gfd_labels: bool,

    /// Sample what each device and container uses; containers need the host's PID namespace
    #[arg(long, env = "SHARDGATE_USAGE")]
    usage: bool,

    /// After SIGTERM, wait this long for a successor, and taint the node while leaving.
    /// An instance that waits for its turn then counts as ready [default: exit at once]
    #[arg(long, env = "SHARDGATE_HANDOVER_WAIT", value_name = "DURATION")]
    handover_wait: Option<humantime::Duration>,
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    let mut server = None;
    if args.node_name.is_some() || args.config_map.is_some() {
        let connected = client::connect().await;
        server = connected
            .inspect_err(|error| tracing::warn!(%error, "there is no cluster"))
            .ok()
            .map(ApiServer::new);
    }
    let access =
        server.clone().zip(args.node_name.clone()).map(|(server, node)| Access { server, node });
    let (state, mut lock) = (args.node.state(), None);
    // A handover sets the taint at every exit, so it tries for as long as the grace period allows.
    let hands_over = args.handover_wait.is_some();
    let outcome = serve(args, server, access.clone(), &mut lock).await;
    // If another instance holds the lock, it owns the taint, so we leave the taint alone.
    if let Some(access) = access
        && let Some(_lock) = lock.or_else(|| state.lock().now_or_never()?.ok())
    {
        remove_taint(&access, Duration::from_secs(if hands_over { 12 } else { 3 })).await;
    }
    outcome
}

async fn serve(
    args: Args,
    server: Option<ApiServer>,
    access: Option<Access>,
    lock: &mut Option<File>,
) -> anyhow::Result<()> {
    let (host, store) = (args.node.host.host()?, args.node.state());
    store.check_format()?;
    let last_good = || store.load::<Option<Document>>().and_then(Loaded::restore);
    let edits =
        config::follow(args.node.config.as_deref(), server.as_ref(), args.config_map, last_good())
            .await?;
    let directory = Directory::watch(&args.plugin_dir)?;
    let shutdown = process::shutdown_token()?;
    let status = Arc::new(SharedStatus::new());
    ops::spawn(args.ops_listen, status.clone())?;
    let mut node = access.as_ref().map(OwnNode::follow);
    let pod_names = PodNames::follow(access.as_ref());
    let sampling = args.usage.then(Sampling::default);
    let mut source = args.node.source(&edits.borrow().config, sampling.clone())?;

    let turn = handover::await_turn(
        (&store, &directory),
        &mut source,
        &status,
        args.handover_wait.is_some(),
    );
    *lock = shutdown.run_until_cancelled(turn).await.transpose()?;
    if lock.is_none() {
        return Ok(());
    }
    file::remove_drafts(&args.node.state_dir);
    file::remove_drafts(&args.node.cdi_dir);
    let (memory, holders, ledger): (Memory, StoredHolders, Ledger) =
        (store.load(), store.load(), store.load());
    let has_served = ledger.all().next().is_some();
    // Whatever is newer than the stored configuration is judged as an edit, as if we had run on.
    let config = last_good().unwrap_or_else(|| edits.borrow().clone());
    let mut observer = args.node.observer()?;
    // The Node's labels pick rules, and its container runtime decides whether a spec can be used.
    let node_matters = edits.borrow().config.matches_node_labels()
        || !observer.observe(None, &[]).specs.is_empty();
    if let Some(node) =
        node.as_mut().filter(|_| node_matters && (memory.node.is_none() || !has_served))
    {
        node.await_first_answer(FIRST_NODE_TIMEOUT).await;
    }

    let volcano = Arc::new(Volcano::new(access.clone(), host.clone(), store.pods()));
    tokio::spawn(run_heartbeat(volcano.clone(), status.clone(), pod_names.clone()));
    // It ends with this function, so that an instance that has left evicts nobody.
    let _usage = sampling.map(|it| {
        AbortOnDropHandle::new(tokio::spawn(usage::run(access.clone(), it, status.clone())))
    });
    if let Some(access) = &access {
        tokio::spawn(events::record(access.clone(), status.node.subscribe()));
        tokio::spawn(pod_writer::annotate(
            access.clone(),
            status.node.subscribe(),
            pod_names.clone(),
        ));
        tokio::spawn(stale::zero_counts(
            access.clone(),
            args.plugin_dir.clone(),
            status.node.subscribe(),
        ));
        for part in [Part::Labels, Part::Annotations] {
            tokio::spawn(node_writer::apply(access.clone(), status.node.subscribe(), part));
        }
    }
    let writer =
        |slices_dir| Writer { host: host.clone(), cdi_dir: args.node.cdi_dir.clone(), slices_dir };
    let preparer = Preparer::new(writer(store.claims()), store.clone());
    let mut reconciler = Reconciler {
        server,
        edits,
        config,
        gfd_labels: args.gfd_labels,
        misses_processes: args.usage && !sees_host_processes(&host),
        started: Instant::now(),
        source,
        node,
        pod_names,
        observer,
        assignments: Assignments::new(args.plugin_dir, access.clone(), holders.dead),
        last_node: memory.node,
        health: store.load::<Health>().after_restart(),
        history: History { ledger, foreign: holders.foreign, specs: memory.specs },
        writer: writer(store.slices()),
        store,
        store_error: Default::default(),
        is_leaving: false,
        driver: Driver::start(access.clone(), args.registry_dir, preparer, status.clone()),
        taint: TaintTask::start(access),
        endpoints: Endpoints::new(directory, status.clone(), volcano),
        status,
    };
    // A mistake is fatal only at a first start. Later, exiting would take every other device away.
    let mut strict = !has_served;
    let outcome = loop {
        let outcome = reconciler.pass(strict).await;
        strict &= !reconciler.source.is_settled();
        if outcome.is_err() || shutdown.run_until_cancelled(reconciler.tick()).await.is_none() {
            break outcome;
        }
    };
    let is_serving = outcome.is_ok() && !reconciler.endpoints.healthy().is_empty();
    match args.handover_wait.filter(|_| is_serving) {
        Some(wait) => handover::leave(reconciler, lock, wait.into()).await,
        None => reconciler.stop().await,
    }
    outcome
}
