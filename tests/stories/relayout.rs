//! A card changes its mode under running and queued pods.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Setup, assert_says, await_true};

use super::{SHARED, as_plugin, installed, installed_on, pod, simulated};

const WHOLE: &str = "nvidia.com/gpu";
const HALF: &str = "nvidia.com/gpu.sliced.half";

/// Cards 0 and 1 have three shards each, unless card 0 is sliced.
fn values(sliced: bool) -> Value {
    let mut values = simulated();
    let cut =
        json!({"mode": "sliced", "slices": ["half", "half"], "enforcer": {"required": false}});
    let mut first = if sliced { cut } else { json!({"shards": 3}) };
    json_patch::merge(&mut first, &json!({"match": {"uuid": "GPU-sim-0"}, "allocation": "cdi"}));
    values["config"] = json!({
        "slices": {"half": {"memory": "50%"}},
        "devices": [first, {"match": {"uuid": "GPU-sim-1"}, "shards": 3, "allocation": "cdi"}, {"mode": "hidden"}],
    });
    values
}

/// Appends to a log on the node when it starts and ends, so that no moment goes unobserved.
fn tenant(name: &str, resource: &str, until: &str) -> Value {
    let kind = if resource == HALF { "slice" } else { "shard" };
    let note = |what| format!("echo {what} {kind} /dev/nvidia? >>/log/tenants");
    let mut pod = pod(name, json!({resource: 1}));
    let script = format!("{}; {until}; {}", note("start"), note("end"));
    let container = json!({"command": ["sh", "-c", script], "volumeMounts": [{"name": "log", "mountPath": "/log"}]});
    json_patch::merge(&mut pod["spec"]["containers"][0], &container);
    json_patch::merge(
        &mut pod["spec"],
        &json!({"restartPolicy": "Never", "volumes": [{"name": "log", "hostPath": {"path": "/run/log"}}]}),
    );
    pod
}

fn create_all(cluster: &Cluster, pods: impl Iterator<Item = Value>) {
    cluster
        .create(&json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(pods)}))
        .unwrap();
}

#[track_caller]
fn count(cluster: &Cluster, phase: &str) -> usize {
    let phases = cluster.run("kubectl get pods -o jsonpath='{.items[*].status.phase}'");
    assert!(!phases.contains("Failed"), "{}", cluster.run("kubectl get pods"));
    phases.matches(phase).count()
}

#[test]
#[ignore = "needs a cluster"]
fn a_card_goes_from_shared_to_sliced_and_no_pod_fails() {
    let cluster = installed_on(Setup::DEFAULT.with_stock_clocks(), &values(false));
    cluster.run("mkdir /run/log");
    cluster.await_allocatable(SHARED, 6);
    // Two stay through the change, one on each card. The rest come and go all the while.
    for name in ["stayer-0", "stayer-1"] {
        cluster
            .create(&tenant(name, SHARED, "until [ -e /log/leave ]; do sleep 0.2; done"))
            .unwrap();
        cluster.await_running(name);
    }
    create_all(&cluster, (0..32).map(|n| tenant(&format!("queued-{n}"), SHARED, "sleep 1")));
    await_true("the queue to move", || count(&cluster, "Succeeded") > 0);

    let ours = || {
        cluster.run("kubectl -n shardgate-system get pods -o jsonpath='{.items[*].status.containerStatuses[*].containerID}'")
    };
    let (before, began) = (ours(), Instant::now());
    let patch = json!({"data": {"config.yaml": values(true)["config"].to_string()}});
    cluster
        .try_run(
            "kubectl -n shardgate-system patch configmap shardgate --patch-file /dev/stdin",
            &patch.to_string(),
        )
        .unwrap();
    let is_tainted = || !cluster.get("node node-1")["spec"]["taints"].is_null();
    await_true("the taint", is_tainted);
    let tainted = began.elapsed();
    assert!(count(&cluster, "Pending") >= 10, "the queue ran out before the change");
    create_all(&cluster, (0..3).map(|n| tenant(&format!("slice-{n}"), HALF, "sleep 1")));
    await_true("the taint to go", || !is_tainted());
    println!("tainted after {tainted:?}, until {:?}", began.elapsed());
    cluster.await_allocatable(SHARED, 3);

    // Longer than the settling period: only the stayer keeps the slices away.
    std::thread::sleep(Duration::from_secs(15));
    assert!(cluster.get("node node-1")["status"]["capacity"][HALF].is_null());
    assert_eq!(
        cluster.run("kubectl get pods stayer-0 stayer-1 -o jsonpath='{.items[*].status.phase}'"),
        "Running Running"
    );
    cluster.run("touch /run/log/leave");
    for done in [20, 30, 37] {
        await_true("all pods to complete", || count(&cluster, "Succeeded") >= done);
    }
    assert_eq!(ours(), before, "neither binary was restarted");

    let (mut shards, mut slices, mut sliced) = (0, 0, 0);
    for line in cluster.run("grep nvidia0 /run/log/tenants").lines() {
        let step = if line.starts_with("start") { 1 } else { -1 };
        *(if line.contains("slice") { &mut slices } else { &mut shards }) += step;
        sliced += usize::from(line.starts_with("start slice"));
        assert!(
            shards <= 3 && slices <= 2 && (shards == 0 || slices == 0),
            "{shards} shards, {slices} slices"
        );
    }
    assert_eq!(sliced, 3);
}

