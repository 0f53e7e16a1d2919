//! Slices and whole-device pods, each waiting for room that the other kind, or its own, holds.

use serde_json::json;
use shardgate_tests::{Cluster, assert_says, await_true};

use super::{
    HALF, NODES, cluster, create_all, events, halves, leaders_metrics, of_class, on, reset,
    run_all, victims,
};
use crate::guards::{create_namespaces, in_namespace};
use crate::reservations::{DEVICE_MIB, await_none, whole};
use crate::{OURS, slice};

#[test]
#[ignore = "needs a cluster"]
fn production_gets_the_room_of_batch_pods_of_either_kind() {
    let cluster = &cluster();
    for row in [whole_for_whole, whole_for_slices, slice_for_whole, slice_for_slices] {
        row(cluster);
        reset(cluster);
        await_none(cluster);
    }
    whole_for_slices_without_a_reservation(cluster);
    reset(cluster);
    a_victim_learns_of_no_other_teams_pod(cluster);
    let metrics = leaders_metrics(cluster);
    assert_says(
        &metrics,
        &["_preemptions_total 7\n", "_reclaims_total 0\n", "_waiting_slices 0\n"],
    );
    assert!(!metrics.contains("slice_wait_seconds_count 0\n"), "{metrics}");
}

fn whole_for_whole(cluster: &Cluster) {
    run_all(cluster, halves(&NODES[..2]).into_iter().chain([on("node-3", whole("batch"))]));
    run_all(cluster, [of_class("production", whole("urgent"))]);
    assert!(cluster.try_run("kubectl get pod batch", "").is_err());
    assert_eq!(victims(cluster), [""; 0], "the scheduler does this itself");
}

fn whole_for_slices(cluster: &Cluster) {
    run_all(
        cluster,
        halves(&NODES[..2]).into_iter().chain([on("node-3", slice("alone", DEVICE_MIB))]),
    );
    // These would take the room, and keep the device reserved.
    create_all(cluster, (0..4).map(|number| slice(&format!("queued-{number}"), 1000)));
    run_all(cluster, [of_class("production", whole("urgent"))]);
    assert_eq!(victims(cluster), ["alone"]);
}

fn slice_for_whole(cluster: &Cluster) {
    let lowest = on("node-2", of_class("low", whole("lowest")));
    run_all(cluster, [on("node-1", whole("first")), lowest, on("node-3", whole("third"))]);
    create_all(cluster, [of_class("low", whole("queued"))]);
    run_all(cluster, [of_class("production", slice("urgent", 1000))]);
    assert_eq!(victims(cluster), ["lowest"]);
    assert_eq!(cluster.get("pod queued")["status"]["phase"], "Pending");
}

fn slice_for_slices(cluster: &Cluster) {
    let quarter = |name: &str| on("node-2", of_class("low", slice(name, HALF / 2)));
    let on_second = [quarter("low-1"), quarter("low-2"), on("node-2", slice("normal", HALF))];
    run_all(cluster, halves(&["node-1", "node-3"]).into_iter().chain(on_second));
    create_all(
        cluster,
        (0..4).map(|number| of_class("low", slice(&format!("queued-{number}"), 1000))),
    );
    run_all(cluster, [of_class("production", slice("urgent", HALF))]);
    assert_eq!(victims(cluster), ["low-1", "low-2"]);
    let told = events(cluster, "Preempted").remove(0).1;
    assert_eq!(told, "Evicted for pod/urgent, which has a higher priority");
}

/// As after a reboot, or the upgrade from 0.2.0.
fn whole_for_slices_without_a_reservation(cluster: &Cluster) {
    run_all(cluster, halves(&NODES));
    cluster.run(&format!("{OURS} delete pods -l app.kubernetes.io/component=reservation"));
    await_true("the taints to go", || {
        cluster.nodes().all(|it| it.object()["spec"]["taints"] == json!(null))
    });
    run_all(cluster, [of_class("production", on("node-2", whole("urgent")))]);
    assert_eq!(victims(cluster), ["node-2-a", "node-2-b"]);
}

fn a_victim_learns_of_no_other_teams_pod(cluster: &Cluster) {
    create_namespaces(cluster, &["secret-team"]);
    run_all(cluster, [on("node-1", slice("batch", DEVICE_MIB))]);
    let urgent = of_class("production", on("node-1", slice("secret-model", 1000)));
    run_all(cluster, [in_namespace("secret-team", urgent)]);
    let own = cluster.run("kubectl get events -o yaml");
    assert_says(&own, &["Evicted for a pod of another namespace"]);
    assert!(!own.contains("secret-"));
    assert!(!cluster.run("kubectl -n secret-team get events -o yaml").contains("batch"));
}
