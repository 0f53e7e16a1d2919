//! The command line.

mod args;
mod cdi;
mod check;
mod devices;
mod handover;
mod preview;
mod serve;
mod supervise;

use std::io::{self, Write as _};

use shardgate_core::vendor::Vendor;

use self::args::HostArgs;
use crate::observe::discovery::probe;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Offer the node's devices to the kubelet
    Serve(serve::PluginArgs),
    /// Run `serve` with these flags, and keep a spare that takes over if it crashes
    Supervise(serve::PluginArgs),
    /// List the devices, with mode, resource, policy and health
    Devices(devices::DevicesArgs),
    /// Print or write the CDI specs that we generate
    Cdi(cdi::CdiArgs),
    /// Check that this node could serve pods; exits with 1 if not
    Check(check::CheckArgs),
    /// What the other commands start for each vendor
    #[command(hide = true)]
    Probe(ProbeArgs),
    /// Print libshardgate_limits.so, for packaging
    #[command(hide = true)]
    LimitsLibrary,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(args) => serve::run(args).await,
            Self::Supervise(_) => supervise::run().await,
            Self::Devices(args) => devices::run(args).await,
            Self::Cdi(args) => cdi::run(args).await,
            Self::Check(args) => check::run(args).await,
            Self::LimitsLibrary => {
                io::stdout().write_all(shardgate_limits::LIBRARY)?;
                Ok(io::stdout().flush()?)
            }
            Self::Probe(ProbeArgs { vendor, period, crashing, after_crash, usage, host }) => {
                probe::run(&host.host()?, vendor, period.into(), &crashing, after_crash, usage)
            }
        }
    }
}

#[derive(Debug, clap::Args)]
pub struct ProbeArgs {
    #[arg(value_parser = |name: &str| Vendor::try_from(name.to_owned()))]
    vendor: Vendor,
    period: humantime::Duration,
    crashing: Vec<probe::Question>,
    #[arg(long)]
    after_crash: bool,
    #[arg(long)]
    usage: bool,
    #[command(flatten)]
    host: HostArgs,
}
