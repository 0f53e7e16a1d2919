//! Why a pod waits and how much room is left, on three nodes with mixed devices.

mod agreement;
mod dashboards;
mod habits;

use serde_json::Value;
use shardgate_tests::{Cluster, Setup, await_true, yaml};

use crate::{dry_run, slice};

/// Each node's cards, as their bus, UUID, minor number and MiB.
const CARDS: [&str; 3] = [
    "10 a0 10 16000 ok\n11 a1 11 16000 ok\n12 a2 12 40000 ok",
    "20 b0 20 24000 ok\n21 b1 21 24000 ok\n22 b2 22 24000 ok\n23 b3 23 24000 ok",
    "30 c0 30 46068 ok\n31 c1 31 80000 ok",
];
/// The last card of `node-2` has two replicas. All others are dynamic, for up to three holders.
const VALUES: &str = "
preset: dynamic
config:
  node: {quietPeriod: 1s, settlePeriod: 1s}
  admission: {memoryQuota: true}
  devices:
    - {match: {index: 3}, mode: shared, shards: 2, allocation: cdi}
    - {mode: dynamic, shards: 3, allocation: cdi, enforcer: {required: false}}
";
const LOST_CLAIM: &str = "Kubernetes has lost track of one of its claims";

/// `node-3` has the taint `dedicated`.
fn cluster() -> Cluster {
    let cluster = Cluster::for_story(Setup { nodes: 3, ..Setup::DEFAULT });
    cluster.nodes().zip(CARDS).for_each(|(node, cards)| node.install_cards("nvidia", cards));
    cluster.create_runtime_classes();
    cluster.install(VALUES);
    cluster
        .nodes()
        .zip([3, 3, 2])
        .for_each(|(node, count)| node.await_allocatable("nvidia.com/gpu", count));
    cluster.node(2).await_allocatable(crate::SHARED, 2);
    cluster.run("kubectl taint node node-3 dedicated=research:NoSchedule");
    await_true("the webhook to know of the devices", || {
        let stored = dry_run(&cluster, &slice("probe", 70000));
        stored.is_ok_and(|pod| pod.to_string().contains("has the taint dedicated"))
    });
    cluster
}

/// What a command prints as JSON, and whether its exit code was 0.
fn ask(cluster: &Cluster, command: &str, input: &str) -> (Value, bool) {
    let outcome = cluster.try_run(&format!("kubectl-shardgate {command} -o json"), input);
    let is_fine = outcome.is_ok();
    (yaml(&outcome.unwrap_or_else(|said| said)), is_fine)
}
