//! Pods of two priorities arrive and leave on a full cluster, with and without preemption. Then the
//! leader plans for 5,000 Nodes.
//!
//! In the first part all but the devices is real. The second has a stand-in API server.

mod api_server;
mod leader;
mod ledger;
mod load;

use serde_json::json;
use shardgate_tests::{Cluster, Setup};

use self::ledger::Outcome;
pub(crate) use self::load::run as run_load;
use crate::on_node;
use crate::report::{Samples, Target, figure, heading, row};

const NODES: u8 = 3;
const DEVICES_PER_NODE: u32 = 8;
const DEVICE_MIB: u64 = 16_000;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How long each of the two runs is measured
    #[arg(long, default_value_t = Self::default().minutes)]
    minutes: u64,

    /// Picks the pods and their order
    #[arg(long, default_value = "0")]
    seed: u64,

    /// Measure only the leader with 5,000 Nodes, which needs no cluster
    #[arg(long)]
    leader_only: bool,
}

impl Default for Args {
    fn default() -> Self {
        Self { minutes: 5, seed: 0, leader_only: false }
    }
}

pub(crate) fn measure(args: &Args) -> anyhow::Result<()> {
    leader::measure();
    if args.leader_only {
        return Ok(());
    }
    Cluster::possible().map_err(anyhow::Error::msg)?;
    let without = run(args, false);
    heading("Two priorities on a full cluster, without preemption");
    report(&without, [Target::None; 2]);
    let with = run(args, true);
    heading("The same production pods, with preemption");
    report(&with, [Target::AtMost(5.0), Target::AtMost(15.0)]);
    let lost = without.allocated_percent - with.allocated_percent;
    row("Capacity lost to preemption", lost, "points", Target::AtMost(2.0));
    count("Evictions", with.evictions, Target::None);
    count("  whose pod found other room before that was free", with.overtaken, Target::None);
    count(
        "  whose room was free, and went to no production pod",
        with.useless,
        Target::AtMost(0.0),
    );
    Ok(())
}

fn run(args: &Args, preemption: bool) -> Outcome {
    let cluster = Cluster::start(Setup { nodes: NODES, ..Setup::DEFAULT.with_stock_clocks() });
    for node in cluster.nodes() {
        let number = node.number;
        let card = |index| format!("{number}{index} a{index} {number}{index} {DEVICE_MIB} ok\n");
        node.install_cards("nvidia", &String::from_iter((0..DEVICES_PER_NODE).map(card)));
    }
    cluster.create_runtime_classes();
    cluster.install(
        &json!({"preset": "dynamic", "config": {"admission": {"preemption": preemption}}})
            .to_string(),
    );
    cluster.nodes().for_each(|node| node.await_allocatable("nvidia.com/gpu", DEVICES_PER_NODE));
    // The scheduler would otherwise still preempt whole devices for whole devices.
    let policy = if preemption { "PreemptLowerPriority" } else { "Never" };
    cluster.run(&format!(
        "kubectl create priorityclass production --value=1000 --preemption-policy={policy}"
    ));
    serde_json::from_str(&on_node(&cluster, "churn", &json!([args.minutes, args.seed]).to_string()))
        .unwrap()
}

fn report(outcome: &Outcome, targets: [Target; 2]) {
    waits("Production pods", &outcome.waits, targets);
    count("  still waiting at the end, and counted so", outcome.unbound, Target::None);
    if !outcome.waits_with_victims.is_empty() {
        waits("Those that had victims", &outcome.waits_with_victims, targets);
    }
    figure("Allocated capacity", outcome.allocated_percent, "%");
    figure("  without the pods that are being evicted", outcome.working_percent, "%");
}

fn waits(label: &str, seconds: &[f64], [median, tail]: [Target; 2]) {
    let mut waits = Samples::default();
    seconds.iter().for_each(|seconds| waits.add(*seconds));
    count(label, seconds.len(), Target::None);
    row("  bound after, beyond their victims' grace period, p50", waits.median(), "s", median);
    row("  p99", waits.percentile(99), "s", tail);
    figure("  the longest", waits.percentile(100), "s");
}

fn count(label: &str, count: usize, target: Target) {
    row(label, count as f64, "", target);
}
