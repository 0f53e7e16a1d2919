//! Who gets the room when there is too little, on three nodes with one device each.

mod faults;
mod idle;
mod limits;
mod placement;
mod streams;
mod table;

use std::collections::BTreeSet;

use serde_json::{Value, json};
use shardgate_tests::{Cluster, await_true};

use crate::operator::await_words;
use crate::reservations::{self, DEVICE_MIB, VALUES};
use crate::{OURS, slice};

const HALF: u64 = DEVICE_MIB / 2;
const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];

fn cluster() -> Cluster {
    with_classes(reservations::cluster([1, 1, 1], VALUES))
}

pub(crate) fn with_classes(cluster: Cluster) -> Cluster {
    cluster.run(
        "kubectl create priorityclass production --value=1000
         kubectl create priorityclass polite --value=1000 --preemption-policy=Never
         kubectl create priorityclass low --value=-10",
    );
    cluster
}

fn with(mut pod: Value, spec: Value) -> Value {
    json_patch::merge(&mut pod["spec"], &spec);
    pod
}

pub(crate) fn of_class(class: &str, pod: Value) -> Value {
    with(pod, json!({"priorityClassName": class}))
}

pub(crate) fn on(node: &str, pod: Value) -> Value {
    with(pod, json!({"nodeSelector": {"kubernetes.io/hostname": node}}))
}

/// It ends only with its grace period.
fn stubborn(seconds: u32, mut pod: Value) -> Value {
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", "trap '' TERM; sleep 9999"]);
    with(pod, json!({"terminationGracePeriodSeconds": seconds}))
}

fn create_all(cluster: &Cluster, pods: impl IntoIterator<Item = Value>) {
    let items = Vec::from_iter(pods);
    cluster.create(&json!({"apiVersion": "v1", "kind": "List", "items": items})).unwrap();
}

fn run_all(cluster: &Cluster, pods: impl IntoIterator<Item = Value>) {
    let pods = Vec::from_iter(pods);
    create_all(cluster, pods.clone());
    for pod in &pods {
        let namespace = pod["metadata"]["namespace"].as_str().unwrap_or("default");
        let name = pod["metadata"]["name"].as_str().unwrap();
        cluster.await_running(&format!("-n {namespace} {name}"));
    }
}

/// Two slices that fill each of these nodes, called like `node-1-a`.
fn halves(nodes: &[&str]) -> Vec<Value> {
    let pair = |node: &&str| ["a", "b"].map(|it| on(node, slice(&format!("{node}-{it}"), HALF)));
    nodes.iter().flat_map(pair).collect()
}

/// Each of the webhook's Events with this reason, as its pod's name and its message.
pub(crate) fn events(cluster: &Cluster, reason: &str) -> Vec<(String, String)> {
    let fields = format!("reason={reason},reportingComponent=shardgate-webhook");
    let list = cluster.get(&format!("events -A --field-selector {fields}"));
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let items = list["items"].as_array().unwrap().iter();
    items.map(|it| (text(&it["involvedObject"]["name"]), text(&it["message"]))).collect()
}

/// The names of the pods that the planner has preempted since the last [`reset`].
fn victims(cluster: &Cluster) -> Vec<String> {
    let names = BTreeSet::from_iter(events(cluster, "Preempted").into_iter().map(|it| it.0));
    names.into_iter().collect()
}

fn leaders_metrics(cluster: &Cluster) -> String {
    let leader = reservations::leader(cluster);
    cluster.run(&format!("{OURS} exec -q {leader} -- wget -qO- http://127.0.0.1:8080/metrics"))
}

fn holds(cluster: &Cluster) -> String {
    cluster.run(r"kubectl get nodes -o jsonpath='{..annotations.shardgate\.dev/holds}'")
}

fn reset(cluster: &Cluster) {
    cluster.run(
        "kubectl delete pods --all --grace-period=1
         kubectl delete events -A --field-selector reason=Preempted",
    );
    await_true("the holds to go", || holds(cluster).is_empty());
}

/// Creates a pod for which nothing may be evicted, and waits until `explain` says why.
#[track_caller]
fn assert_waits(cluster: &Cluster, pod: &Value, why: &str) {
    let name = pod["metadata"]["name"].as_str().unwrap();
    cluster.create(pod).unwrap();
    await_words(
        cluster,
        &format!("explain pod/{name}"),
        &["planner  Shardgate evicts nothing", why],
    );
    assert_eq!(victims(cluster), [""; 0]);
}
