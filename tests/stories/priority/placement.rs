//! Which devices a workload's slices get.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shardgate_tests::{Cluster, assert_says, await_true};

use super::{holds, on, run_all};
use crate::reservations::{self, DEVICE_MIB, GPU, VALUES};
use crate::{pod, slice};

#[test]
#[ignore = "needs a cluster"]
fn replicas_are_kept_apart_and_a_pods_devices_are_alike() {
    let cluster = &reservations::cluster([2, 1, 1], VALUES);
    // The scheduler by itself would put them all beside this one.
    run_all(cluster, [slice("first", 100)]);
    let mut replica = slice("web", 1000);
    replica["metadata"]["annotations"] = json!({"shardgate.dev/spread": "replicas"});
    cluster.create(&deployment("web", 4, replica)).unwrap();
    assert_eq!(await_replicas(cluster, 4), [1, 1, 1, 1]);
    cluster.run("kubectl scale deployment web --replicas=6");
    assert_eq!(await_replicas(cluster, 6), [1, 1, 2, 2]);
    await_true("the holds to go", || holds(cluster).is_empty());
    cluster.run("kubectl delete deployment web --cascade=foreground; kubectl delete pod first");

    let cards = format!("20 a0 20 {DEVICE_MIB} ok\n21 a1 21 8000 ok\n22 a2 22 {DEVICE_MIB} ok\n");
    cluster.node(2).install_cards("nvidia", &cards);
    cluster.node(2).await_allocatable(GPU, 3);
    let pair = pod("pair", json!({GPU: 2, "nvidia.com/gpumem-percentage": 30}));
    let small = json!({"nvidia.com/devices": "1"});
    let mut on_small = on("node-2", slice("on-small", 100));
    on_small["metadata"]["annotations"] = small;
    run_all(cluster, [on_small]);
    run_all(cluster, [on("node-2", pair)]);
    assert_says(&cluster.devices_inside("pair"), &["/dev/nvidia20", "/dev/nvidia22"]);
}

pub(super) fn deployment(name: &str, replicas: u32, pod: Value) -> Value {
    let labels = json!({"app": name});
    let metadata = json!({"labels": labels, "annotations": pod["metadata"]["annotations"]});
    let template = json!({"metadata": metadata, "spec": pod["spec"]});
    let spec =
        json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec})
}

/// How many of them each device has, by what their containers see.
fn await_replicas(cluster: &Cluster, count: usize) -> Vec<usize> {
    await_true("the replicas", || {
        cluster.get("deployment web")["status"]["readyReplicas"] == count
    });
    let mut by_device = BTreeMap::<_, usize>::new();
    for name in cluster.run("kubectl get pods -l app=web -o name").lines() {
        *by_device.entry(cluster.devices_inside(name)).or_default() += 1;
    }
    let mut counts = Vec::from_iter(by_device.into_values());
    counts.sort();
    counts
}
