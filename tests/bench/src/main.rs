//! `make bench`. Each figure stands beside a yardstick that took turns with it in the same run.
//!
//! A wrong reply ends the run. A missed target does not: this is no test.
#![allow(clippy::unwrap_used)]

mod admission;
mod footprint;
mod load;
mod nodes;
mod plugin;
mod report;
mod reviews;
mod server;
mod socket;
mod yardstick;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use shardgate_daemon::process;
use shardgate_tests::{BINARIES, Cluster};
use tokio::runtime::{Builder, Runtime};

/// Measures Shardgate's release builds; without a command, in every way
#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    part: Option<Part>,
}

#[derive(Subcommand)]
enum Part {
    /// The webhook's reviews per second and memory
    Webhook,
    /// The plugin's calls, memory and time to register
    Plugin,
    /// On a throwaway cluster: the time added to a pod's creation, and memory as installed
    Cluster,
    /// Another device plugin beside ours; it is sent Allocate, so use one that serves no pods
    Peer { socket: PathBuf },
    #[command(hide = true)]
    Yardstick(Box<yardstick::Args>),
    /// These two run on the cluster's node.
    #[command(hide = true)]
    Admission,
    #[command(hide = true)]
    AddNodes,
}

fn main() -> ExitCode {
    match Cli::parse().part {
        None => [reviews::measure, plugin::measure, cluster].into_iter().for_each(|part| part()),
        Some(Part::Webhook) => reviews::measure(),
        Some(Part::Plugin) => plugin::measure(),
        Some(Part::Cluster) => cluster(),
        Some(Part::Peer { socket }) => return process::exit(plugin::beside(&socket)),
        Some(Part::Yardstick(args)) => return process::exit(yardstick::serve(*args)),
        Some(Part::Admission) => admission::measure(),
        Some(Part::AddNodes) => nodes::add(),
    }
    ExitCode::SUCCESS
}

/// A client on the calling thread adds no hand-over to what it times.
fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn cluster() {
    if let Err(reason) = Cluster::possible() {
        return println!("\nSKIPPED, the measures on a cluster: {reason}");
    }
    let cluster = Cluster::start();
    cluster.simulate_cards();
    let again = format!("SHARDGATE_BINARIES={} shardgate-bench", BINARIES.display());
    println!("\n{}", cluster.run(&format!("{again} admission")));
    footprint::as_installed(&cluster, &format!("{again} add-nodes"));
}
