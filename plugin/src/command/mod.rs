//! The command line.

mod cdi;
mod devices;
mod serve;

use std::io::{self, Write as _};
use std::path::PathBuf;
use std::time::Duration;

use shardgate_core::config::Config;
use shardgate_core::vendor::Vendor;

use crate::detect::{Detector, probe};
use crate::edits::{self, Equipped};
use crate::host::Host;
use crate::planner::Planner;
use crate::source::Source;
use crate::state::StateDir;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Offer the node's devices to the kubelet
    Serve(serve::Args),
    /// List the devices, with mode, resource, policy and health
    Devices(devices::Args),
    /// Print or write the CDI specs that we generate
    Cdi(cdi::Args),
    /// What the other commands start for each vendor
    #[command(hide = true)]
    Probe(ProbeArgs),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(args) => serve::run(args).await,
            Self::Devices(args) => devices::run(args).await,
            Self::Cdi(args) => cdi::run(args).await,
            Self::Probe(args) => {
                probe::run(&args.host.host()?, args.vendor, args.period.into(), &args.deadly)
            }
        }
    }
}

#[derive(Debug, clap::Args)]
pub struct ProbeArgs {
    #[arg(value_parser = |name: &str| Vendor::try_from(name.to_owned()))]
    vendor: Vendor,
    period: humantime::Duration,
    deadly: Vec<u32>,
    #[command(flatten)]
    host: HostArgs,
}

#[derive(Debug, clap::Args)]
struct HostArgs {
    /// Where the host's file system is seen
    #[arg(long, env = "SHARDGATE_HOST_ROOT", default_value = "/", value_name = "DIR")]
    host_root: PathBuf,

    /// The host path of a containerised driver; it is used while it exists
    #[arg(
        long,
        env = "SHARDGATE_DRIVER_ROOT",
        default_value = "/run/nvidia/driver",
        value_name = "DIR"
    )]
    driver_root: PathBuf,
}

/// Where the devices and the rules come from.
#[derive(Debug, clap::Args)]
struct NodeArgs {
    /// The configuration file; without one, each device is shared ten ways
    #[arg(long, env = "SHARDGATE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// Replaces detection, in the format of `gpustack-runtime detect --format json`
    #[arg(long, env = "SHARDGATE_INVENTORY", value_name = "FILE")]
    inventory: Option<PathBuf>,

    #[command(flatten)]
    host: HostArgs,

    /// Where our CDI specs go; others' are read from here and from the host's /etc/cdi
    #[arg(long, env = "SHARDGATE_CDI_DIR", default_value = "/var/run/cdi", value_name = "DIR")]
    cdi_dir: PathBuf,

    /// A directory that survives reboots, for the lock and what must be remembered
    #[arg(
        long,
        env = "SHARDGATE_STATE_DIR",
        default_value = "/var/lib/shardgate",
        value_name = "DIR"
    )]
    state_dir: PathBuf,
}

impl HostArgs {
    fn host(&self) -> anyhow::Result<Host> {
        Host::new(&self.host_root, &self.driver_root)
    }
}

impl NodeArgs {
    fn state(&self) -> StateDir {
        StateDir::new(&self.state_dir)
    }

    fn planner(&self) -> anyhow::Result<Planner> {
        Ok(Planner::new(self.host.host()?, self.cdi_dir.clone(), &self.state().files()))
    }

    fn source(&self, config: &Config) -> anyhow::Result<Source> {
        if let Some(path) = &self.inventory {
            return Source::inventory(path);
        }
        // Even a short quiet period should span several probes.
        let period = (config.node.quiet_period.0 / 4)
            .clamp(Duration::from_millis(200), Duration::from_secs(2));
        Ok(Source::Detection(Detector::start(&self.host.host()?, period, self.state().load())))
    }

    /// For commands that look once.
    async fn devices(&self, config: &Config) -> anyhow::Result<Vec<Equipped>> {
        let mut source = self.source(config)?;
        while !source.is_settled() {
            source.tick().await;
        }
        source.problems().iter().for_each(|problem| eprintln!("warning: {problem}"));
        Ok(edits::equip(&self.host.host()?, source.devices()))
    }
}

/// Unlike `println!`, this does not panic when the reader has seen enough.
fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
