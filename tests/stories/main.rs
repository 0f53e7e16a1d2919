//! The shipped manifests on a real API server, scheduler, kubelet and containerd.
//!
//! The cards are simulated. Each story gets new nodes, under a control plane that stories take turns
//! to use, so it may run alone and in any order. All but those in `busy` may run beside others.
#![allow(clippy::unwrap_used)]

mod admission;
mod answers;
mod availability;
mod busy;
mod cases;
mod churn;
mod demo;
mod dynamic;
mod guards;
mod hardware;
mod injection;
mod install;
mod manual;
mod nodes;
mod nvidia_toolkit;
mod operator;
mod ops_ports;
mod platforms;
mod priority;
mod relayout;
mod rendered;
mod reservations;
mod resilience;
mod reuse;
mod rivals;
mod scheduled;
mod sharing;
mod slices;
mod tenant_log;
mod tenants;
mod upgrade;
mod usage;
mod vendors;

use std::fs;

use serde_json::{Value, json};
use shardgate_tests::{CARDS, Cluster, Setup, repository, yaml};

const SHARED: &str = "nvidia.com/gpu.shared";

const OURS: &str = "kubectl -n shardgate-system";

/// A number from the environment, by which `make soak` asks for a longer run.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn simulated() -> Value {
    yaml(&fs::read_to_string(repository("manifests/examples/simulated.yaml")).unwrap())
}

fn installed(values: &Value) -> Cluster {
    installed_on(Setup::DEFAULT, values)
}

fn installed_on(setup: Setup, values: &Value) -> Cluster {
    let cluster = Cluster::for_story(setup);
    cluster.simulate_cards();
    cluster.install(&values.to_string());
    cluster
}

/// The pod as it would be stored.
fn dry_run(cluster: &Cluster, pod: &Value) -> Result<Value, String> {
    let output =
        cluster.try_run("kubectl create --dry-run=server -o json -f -", &pod.to_string())?;
    Ok(serde_json::from_str(&output[output.find("{\n").unwrap()..]).unwrap())
}

fn slice(name: &str, mib: u64) -> Value {
    pod(name, json!({"nvidia.com/gpu.sliced": 1, "nvidia.com/gpu.sliced.memory-mib": mib}))
}

fn pod(name: &str, limits: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"containers": [{
        "name": "main", "image": "busybox:1.37", "resources": {"limits": limits},
    }]}})
}

/// Its image sets `NVIDIA_VISIBLE_DEVICES=all`.
fn greedy_pod(name: &str, limits: Value) -> Value {
    let mut pod = pod(name, limits);
    pod["spec"]["containers"][0]["image"] = json!("greedy:1");
    pod
}

/// Runs kubectl with a token like the one that the plugin on `node-1` has.
fn as_plugin(cluster: &Cluster) -> impl Fn(&str) -> Result<String, String> {
    let ours = "kubectl -n shardgate-system";
    let pod = cluster.run(&format!("{ours} get pods -l app.kubernetes.io/component=plugin --field-selector spec.nodeName=node-1 -o jsonpath='{{.items[0].metadata.name}}'"));
    let token = cluster.run(&format!(
        "{ours} create token shardgate-plugin --bound-object-kind=Pod --bound-object-name={pod}"
    ));
    move |command| cluster.try_run(&format!("kubectl --token={token} {command}"), "")
}

/// One node with NVIDIA's stand-in driver and two cards, and without Shardgate.
fn with_driver() -> Cluster {
    let cluster = Cluster::for_story(Setup::DEFAULT);
    cluster.simulate_cards();
    cluster.node(1).install_cards("nvidia", CARDS);
    cluster
}
