//! `shardgate-plugin serve`: its flags, and the order in which things start and stop.

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt as _;
use kube::Client;
use shardgate_daemon::{client, config, file, ops, process};

use super::NodeArgs;
use crate::announce::events;
use crate::announce::metadata::{self, Part};
use crate::artefacts::Artefacts;
use crate::kubelet::{Directory, Endpoints};
use crate::node::{Access, OwnNode};
use crate::relayout::{self, Gate, Holders};
use crate::report::Board;
use crate::scheduled::{self, Volcano};
use crate::steward::{Kept, Steward};

/// For the API server's first word about the node, on a first start only.
const NODE_PATIENCE: Duration = Duration::from_secs(3);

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

    /// Write GPU feature discovery's labels nvidia.com/gpu.product, .memory and .count
    #[arg(long, env = "SHARDGATE_GFD_LABELS")]
    gfd_labels: bool,
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    let mut client = None;
    if args.node_name.is_some() || args.config_map.is_some() {
        let connected = client::connect().await;
        client = connected.inspect_err(|error| tracing::warn!(%error, "there is no cluster")).ok();
    }
    let access =
        client.clone().zip(args.node_name.clone()).map(|(client, node)| Access { client, node });
    let (state, mut lock) = (args.node.state(), None);
    let outcome = serve(args, client, access.clone(), &mut lock).await;
    // While another instance has the lock, the taint is its business.
    if let Some(access) = access
        && let Some(_lock) = lock.or_else(|| state.lock().now_or_never()?.ok())
    {
        relayout::reopen(&access).await;
    }
    outcome
}

async fn serve(
    args: Args,
    client: Option<Client>,
    access: Option<Access>,
    lock: &mut Option<File>,
) -> anyhow::Result<()> {
    let edits = config::follow(args.node.config.as_deref(), client.zip(args.config_map)).await?;
    let (planner, state) = (args.node.planner()?, args.node.state());
    let directory = Directory::watch(&args.plugin_dir)?;
    let shutdown = process::shutdown_token()?;
    let board = Arc::new(Board::new());
    ops::spawn(args.ops_listen, board.clone())?;
    let mut node = access.as_ref().map(OwnNode::follow);

    *lock = shutdown.run_until_cancelled(state.lock()).await.transpose()?;
    if lock.is_none() {
        return Ok(());
    }
    file::remove_drafts(&args.node.state_dir);
    file::remove_drafts(&args.node.cdi_dir);
    let (config, kept) = (edits.borrow().clone(), Kept::load(&state));
    let source = args.node.source(&config.config)?;
    let node_matters = config.config.matches_node_labels() || planner.sees_specs();
    if let Some(node) =
        node.as_mut().filter(|_| (kept.memory.node.is_none() || !kept.has_served()) && node_matters)
    {
        node.settle(NODE_PATIENCE).await;
    }
    let volcano = Arc::new(Volcano::new(access.clone(), planner.host.clone(), state.pods()));
    tokio::spawn(scheduled::keep_up(volcano.clone(), board.clone()));
    if let Some(access) = &access {
        tokio::spawn(events::record(access.clone(), board.subscribe()));
        tokio::spawn(metadata::apply(access.clone(), board.subscribe(), Part::Labels));
        tokio::spawn(metadata::apply(access.clone(), board.subscribe(), Part::Annotations));
    }
    let mut steward = Steward {
        endpoints: Endpoints::new(directory, board.clone(), volcano),
        holders: Holders::new(args.plugin_dir, access.clone(), state.load()),
        artefacts: Artefacts {
            host: planner.host.clone(),
            cdi_dir: args.node.cdi_dir,
            files_dir: state.files(),
        },
        gate: Gate::start(access),
        gfd_labels: args.gfd_labels,
        edits,
        config,
        source,
        node,
        planner,
        board,
        state,
        kept,
    };
    // On a node that has pods, one mistake must not take every other card away.
    let mut strict = !steward.kept.has_served();
    let outcome = loop {
        let outcome = steward.pass(strict).await;
        strict &= !steward.source.is_settled();
        if outcome.is_err() || shutdown.run_until_cancelled(steward.tick()).await.is_none() {
            break outcome;
        }
    };
    steward.gate.stop().await;
    steward.endpoints.close().await;
    outcome
}
