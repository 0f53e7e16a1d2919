//! How much of a cluster's GPUs the stock scheduler gives out in each mode.
//!
//! This is the experiment of "Beware of Fragmentation" (Weng et al., USENIX ATC 2023): pods arrive
//! in random order and never leave, until they have asked for 130% of the GPUs. The API server, the
//! scheduler and both of our servers are real, and the kubelets are stand-ins.

mod kubelet;
mod nodes;
mod pods;
mod trace;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::ValueEnum;
use kube::Client;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardgate_tests::{Cluster, RUNTIME, Setup, await_true};

use self::trace::Trace;
use crate::on_node;

/// A trace has no sizes. With this one, a thousandth of a device is a whole number of MiB.
const DEVICE_MIB: u32 = 16_000;
/// The model of the devices that `pre-cut` cuts, which are one in eight.
const HALVED: &str = "Halved";
/// Enough to keep the scheduler busy, and few enough to keep the pods roughly in order.
const AT_ONCE: usize = 8;

#[derive(Default, clap::Args)]
pub(crate) struct Args {
    /// A CSV file with the columns cpu_milli, memory_mib, gpu and model [default: a seeded trace]
    #[arg(long, value_name = "CSV", requires = "pods")]
    nodes: Option<PathBuf>,

    /// A CSV file with the columns cpu_milli, memory_mib, num_gpu, gpu_milli and gpu_spec
    #[arg(long, value_name = "CSV", requires = "nodes")]
    pods: Option<PathBuf>,

    /// Take only every Nth node [default: so that about 120 are left]
    #[arg(long, value_name = "N")]
    every: Option<NonZeroUsize>,

    /// Picks the pods and their order
    #[arg(long, default_value = "0")]
    seed: u64,

    /// How many pods may wait for a decision. The paper has 1, which takes longer [default: 8]
    #[arg(long, value_name = "N")]
    at_once: Option<NonZeroUsize>,

    /// Run only this mode
    #[arg(long)]
    mode: Option<Mode>,

    /// Give the scheduler manifests/scheduler-profile.yaml
    #[arg(long)]
    profile: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
enum Mode {
    Whole,
    PreCut,
    Dynamic,
}

pub(crate) fn measure(args: &Args) -> anyhow::Result<()> {
    let mut random = fastrand::Rng::with_seed(args.seed);
    let all = match args.nodes.as_ref().zip(args.pods.as_ref()) {
        Some((nodes, pods)) => Trace::read(nodes, pods)?,
        None => Trace::invent(&mut random),
    };
    let every = args.every.map_or((all.nodes.len() / 120).max(1), NonZeroUsize::get);
    let trace = all.experiment(every, &mut random)?;
    let at_once = args.at_once.map_or(AT_ONCE, NonZeroUsize::get);
    println!(
        "\nCapacity allocated by {}: {} pods on {} GPUs, taking 1 in {every} of {} nodes",
        if args.profile { "the scheduler with our profile" } else { "the default scheduler" },
        trace.pods.len(),
        trace.gpus(),
        all.nodes.len()
    );
    Cluster::possible().map_err(anyhow::Error::msg)?;
    for mode in Mode::value_variants().iter().filter(|it| args.mode.is_none_or(|only| only == **it))
    {
        let cluster = Cluster::start(Setup::DEFAULT.with_stock_clocks());
        cluster.simulate_cards();
        await_true("the real node to take pods", || {
            cluster.get("node node-1")["spec"]["taints"].is_null()
        });
        // The first would taint Nodes that never report, and the rate limit would only slow the run.
        let flags = ["--controllers=*,-node-lifecycle-controller", "--kube-api-qps=500"];
        cluster.restart_with("controllers", &flags);
        if args.profile {
            cluster.run_on_control_plane(r#"echo "clientConnection: {kubeconfig: $KUBECONFIG}" | cat manifests/scheduler-profile.yaml - >/run/profile.yaml"#);
            cluster.restart_with("scheduler", &["--config=/run/profile.yaml"]);
        }
        let values = json!({"plugin": {"enabled": false}, "config": mode.config()});
        let helm = "helm install shardgate manifests/chart -n shardgate-system --create-namespace --wait --timeout 90s -f -";
        cluster.try_run(helm, &values.to_string()).unwrap();
        cluster.run("kubectl cordon node-1");
        println!("{}", on_node(&cluster, "pack", &json!([mode, trace, at_once]).to_string()));
    }
    Ok(())
}

/// This runs on the cluster's node, and reads its arguments from standard input.
pub(crate) fn pack() {
    let (mode, trace, at_once): (Mode, Trace, usize) =
        serde_json::from_reader(std::io::stdin().lock()).unwrap();
    let client = RUNTIME.block_on(Client::try_default()).unwrap();
    let agents = nodes::add(&client, mode, &trace.nodes);
    let submit = || RUNTIME.block_on(pods::submit(&client, mode, &trace.pods, at_once));
    let load = kubelet::serve_while(&client, agents, submit);
    let (milli, excess) = RUNTIME.block_on(pods::allocated_milli(&client, mode));
    let name = mode.to_possible_value().unwrap();
    println!("{:<8} {:.1}%", name.get_name(), milli as f64 / 10.0 / trace.gpus() as f64);
    println!("  {load}");
    if excess > 0 {
        println!("  left out: {excess} shares of devices that had no room for them");
    }
}

impl Mode {
    fn config(self) -> Value {
        let unenforced = json!({"required": false});
        let mut rules = match self {
            Self::Whole => vec![json!({"mode": "whole"})],
            Self::PreCut => vec![
                json!({"match": {"model": HALVED}, "mode": "sliced", "slices": ["half", "half"], "enforcer": unenforced}),
                json!({"mode": "whole"}),
            ],
            Self::Dynamic => vec![json!({"mode": "dynamic", "shards": 20, "enforcer": unenforced})],
        };
        rules.iter_mut().for_each(|rule| rule["allocation"] = json!("cdi"));
        json!({"slices": {"half": {"memory": format!("{}Mi", DEVICE_MIB / 2), "cores": "50%"}}, "devices": rules})
    }
}
