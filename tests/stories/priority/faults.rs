//! A plan that is interrupted costs no second set of victims.

use shardgate_tests::{Cluster, await_true};

use super::{
    HALF, NODES, cluster, create_all, halves, holds, of_class, run_all, stubborn, victims,
};
use crate::operator::await_words;
use crate::reservations::{DEVICE_MIB, kill_leader};
use crate::{OURS, slice};

const GRACE_SECONDS: u32 = 30;

#[test]
#[ignore = "needs a cluster"]
fn a_deleted_pod_a_killed_leader_and_a_stubborn_victim_cost_one_set() {
    let cluster = &cluster();
    run_all(cluster, halves(&NODES).into_iter().map(|pod| stubborn(GRACE_SECONDS, pod)));
    create_all(cluster, (0..4).map(|number| slice(&format!("queued-{number}"), HALF / 4)));

    before_the_eviction(cluster, "deleted", || drop(cluster.run("kubectl delete pod deleted")));
    await_true("the hold to go", || holds(cluster).is_empty());
    assert_eq!(victims(cluster), [""; 0]);

    before_the_eviction(cluster, "urgent", || kill_leader(cluster));
    await_true("the eviction", || victims(cluster).len() == 2);
    let first_set = victims(cluster);
    let grace_ends = end_of_grace(cluster, &first_set[0]);
    await_words(cluster, "explain pod/urgent", &["holds room on node-", "their grace period"]);
    kill_leader(cluster);
    cluster.await_running("urgent");
    assert!(cluster.run("date --utc +%FT%TZ") >= grace_ends, "it ran before {grace_ends}");
    assert_eq!(victims(cluster), first_set);
    let running = cluster.run("kubectl get pods --field-selector status.phase=Running -o name");
    assert_eq!(running.matches("pod/node-").count(), 4, "{running}");
    a_hold_expires_without_a_leader(cluster);
}

/// By the API server's record, since a test can be late to see an eviction.
fn end_of_grace(cluster: &Cluster, victim: &str) -> String {
    let metadata = &cluster.get(&format!("pod {victim}"))["metadata"];
    assert_eq!(metadata["deletionGracePeriodSeconds"], GRACE_SECONDS);
    metadata["deletionTimestamp"].as_str().unwrap().to_owned()
}

fn a_hold_expires_without_a_leader(cluster: &Cluster) {
    cluster.await_shardgate();
    let is_held = || cluster.run("kubectl get resourceslices -o yaml").contains("minPriority");
    await_true("the last hold to go", || !is_held());
    cluster.create(&of_class("production", slice("orphan", DEVICE_MIB))).unwrap();
    await_true("the hold", is_held);
    cluster.run(&format!("{OURS} scale deployment shardgate-webhook --replicas=0"));
    await_true("the hold to expire", || !is_held());
    assert!(holds(cluster).contains("eviction"), "the planner has removed it");
}

/// A stopped plugin cannot confirm the hold, which keeps the plan at that step.
fn before_the_eviction(cluster: &Cluster, name: &str, fault: impl FnOnce()) {
    let signal = |name: &str| {
        let command = format!("pkill -{name} --full '^shardgate-plugin serve'");
        cluster.nodes().for_each(|node| drop(node.run(&command)));
    };
    signal("STOP");
    cluster.create(&of_class("production", slice(name, DEVICE_MIB))).unwrap();
    await_true("the hold", || holds(cluster).contains("eviction"));
    fault();
    assert_eq!(victims(cluster), [""; 0]);
    signal("CONT");
}
