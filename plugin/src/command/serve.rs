//! `shardgate-plugin serve`: its flags, and the order in which things start and stop.

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt as _;
use shardgate_daemon::{config, file, ops, process};
use shardgate_k8s::client;
use shardgate_k8s::watch::ApiServer;
use tokio_util::sync::CancellationToken;

use super::args::NodeArgs;
use super::{handover, supervise};
use crate::apply::taint::remove_taint;
use crate::observe::cluster::NodeAccess;
use crate::observe::discovery::Sampling;
use crate::reconciler::{Reconciler, Setup};
use crate::report::SharedStatus;
use crate::serve::EndpointStates;
use crate::serve::device_plugin::Directory;

#[derive(Debug, clap::Args)]
pub struct PluginArgs {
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

    /// Get ready, and go on only at a word from `supervise`
    #[arg(long, hide = true)]
    spare: bool,
}

pub(super) async fn run(args: PluginArgs) -> anyhow::Result<()> {
    let panicked = process::panic_token();
    let mut server = None;
    if args.node_name.is_some() || args.config_map.is_some() {
        let connected = client::connect().await;
        server = connected
            .inspect_err(|error| tracing::warn!(%error, "there is no cluster"))
            .ok()
            .map(ApiServer::new);
    }
    let node = server.clone().zip(args.node_name.clone());
    let access = node.map(|(server, name)| NodeAccess::follow(server, name));
    let state = args.node.state();
    let mut lock = None;
    // A handover sets the taint at every exit, so it tries for as long as the grace period allows.
    let hands_over = args.handover_wait.is_some();
    let outcome = serve(args, server, access.clone(), panicked, &mut lock).await;
    // If another instance holds the lock, it owns the taint, so we leave the taint alone.
    if let Some(access) = access
        && let Some(_lock) = lock.or_else(|| state.lock().now_or_never()?.ok())
    {
        remove_taint(&access, Duration::from_secs(if hands_over { 12 } else { 3 })).await;
    }
    outcome
}

async fn serve(
    args: PluginArgs,
    server: Option<ApiServer>,
    access: Option<NodeAccess>,
    panicked: CancellationToken,
    lock: &mut Option<File>,
) -> anyhow::Result<()> {
    let host = args.node.host.host()?;
    let store = args.node.state();
    store.check_format()?;
    let last_good = store.last_good_config();
    let edits =
        config::follow(args.node.config.as_deref(), server.as_ref(), args.config_map, last_good)
            .await?;
    let directory = Directory::watch(&args.plugin_dir)?;
    let shutdown = process::shutdown_token()?;
    let endpoint_states = Arc::new(EndpointStates::default());
    let status = Arc::new(SharedStatus::new(endpoint_states.clone()));
    let sampling = args.usage.then(Sampling::default);
    let mut source = args.node.source(&edits.borrow().config, sampling.clone())?;
    if args.spare {
        if shutdown.run_until_cancelled(supervise::await_promotion(&mut source)).await != Some(true)
        {
            return Ok(());
        }
        store.check_format()?;
    }
    ops::spawn(args.ops_listen, status.clone())?;
    let mut setup = Setup {
        server,
        access: access.clone(),
        host,
        store: store.clone(),
        edits,
        source,
        sampling,
        directory,
        endpoint_states,
        status,
        cdi_dir: args.node.cdi_dir.clone(),
        registry_dir: args.registry_dir,
        gfd_labels: args.gfd_labels,
        panicked,
    };

    let turn = handover::await_turn(&mut setup, args.handover_wait.is_some());
    *lock = shutdown.run_until_cancelled(turn).await.transpose()?;
    if lock.is_none() {
        return Ok(());
    }
    file::remove_drafts(&args.node.state_dir);
    file::remove_drafts(&args.node.cdi_dir);
    let mut reconciler = Reconciler::start(setup).await;
    let outcome = reconciler.run(shutdown.cancelled(), |_| false).await;
    match args.handover_wait {
        Some(wait) if outcome.is_ok() && !reconciler.resources().is_empty() => {
            handover::leave(reconciler, &store, access.as_ref(), lock, wait.into()).await
        }
        _ => {
            reconciler.stop().await;
            outcome
        }
    }
}
