//! `make bench`. Each figure stands beside a yardstick that took turns with it in the same run.
//!
//! A wrong reply ends the run. A missed target does not: this is no test.
#![allow(clippy::unwrap_used)]

mod admission;
mod api;
mod burst;
mod churn;
mod footprint;
mod load;
mod nodes;
mod packing;
mod plugin;
mod report;
mod reviews;
mod sampling;
mod scale;
mod server;
mod socket;
mod yardstick;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use shardgate_daemon::process;
use shardgate_tests::{BINARIES, Cluster, Setup};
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
    /// The processor time that sampling usage costs
    Usage,
    /// On a throwaway cluster: the time added to a pod's creation, and memory as installed
    Cluster,
    /// How much of a cluster's GPUs the stock scheduler gives out, in each mode
    Packing(packing::Args),
    /// How soon production pods displace batch ones, and what one plan takes with 5,000 Nodes
    Churn(churn::Args),
    /// How soon a burst of pods runs, in each mode
    Start,
    /// The plugin's memory on a busy node; requests, admission and commands with 500 and 5,000 Nodes
    Scale,
    /// Another device plugin beside ours; it is sent Allocate, so use one that serves no pods
    Peer { socket: PathBuf },
    #[command(hide = true)]
    Yardstick(Box<yardstick::Args>),
    #[command(hide = true, subcommand)]
    OnNode(OnNode),
}

/// The steps that must run inside the cluster's network.
#[derive(Subcommand)]
enum OnNode {
    Admission,
    AddNodes {
        count: usize,
        #[arg(long)]
        like_this_one: bool,
    },
    Admit,
    Kubelet {
        status: PathBuf,
    },
    Bursts,
    Pack,
    Churn,
}

fn main() -> ExitCode {
    match Cli::parse().part {
        None => return process::exit(everything()),
        Some(Part::Webhook) => reviews::measure(),
        Some(Part::Plugin) => plugin::measure(),
        Some(Part::Usage) => sampling::measure(),
        Some(Part::Cluster) => cluster(),
        Some(Part::Packing(args)) => return process::exit(packing::measure(&args)),
        Some(Part::Churn(args)) => return process::exit(churn::measure(&args)),
        Some(Part::Start) => burst::measure(),
        Some(Part::Scale) => scale::measure(),
        Some(Part::Peer { socket }) => return process::exit(plugin::beside(&socket)),
        Some(Part::Yardstick(args)) => return process::exit(yardstick::serve(*args)),
        Some(Part::OnNode(step)) => match step {
            OnNode::Admission => admission::measure(),
            OnNode::AddNodes { count, like_this_one } => nodes::add(count, like_this_one),
            OnNode::Admit => scale::admit(),
            OnNode::Kubelet { status } => {
                nodes::serve_as_kubelet(fs::read_to_string(status).unwrap())
            }
            OnNode::Bursts => burst::take_turns(),
            OnNode::Pack => packing::pack(),
            OnNode::Churn => churn::run_load(),
        },
    }
    ExitCode::SUCCESS
}

fn everything() -> anyhow::Result<()> {
    [reviews::measure, plugin::measure, sampling::measure].into_iter().for_each(|part| part());
    if let Err(reason) = Cluster::possible() {
        println!("\nSKIPPED, the measures on a cluster: {reason}");
        return Ok(());
    }
    [cluster, burst::measure, scale::measure].into_iter().for_each(|part| part());
    churn::measure(&churn::Args::default())?;
    packing::measure(&packing::Args::default())
}

/// A client on the calling thread adds no hand-over to what it times.
fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn cluster() {
    let cluster = Cluster::start(Setup {
        mutating_policies: true,
        capacity_gate: false,
        ..Setup::DEFAULT.with_stock_clocks()
    });
    cluster.simulate_cards();
    println!("\n{}", on_node(&cluster, "admission", ""));
    footprint::as_installed(&cluster);
}

/// Runs one of the steps in [`OnNode`], and returns what it printed.
fn on_node(cluster: &Cluster, step: &str, input: &str) -> String {
    let command =
        format!("SHARDGATE_BINARIES={} shardgate-bench on-node {step}", BINARIES.display());
    cluster.try_run(&command, input).unwrap_or_else(|said| panic!("{step}: {said}"))
}