#[test]
#[ignore = "needs a cluster"]
fn the_plugin_may_change_only_its_taint_on_its_own_node() {
    let cluster = installed(&simulated());
    cluster
        .create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-2"}}))
        .unwrap();
    cluster.run("kubectl taint node node-1 theirs:PreferNoSchedule");
    let as_plugin = as_plugin(&cluster);

    as_plugin("taint node node-1 shardgate.dev/relayout:NoSchedule").unwrap();
    as_plugin("taint node node-1 shardgate.dev/relayout-").unwrap();
    let refused = as_plugin("taint node node-2 shardgate.dev/relayout:NoSchedule").unwrap_err();
    assert_says(&refused, &["only the Node that it runs on"]);
    as_plugin("label node node-1 shardgate.dev/amd.count=1").unwrap();
    as_plugin("annotate node node-1 shardgate.dev/cordon=GPU-absent").unwrap();
    assert_says(&as_plugin("label node node-1 a=b").unwrap_err(), &["only the labels"]);
    for command in [
        "annotate node node-1 a=b",
        "annotate node node-1 vnpu/mutex.lock=x",
        "annotate node node-1 shardgate.dev/cordon-",
        "cordon node-1",
        "taint node node-1 theirs-",
        "taint node node-1 shardgate.dev/relayout:NoExecute",
    ] {
        assert_says(&as_plugin(command).unwrap_or_else(|refusal| refusal), &["only the taint"]);
    }
    assert_eq!(
        cluster.get("validatingadmissionpolicy shardgate-plugin")["status"]["typeChecking"],
        json!({})
    );
}

#[test]
#[ignore = "needs a cluster"]
fn a_cordon_spares_its_holder_at_a_kubelet_restart_and_outlives_the_node_object() {
    let cluster = installed_on(Setup::DEFAULT.with_stock_clocks(), &simulated());
    let mut holder = pod("holder", json!({WHOLE: 1}));
    let mut init = holder["spec"]["containers"][0].clone();
    json_patch::merge(&mut init, &json!({"name": "init", "command": ["true"]}));
    holder["spec"]["initContainers"] = json!([init]);
    cluster.await_allocatable(WHOLE, 1);
    cluster.create(&holder).unwrap();
    let container =
        || cluster.await_running("holder")["status"]["containerStatuses"][0]["containerID"].take();
    let before = container();
    let is_tainted = || !cluster.get("node node-1")["spec"]["taints"].is_null();
    let await_withdrawal = || {
        await_true("the taint", is_tainted);
        await_true("the taint to go", || !is_tainted());
        cluster.await_allocatable(WHOLE, 0);
    };
    cluster.run("kubectl shardgate cordon node-1 nvidia/2");
    await_withdrawal();
    cluster.node(1).restart("kubelet");
    await_withdrawal();
    assert_eq!(container(), before);

    // Only a kubelet that starts makes its Node again.
    cluster.run("kubectl delete node node-1");
    cluster.node(1).restart("kubelet");
    await_true("the cordon", || {
        let node =
            cluster.try_run("kubectl get node node-1 -o jsonpath={.metadata.annotations}", "");
        node.is_ok_and(|it| it.contains(r#""shardgate.dev/cordon":"GPU-sim-2""#))
    });
}
