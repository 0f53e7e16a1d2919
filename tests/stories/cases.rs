//! Failures that users of other plugins have reported, and that only a real kubelet can show.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, await_true};

use super::{OURS, SHARED, installed, pod, simulated};

fn values(rule: Value) -> Value {
    let mut values = simulated();
    values["config"]["devices"] = json!([{"match": {"index": 2}, "mode": "hidden"}, rule]);
    values
}

fn phases(cluster: &Cluster, phase: &str) -> usize {
    cluster.run("kubectl get pods -o jsonpath='{.items[*].status.phase}'").matches(phase).count()
}

#[test]
#[ignore = "needs a cluster"]
fn a_shard_that_an_init_container_took_is_joined_by_another_card_and_outlives_a_cut() {
    let shards = |count: u32| {
        values(json!({"shards": count, "allocation": "cdi", "placement": "pack"})).to_string()
    };
    let cluster = installed(&shards(1).parse().unwrap());
    cluster.install(&shards(4));
    cluster.await_allocatable(SHARED, 8);
    let mut first = pod("first", json!({SHARED: 2}));
    first["spec"]["initContainers"] = json!([{"name": "i", "image": "busybox:1.37", "command": ["true"], "resources": {"limits": {SHARED: 1}}}]);
    cluster.create(&first).unwrap();
    cluster.await_running("first");
    assert_eq!(cluster.inside("first", "echo /dev/nvidia?"), "/dev/nvidia0 /dev/nvidia1");

    // It holds every high ID.
    cluster.create(&pod("high", json!({SHARED: 6}))).unwrap();
    let container =
        || cluster.await_running("high")["status"]["containerStatuses"][0]["containerID"].take();
    let before = container();
    cluster.install(&shards(2));
    cluster.await_allocatable(SHARED, 4);
    cluster.node(1).restart("kubelet");
    cluster.create(&pod("late", json!({SHARED: 1}))).unwrap();
    cluster.create(&pod("plain", json!({}))).unwrap();
    cluster.await_running("plain");
    cluster.await_allocatable(SHARED, 4);
    assert_eq!(cluster.get("node node-1")["status"]["capacity"][SHARED], "8");
    assert_eq!(
        (container(), phases(&cluster, "Pending"), phases(&cluster, "Failed")),
        (before, 1, 0)
    );
    cluster.run("kubectl delete pod high");
    cluster.await_running("late");
}

#[test]
#[ignore = "needs a cluster"]
fn forty_pods_start_after_a_forced_deletion_and_a_kill() {
    let cluster = installed(&values(json!({"shards": 20, "allocation": "cdi"})));
    cluster.await_allocatable(SHARED, 40);
    // A stopped plugin keeps the kubelet's call open.
    cluster.run("pkill -STOP --full '^shardgate-plugin serve'");
    cluster.create(&pod("doomed", json!({SHARED: 1}))).unwrap();
    await_true("the binding", || cluster.get("pod doomed")["spec"]["nodeName"].is_string());
    cluster
        .run("sleep 1; kubectl delete pod doomed --force; pkill -KILL --full '^shardgate-plugin '");
    await_true("a new plugin", || {
        let status = &cluster.get("-n shardgate-system pods -l app.kubernetes.io/component=plugin")
            ["items"][0]["status"]["containerStatuses"][0];
        status["restartCount"] == 1 && status["ready"] == true
    });
    let pods = Vec::from_iter((0..40).map(|n| pod(&format!("p{n}"), json!({SHARED: 1}))));
    cluster.create(&json!({"apiVersion": "v1", "kind": "List", "items": pods})).unwrap();
    await_true("every ID to be held", || phases(&cluster, "Running") == 40);
    assert!(
        !cluster.run(&format!("{OURS} logs daemonset/shardgate-plugin")).contains("refused an")
    );
}
