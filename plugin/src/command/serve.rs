//! `shardgate-plugin serve`: look at the node, publish what changed, and look again.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use shardgate_daemon::complaint::Complaint;
use shardgate_daemon::{ops, process};

use super::NodeArgs;
use crate::health::Health;
use crate::kubelet::{self, Directory, Endpoints};
use crate::node::OwnNode;
use crate::offer;
use crate::planner::Planner;
use crate::report::{Board, Overview};
use crate::source::Source;
use crate::state::{Memory, StateDir};

/// For the API server's first word about the node, on a first start only.
const NODE_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NodeArgs,

    /// This node's name; without it, its labels and container runtime are unknown
    #[arg(long, env = "SHARDGATE_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,

    /// Where to serve /healthz, /readyz, /metrics and /v1/status, over plain HTTP
    #[arg(long, env = "SHARDGATE_OPS_LISTEN", default_value = "0.0.0.0:8081", value_name = "ADDR")]
    ops_listen: SocketAddr,

    /// The directory of the kubelet's socket
    #[arg(long, env = "SHARDGATE_PLUGIN_DIR", value_name = "DIR")]
    #[arg(default_value = "/var/lib/kubelet/device-plugins")]
    plugin_dir: PathBuf,
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    let mut planner = args.node.planner()?;
    let directory = Directory::watch(&args.plugin_dir)?;
    let shutdown = process::shutdown_token()?;
    let board = Arc::new(Board::new());
    ops::spawn(args.ops_listen, board.clone()).await?;
    let mut node = OwnNode::follow(args.node_name).await;

    let state = StateDir::new(&args.node.state_dir);
    let Some(_lock) = shutdown.run_until_cancelled(state.lock()).await.transpose()? else {
        return Ok(());
    };
    let source = args.node.source(&planner, &state)?;
    let memory: Memory = state.load();
    if let Some(node) = node.as_mut().filter(|_| memory.node.is_none() && planner.needs_node()) {
        node.settle(NODE_PATIENCE).await;
    }
    let mut plugin = Plugin {
        endpoints: Endpoints::new(directory, board.clone()),
        health: state.load::<Health>().after_restart(),
        unsaved: Complaint::default(),
        planner,
        source,
        node,
        state,
        memory,
        board,
    };
    let (mut starting, mut complaint) = (true, Complaint::default());
    let outcome = loop {
        let outcome = plugin.step().await;
        // What is an error at the start is, later, only a reason to keep the last good plan.
        if starting && outcome.is_err() {
            break outcome;
        }
        starting &= !plugin.source.is_settled();
        if let Some(error) = complaint.news(&outcome) {
            tracing::error!(%error, "keeping the last good layout");
        }
        if shutdown.run_until_cancelled(plugin.source.tick()).await.is_none() {
            break Ok(());
        }
    };
    plugin.endpoints.close().await;
    outcome
}

struct Plugin {
    planner: Planner,
    source: Source,
    health: Health,
    node: Option<OwnNode>,
    state: StateDir,
    memory: Memory,
    unsaved: Complaint,
    endpoints: Endpoints,
    board: Arc<Board>,
}

impl Plugin {
    async fn step(&mut self) -> anyhow::Result<()> {
        if let Some(facts) = self.node.as_ref().and_then(OwnNode::facts) {
            self.memory.node = Some(facts);
        }
        let facts = self.memory.node.clone().unwrap_or_default();
        let mut cards = self.planner.plan(self.source.devices(), &mut self.health, &facts)?;
        self.planner.write_specs(&mut cards, &mut self.memory);
        let saved = self.save();
        if let Some(error) = self.unsaved.news(&saved) {
            tracing::warn!(%error, "a restart will forget what we know of this node");
        }
        let mut warnings = self.source.problems();
        if self.memory.node.is_none() && self.planner.config.matches_node_labels() {
            warnings.push(
                "the node's labels are unknown, so no `nodeLabels` match; see --node-name".into(),
            );
        }
        self.publish(Overview::new(cards, warnings, self.source.is_settled())).await
    }

    fn save(&self) -> anyhow::Result<()> {
        self.state.save(&self.memory)?;
        self.state.save(&self.health)?;
        self.state.save(&self.source.known())
    }

    async fn publish(&mut self, overview: Overview) -> anyhow::Result<()> {
        let before = self.board.overview();
        if overview == *before {
            return Ok(());
        }
        let offers = offer::offers(&overview.cards);
        offers.iter().try_for_each(|(resource, offer)| kubelet::check_size(resource, offer))?;
        overview.log_changes_since(&before);
        self.endpoints.publish(offers).await;
        self.board.show(overview);
        Ok(())
    }
}
