//! The flags that several commands share, and what is built from them.

use std::fmt::Display;
use std::io::{self, Write as _};
use std::path::PathBuf;

use shardgate_core::config::Config;

use crate::observe::discovery::{Sampling, Source};
use crate::observe::host::Host;
use crate::store::StateDir;

#[derive(Debug, clap::Args)]
pub(super) struct HostArgs {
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
pub(super) struct NodeArgs {
    /// The configuration file; without one, each device is shared ten ways
    #[arg(long, env = "SHARDGATE_CONFIG", value_name = "FILE")]
    pub(super) config: Option<PathBuf>,

    /// Replaces detection, in the format of `gpustack-runtime detect --format json`
    #[arg(long, env = "SHARDGATE_INVENTORY", value_name = "FILE")]
    inventory: Option<PathBuf>,

    #[command(flatten)]
    pub(super) host: HostArgs,

    /// Where our CDI specs go; others' are read from here and from the host's /etc/cdi
    #[arg(long, env = "SHARDGATE_CDI_DIR", default_value = "/var/run/cdi", value_name = "DIR")]
    pub(super) cdi_dir: PathBuf,

    /// A directory that survives reboots, for the lock and what must be remembered
    #[arg(
        long,
        env = "SHARDGATE_STATE_DIR",
        default_value = "/var/lib/shardgate",
        value_name = "DIR"
    )]
    pub(super) state_dir: PathBuf,
}

impl HostArgs {
    pub(super) fn host(&self) -> anyhow::Result<Host> {
        Host::new(&self.host_root, &self.driver_root)
    }
}

impl NodeArgs {
    pub(super) fn state(&self) -> StateDir {
        StateDir::new(&self.state_dir)
    }

    pub(super) fn source(
        &self,
        config: &Config,
        sampling: Option<Sampling>,
    ) -> anyhow::Result<Source> {
        if let Some(path) = &self.inventory {
            return Source::inventory(path);
        }
        Ok(Source::detect(&self.host.host()?, config, self.state().load(), sampling))
    }

    /// Waits for the first complete search, for commands that print once and exit.
    pub(super) async fn settled_source(&self, config: &Config) -> anyhow::Result<Source> {
        let mut source = self.source(config, None)?;
        while !source.is_settled() {
            source.tick().await;
        }
        Ok(source)
    }
}

pub(super) fn warn(warnings: impl IntoIterator<Item = impl Display>) {
    warnings.into_iter().for_each(|warning| eprintln!("warning: {warning}"));
}

/// Unlike `println!`, this does not panic when the reader closes the pipe, as `head` does.
pub(super) fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
