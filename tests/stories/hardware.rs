//! What an administrator does with new hardware: proving that it works, and handling its faults.

use serde_json::json;
use shardgate_tests::{CARDS, Cluster, Hardware, Setup, assert_says, await_true};

use super::operator::await_words;
use super::{OURS, SHARED, dry_run, pod};

const WHOLE: &str = "nvidia.com/gpu";
const TEST_PODS: &str = "kubectl get pods -l shardgate.dev/smoke-test -o name";

#[test]
#[ignore = "needs a cluster"]
fn a_node_is_proven_and_its_faults_are_judged() {
    let cluster = Cluster::for_story(Setup::DEFAULT);
    cluster.simulate_cards();
    cluster.node(1).install_cards("nvidia", CARDS);
    cluster.node(1).install_cards("amd", "c0 c1 4 1024 ok");
    // The test pods are not root, and not in that group.
    cluster.run("chgrp 44 /dev/kfd /dev/dri/*; chmod 660 /dev/kfd /dev/dri/*");
    let whole = json!({"match": {"vendor": "nvidia", "index": 0}, "mode": "whole"});
    let config = json!({"node": {"quietPeriod": "1s"}, "devices": [whole]});
    cluster.install(&json!({"config": config}).to_string());
    cluster.await_allocatable(SHARED, 10);

    smoke_test_names_what_is_missing(&cluster);
    smoke_test_passes_with_the_libraries(&cluster);
    smoke_test_fails_on_a_node_that_takes_no_pod(&cluster);
    smoke_test_cleans_up_when_interrupted(&cluster);
    only_a_fault_that_needs_a_reset_outlives_a_restart(&cluster);
}

/// The exit code and the output, with single spaces. No test pod may be left.
#[track_caller]
fn smoke_test(cluster: &Cluster, flags: &str) -> String {
    let said = cluster.run(&format!("kubectl shardgate smoke-test {flags} && true; echo exit $?"));
    println!("{said}");
    assert_eq!(cluster.run(TEST_PODS), "");
    Vec::from_iter(said.split_whitespace()).join(" ")
}

/// Whether it passes or fails, none of its roles may be left.
#[track_caller]
fn helm_test(cluster: &Cluster) -> Result<String, String> {
    let said = cluster.try_run("helm -n shardgate-system test shardgate --logs", "");
    let grants =
        cluster.run("kubectl get roles,rolebindings,clusterroles,clusterrolebindings -A -o name");
    assert!(!grants.contains("smoke-test"), "{grants}");
    said
}

/// This node's `nvidia` handler is plain runc, so it adds no library.
fn smoke_test_names_what_is_missing(cluster: &Cluster) {
    let lacks =
        "node-1 nvidia.com/gpu failed holds nvidia 0, but lacks libcuda.so, libnvidia-ml.so: ";
    let expected = [
        "[3/3] node-1 ",
        "node-1 amd.com/gpu.shared passed amd 0: /dev/dri/card4, /dev/dri/renderD132, /dev/kfd",
        &format!("{lacks}the runtime of the RuntimeClass nvidia did not add that"),
        "exit 1",
    ];
    assert_says(&smoke_test(cluster, ""), &expected);

    cluster.run("kubectl delete runtimeclass nvidia");
    await_true("the webhook to notice", || dry_run(cluster, &pod("p", json!({WHOLE: 1}))).is_ok());
    let missing = format!("{lacks}the RuntimeClass nvidia does not exist");
    assert_says(&smoke_test(cluster, "node-1"), &[&missing, "nvidia.com/gpu: create it", "exit 1"]);
    assert_says(&helm_test(cluster).unwrap_err(), &["the RuntimeClass nvidia does not exist"]);
}

