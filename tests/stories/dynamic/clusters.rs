//! A node with several modes, and clusters that cannot serve claims.

use serde_json::json;
use shardgate_tests::{Cluster, assert_says, await_true};

use super::{await_published, cluster, holdings, published, slice, values};
use crate::operator::await_words;
use crate::{OURS, SHARED, pod};

#[test]
#[ignore = "needs a cluster"]
fn a_device_moves_to_shared_and_back() {
    let cluster = &cluster();
    let on_first = |name| {
        let mut pod = slice(name, 3000);
        pod["metadata"]["annotations"] = json!({"nvidia.com/devices": "0"});
        pod
    };
    let allocatable = || cluster.get("node node-1")["status"]["allocatable"][SHARED].clone();
    let is_held_back = |is_offered: &dyn Fn() -> bool| {
        await_words(cluster, "status", &["changing"]);
        // This is longer than the settle period.
        std::thread::sleep(std::time::Duration::from_secs(7));
        assert!(!is_offered());
    };
    cluster.create(&on_first("claimer")).unwrap();
    assert_eq!(holdings(cluster, "claimer", "main"), "/dev/nvidia0 3000m 0");

    cluster.install(&values(json!({"shards": 4})).to_string());
    await_published(cluster, 0);
    cluster.create(&pod("replica", json!({SHARED: 1}))).unwrap();
    is_held_back(&|| !allocatable().is_null());
    assert_eq!(holdings(cluster, "claimer", "main"), "/dev/nvidia0 3000m 0");
    cluster.run("kubectl delete pod claimer");
    assert_eq!(holdings(cluster, "replica", "main"), "/dev/nvidia0");
    let explained = cluster.run("kubectl shardgate explain -f manifests/examples/pods/shared.yaml");
    assert_says(&explained, &["nvidia.com/gpu.shared goes only to the nodes that list it"]);

    cluster.install(&values(json!({"mode": "dynamic"})).to_string());
    cluster.create(&on_first("returner")).unwrap();
    is_held_back(&|| !published(cluster).is_empty());
    assert_eq!(holdings(cluster, "replica", "main"), "/dev/nvidia0");
    cluster.run("kubectl delete pod replica");
    assert_eq!(holdings(cluster, "returner", "main"), "/dev/nvidia0 3000m 0");
}

#[test]
#[ignore = "needs a cluster"]
fn without_the_gate_or_the_api_whole_devices_are_served_and_a_slice_is_told_why_not() {
    let cluster = &cluster();
    let restart_with = |flags: &[&str]| {
        cluster.restart_with("apiserver", flags);
        await_true("the API server", || cluster.try_run("kubectl get --raw /readyz", "").is_ok());
    };
    let await_refusal = |words| {
        await_true(words, || match cluster.create(&slice("small", 10)) {
            Ok(said) => panic!("a small request was admitted: {said}"),
            Err(refusal) => refusal.contains(words),
        })
    };
    // Neither server has been restarted, so both still believe in the gate.
    restart_with(&["--feature-gates=DRAConsumableCapacity=false"]);
    await_words(
        cluster,
        "doctor",
        &[
            "note  dynamic: only whole devices are served: the API server drops the sizes",
            "-> turn on the feature gate DRAConsumableCapacity",
        ],
    );
    await_refusal("drops the sizes from claims");
    cluster.run(&format!("{OURS} rollout restart daemonset"));
    await_words(cluster, "status", &["node-1: no slices: the API server drops"]);
    runs_whole(cluster, "without-gate");

    // To us, that is a cluster of 1.30 to 1.33.
    restart_with(&[
        "--runtime-config=resource.k8s.io/v1=false",
        "--feature-gates=DRAConsumableCapacity=false,DynamicResourceAllocation=false",
    ]);
    cluster.run(&format!("{OURS} rollout restart daemonset,deployment"));
    cluster.install(&values(json!({"shards": 4})).to_string());
    await_refusal("the cluster has no resource.k8s.io/v1");
    await_words(cluster, "doctor", &["only whole devices are served: the cluster has no resource"]);
    runs_whole(cluster, "without-api");
    await_words(cluster, "smoke-test", &["no slices: the cluster has no resource.k8s.io/v1"]);
    cluster.create(&pod("replica", json!({SHARED: 1}))).unwrap();
    assert_eq!(holdings(cluster, "replica", "main"), "/dev/nvidia0");
}

#[track_caller]
fn runs_whole(cluster: &Cluster, name: &str) {
    cluster.await_shardgate();
    cluster.create(&pod(name, json!({"nvidia.com/gpu": 2}))).unwrap();
    assert_eq!(holdings(cluster, name, "main").matches("/dev/nvidia").count(), 2);
    cluster.run(&format!("kubectl delete pod {name}"));
}
