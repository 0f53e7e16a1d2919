//! The command line.

mod serve;

use std::path::PathBuf;

use anyhow::ensure;

use crate::host::Host;
use crate::planner::Planner;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Offer the node's devices to the kubelet
    Serve(serve::Args),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(args) => serve::run(args).await,
        }
    }
}

/// Where the devices and the rules come from.
#[derive(Debug, clap::Args)]
struct NodeArgs {
    /// The configuration file; without one, each device is shared ten ways
    #[arg(long, env = "SHARDGATE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// The devices, in the format of `gpustack-runtime detect --format json`; edits apply live
    #[arg(long, env = "SHARDGATE_INVENTORY", value_name = "FILE")]
    inventory: Option<PathBuf>,

    /// Where the host's file system is seen
    #[arg(long, env = "SHARDGATE_HOST_ROOT", default_value = "/", value_name = "DIR")]
    host_root: PathBuf,

    /// Where our CDI specs go; others' are read from here and from the host's /etc/cdi
    #[arg(long, env = "SHARDGATE_CDI_DIR", default_value = "/var/run/cdi", value_name = "DIR")]
    cdi_dir: PathBuf,

    /// This node's name; without it, its labels and container runtime are unknown
    #[arg(long, env = "SHARDGATE_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
}

impl NodeArgs {
    fn planner(&self) -> anyhow::Result<Planner> {
        let root = &self.host_root;
        ensure!(root.is_dir(), "--host-root {} is not a directory", root.display());
        Planner::new(self.config.clone(), Host::new(root.clone()), self.cdi_dir.clone())
    }
}