fn smoke_test_passes_with_the_libraries(cluster: &Cluster) {
    let nodes = |paths: &[&str]| Vec::from_iter(paths.iter().map(|path| json!({"path": path})));
    let device =
        |name, node| json!({"name": name, "containerEdits": {"deviceNodes": nodes(&[node])}});
    let mounts = ["/usr/lib64/libcuda.so.1", Hardware::of("nvidia").library.0]
        .map(|path| json!({"hostPath": path, "containerPath": path, "options": ["ro", "bind"]}));
    let spec = json!({
        "cdiVersion": "0.5.0", "kind": WHOLE,
        "devices": [device("0", "/dev/nvidia5"), device("1", "/dev/nvidia4")],
        "containerEdits": {"deviceNodes": nodes(&["/dev/nvidiactl", "/dev/nvidia-uvm"]), "mounts": mounts},
    });
    cluster
        .try_run("touch /usr/lib64/libcuda.so.1; cat >/etc/cdi/nvidia.json", &spec.to_string())
        .unwrap();
    await_words(cluster, "status", &["nvidia is injected by cdi"]);

    let level = "kubectl label namespace default pod-security.kubernetes.io/enforce";
    cluster.run(&format!("{level}=restricted"));
    let passed = "nvidia.com/gpu.shared passed nvidia 1: /dev/nvidia4, /dev/nvidiactl, libcuda.so, libnvidia-ml.so";
    assert_says(
        &smoke_test(cluster, "--image greedy:1"),
        &[passed, "nvidia.com/gpu passed", "exit 0"],
    );
    assert_says(&helm_test(cluster).unwrap(), &["[3/3] node-1 ", "nvidia 1: /dev/nvidia4"]);
    cluster.run(&format!("{level}-"));

    cluster.create(&pod("holder", json!({WHOLE: 1}))).unwrap();
    cluster.await_running("holder");
    await_words(cluster, "status", &["default/holder"]);
    assert_says(
        &smoke_test(cluster, ""),
        &["nvidia.com/gpu skipped every shard is busy", passed, "exit 0"],
    );
}

fn smoke_test_fails_on_a_node_that_takes_no_pod(cluster: &Cluster) {
    cluster.run("kubectl cordon node-1");
    assert_says(&smoke_test(cluster, ""), &["gpu.shared skipped the node is cordoned", "exit 0"]);
    let taint = "kubectl taint node node-1 node.kubernetes.io/broken:NoSchedule";
    cluster.run(&format!("kubectl uncordon node-1; {taint}"));
    assert_says(
        &smoke_test(cluster, "--timeout 3s"),
        &["gpu.shared failed no result within 3s: the pod cannot be scheduled", "taint", "exit 1"],
    );
    cluster.run(&format!("{taint}-"));
}

fn smoke_test_cleans_up_when_interrupted(cluster: &Cluster) {
    // Without the scheduler, the test pods wait.
    let said = cluster.run_on_control_plane(&format!(
        "pkill -STOP kube-scheduler; kubectl-shardgate smoke-test &
         until [ $({TEST_PODS} | wc -l) = 2 ]; do kill -0 $!; done
         kill -INT $!; wait $! || echo exit $?; {TEST_PODS}; pkill -CONT kube-scheduler"
    ));
    assert!(said.ends_with("interrupted; the test pods were deleted\nexit 2"), "{said}");
}

fn only_a_fault_that_needs_a_reset_outlives_a_restart(cluster: &Cluster) {
    let cards = format!("{}.cards", Hardware::of("nvidia").library.0);
    let faults = || {
        cluster.run(&format!("sed -i '1s/ok/xid94/; 2s/ok/xid119/' {cards}"));
        cluster.await_allocatable(SHARED, 0);
    };
    faults();
    let events = || cluster.run("kubectl events --for node/node-1");
    await_true("the Event", || events().contains("Xid 119"));
    assert!(!events().contains("Xid 94"));
    assert_eq!(cluster.get("node node-1")["status"]["allocatable"][WHOLE], "1");

    // No driver tells of an Xid twice.
    cluster.run(&format!("sed -i 's/xid[0-9]*/ok/' {cards}"));
    cluster.run(&format!("{OURS} delete pod -l app.kubernetes.io/component=plugin"));
    cluster.await_shardgate();
    cluster.await_allocatable(WHOLE, 1);
    cluster.run("sleep 3");
    let remedy = "after a reset, run `kubectl shardgate clear-fault node-1 nvidia/1`";
    await_words(cluster, "doctor", &["nvidia 1 is unhealthy: Xid 119", remedy]);
    assert_eq!(cluster.get("node node-1")["status"]["allocatable"][SHARED], "0");

    cluster.run("kubectl shardgate clear-fault node-1 nvidia/1");
    cluster.await_allocatable(SHARED, 10);
    // The request was for that one fault.
    faults();
}
