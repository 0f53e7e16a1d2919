//! Whole devices and slices on one install, on three nodes.
//!
//! Node N has the NVIDIA cards `/dev/nvidiaN0` and up, all of one size.

mod churn;
mod ordinary;
mod policy;
mod scaling;

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Node, Setup, await_true};

use crate::{OURS, dry_run, pod, slice};

pub(crate) const GPU: &str = "nvidia.com/gpu";
pub(crate) const DEVICE_MIB: u64 = 16000;
const RESERVATIONS: &str = "pods -l app.kubernetes.io/component=reservation";

/// The webhook stays on the node that no story takes down.
pub(crate) const VALUES: &str = "
preset: dynamic
webhook: {nodeSelector: {kubernetes.io/hostname: node-1}}
config: {node: {quietPeriod: 1s, settlePeriod: 2s}}
";

/// `cards` is how many each node has.
pub(crate) fn cluster(cards: [u32; 3], values: &str) -> Cluster {
    let cluster = Cluster::for_story(Setup { nodes: 3, ..Setup::DEFAULT });
    let with_cards = || cluster.nodes().zip(cards).filter(|(_, count)| *count > 0);
    for (node, count) in with_cards() {
        let number = node.number;
        let card = |index| format!("{number}{index} a{index} {number}{index} {DEVICE_MIB} ok\n");
        node.install_cards("nvidia", &String::from_iter((0..count).map(card)));
    }
    cluster.create_runtime_classes();
    cluster.install(values);
    with_cards().for_each(|(node, count)| node.await_allocatable(GPU, count));
    await_true("the webhook to know of the devices", || dry_run(&cluster, &half("probe")).is_ok());
    cluster
}

pub(crate) fn whole(name: &str) -> Value {
    pod(name, json!({GPU: 1}))
}

fn half(name: &str) -> Value {
    pod(name, json!({"nvidia.com/gpumem-percentage": 50}))
}

pub(crate) fn reservations(cluster: &Cluster) -> Vec<Value> {
    cluster.get(&format!("-n shardgate-system {RESERVATIONS}"))["items"].as_array().unwrap().clone()
}

/// Waits until every device has gone back.
#[track_caller]
pub(crate) fn await_none(cluster: &Cluster) {
    for kind in [RESERVATIONS, "resourceslices", "resourceclaims -A"] {
        await_true(&format!("no {kind}"), || {
            cluster.run(&format!("{OURS} get {kind} -o name")).is_empty()
        });
    }
    cluster.nodes().for_each(|node| await_untouched(&node));
}

fn await_untouched(node: &Node<'_>) {
    await_true(&format!("{} to have all of its devices", node.name), || {
        let object = node.object();
        let devices = &object["metadata"]["annotations"]["shardgate.dev/dynamic-devices"];
        let devices = devices.as_str().unwrap_or_default();
        object["spec"]["taints"].is_null()
            && object["status"]["allocatable"][GPU] == object["status"]["capacity"][GPU]
            && devices.matches(r#""state":"free""#).count() == devices.matches("state").count()
    });
}

fn running_slice(cluster: &Cluster, name: &str, mib: u64) -> Value {
    cluster.create(&slice(name, mib)).unwrap();
    cluster.await_running(name)
}

/// The name of the webhook's pod that runs the planner.
pub(crate) fn leader(cluster: &Cluster) -> String {
    let lease = cluster.get("-n shardgate-system lease shardgate-planner");
    lease["spec"]["holderIdentity"].as_str().unwrap().split('_').next().unwrap().to_owned()
}

pub(crate) fn kill_leader(cluster: &Cluster) {
    let killed = leader(cluster);
    // Stopped, it can neither give up the Lease nor come back.
    cluster.run(&format!(
        "for pid in $(pgrep --full '^shardgate-webhook serve'); do
           if grep -qz HOSTNAME={killed} /proc/$pid/environ; then kill -STOP $pid; victim=$pid; fi
         done
         {OURS} delete pod {killed} --force; kill -KILL $victim"
    ));
}
