//! `shardgate-plugin serve`: look at the node, publish what changed, and look again.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use shardgate_daemon::complaint::Complaint;
use shardgate_daemon::file::Reloading;
use shardgate_daemon::{ops, process};

use super::NodeArgs;
use crate::device::Device;
use crate::kubelet::{self, Directory, Endpoints};
use crate::node::OwnNode;
use crate::plan::Card;
use crate::planner::Planner;
use crate::report::{self, Board};
use crate::state::{Memory, StateDir};
use crate::{inventory, offer};

const TICK: Duration = Duration::from_secs(1);
/// For the API server's first word about the node, on a first start only.
const NODE_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NodeArgs,

    /// Where to serve /healthz, /readyz, /metrics and /v1/status, over plain HTTP
    #[arg(long, env = "SHARDGATE_OPS_LISTEN", default_value = "0.0.0.0:8081", value_name = "ADDR")]
    ops_listen: SocketAddr,

    /// The directory of the kubelet's socket
    #[arg(long, env = "SHARDGATE_PLUGIN_DIR", value_name = "DIR")]
    #[arg(default_value = "/var/lib/kubelet/device-plugins")]
    plugin_dir: PathBuf,

    /// A directory that survives reboots, for the lock and what must be remembered
    #[arg(
        long,
        env = "SHARDGATE_STATE_DIR",
        default_value = "/var/lib/shardgate",
        value_name = "DIR"
    )]
    state_dir: PathBuf,
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    let mut planner = args.node.planner()?;
    let inventory =
        args.node.inventory.as_deref().map(|path| Reloading::open(path, inventory::parse));
    let (inventory, devices) = inventory.transpose()?.unzip();
    let directory = Directory::watch(&args.plugin_dir)?;
    let shutdown = process::shutdown_token()?;
    let board = Arc::new(Board::new());
    ops::spawn(args.ops_listen, board.clone()).await?;
    let mut node = OwnNode::follow(args.node.node_name).await;

    let Some(state) = shutdown.run_until_cancelled(StateDir::lock(&args.state_dir)).await else {
        return Ok(());
    };
    let state = state?;
    let memory = state.recall();
    if let Some(node) = node.as_mut().filter(|_| memory.node.is_none() && planner.needs_node()) {
        node.settle(NODE_PATIENCE).await;
    }
    let mut plugin = Plugin {
        endpoints: Endpoints::new(directory, board.clone()),
        devices: devices.unwrap_or_default(),
        cards: None,
        unsaved: Complaint::default(),
        planner,
        inventory,
        node,
        state,
        memory,
        board,
    };
    // What is an error now is, later, only a reason to keep the last good plan.
    plugin.step().await?;
    if plugin.memory.node.is_none() && plugin.planner.config.matches_node_labels() {
        tracing::warn!("the node's labels are unknown, so no `nodeLabels` match; see --node-name");
    }
    let mut complaint = Complaint::default();
    while shutdown.run_until_cancelled(tokio::time::sleep(TICK)).await.is_some() {
        if let Some(error) = complaint.news(&plugin.step().await) {
            tracing::error!(%error, "keeping the last good layout");
        }
    }
    plugin.endpoints.close().await;
    Ok(())
}

struct Plugin {
    planner: Planner,
    inventory: Option<Reloading<Vec<Device>>>,
    devices: Vec<Device>,
    node: Option<OwnNode>,
    state: StateDir,
    memory: Memory,
    unsaved: Complaint,
    /// What the kubelet has been offered.
    cards: Option<Vec<Arc<Card>>>,
    endpoints: Endpoints,
    board: Arc<Board>,
}

impl Plugin {
    async fn step(&mut self) -> anyhow::Result<()> {
        match self.inventory.as_mut().and_then(Reloading::poll) {
            Some(Ok(devices)) => self.devices = devices,
            Some(Err(error)) => tracing::error!(%error, "keeping the last good inventory"),
            None => {}
        }
        if let Some(facts) = self.node.as_ref().and_then(OwnNode::facts) {
            self.memory.node = Some(facts);
        }
        let facts = self.memory.node.clone().unwrap_or_default();
        let mut cards = self.planner.plan(&self.devices, &facts)?;
        self.planner.write_specs(&mut cards, &mut self.memory);
        if let Some(error) = self.unsaved.news(&self.state.remember(&self.memory)) {
            tracing::warn!(%error, "a restart will forget what we know of this node");
        }
        self.publish(cards.into_iter().map(Arc::new).collect()).await
    }

    async fn publish(&mut self, cards: Vec<Arc<Card>>) -> anyhow::Result<()> {
        if self.cards.as_ref() == Some(&cards) {
            return Ok(());
        }
        let offers = offer::offers(&cards);
        offers.iter().try_for_each(|(resource, offer)| kubelet::check_size(resource, offer))?;
        report::log_changes(self.cards.as_deref().unwrap_or_default(), &cards);
        self.endpoints.publish(offers).await;
        self.board.show(cards.clone());
        self.cards = Some(cards);
        Ok(())
    }
}
