//! The control plane goes away without a word, while our servers run on.

use std::time::{Duration, Instant};

use shardgate_tests::{Cluster, await_true};

use super::assert_no_restarts;
use crate::priority::on;
use crate::reservations::{VALUES, cluster, whole};
use crate::{OURS, dry_run, setting, slice};

/// `make soak` lowers this to the promised 30 s. Other stories take much of the processors.
fn time_to_recover() -> Duration {
    Duration::from_secs(setting("RECOVERY_SECONDS", 90))
}

#[test]
#[ignore = "needs a cluster"]
fn slices_run_again_soon_after_a_power_cut_and_a_partition_and_a_rollout_refuses_none() {
    let cluster = &cluster([1, 2, 1], VALUES);
    cluster.create(&on("node-2", slice("stayer", 16000))).unwrap();
    let container = || cluster.await_running("stayer")["status"]["containerStatuses"][0].take();
    let before = container()["containerID"].take();

    cluster.cut_power(Duration::from_secs(8));
    assert_eq!(runs_soon(cluster, "power-cut", "node-2"), Vec::<String>::new());
    // After 30 s the nodes count as lost, and the webhook's Service has no endpoints for a while.
    cluster.partition(Duration::from_secs(35));
    runs_soon(cluster, "partition", "node-3");
    cluster.nodes().for_each(|node| node.await_ready("True"));
    cluster.await_shardgate();

    // By the end of this cut, kube-proxy pauses for up to a minute between its attempts.
    cluster.cut_power(Duration::from_secs(25));
    let replicas = format!("{OURS} get pods -l app.kubernetes.io/component=webhook -o name");
    let old = cluster.run(&replicas);
    cluster.run(&format!("{OURS} rollout restart deployment/shardgate-webhook"));
    let mut size = 100;
    while cluster.run(&replicas).lines().any(|name| old.contains(name)) {
        size += 1;
        assert!(size < 400, "the old replicas do not end");
        dry_run(cluster, &whole("probe")).unwrap();
        cluster.create(&on("nowhere", slice(&format!("probe-{size}"), size))).unwrap();
        std::thread::sleep(Duration::from_secs(2));
    }
    assert_eq!(container()["containerID"], before);
    assert_no_restarts(cluster);
}

/// The slice needs a new template, a new reservation and a new device in its node's ResourceSlice.
/// Returns the refusals that it met first.
#[track_caller]
fn runs_soon(cluster: &Cluster, fault: &str, node: &str) -> Vec<String> {
    let returned = Instant::now();
    let pod = on(node, slice(fault, 1000 + fault.len() as u64));
    let mut refusals = Vec::new();
    await_true("admission", || cluster.create(&pod).map_err(|said| refusals.push(said)).is_ok());
    let admitted = returned.elapsed();
    await_true(fault, || cluster.get(&format!("pod {fault}"))["status"]["phase"] == "Running");
    let running = returned.elapsed();
    println!("after a {fault}, a slice was admitted in {admitted:.1?} and ran in {running:.1?}");
    assert!(running < time_to_recover(), "{running:?}");
    refusals
}
