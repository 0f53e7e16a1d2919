//! Whole-device pods and slices come and go, first in peace and then while things break.
//!
//! `make soak` sets `RESERVATION_PODS` for each fault, and `RESERVATION_MINUTES` for which they repeat.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shardgate_tests::{Cluster, assert_says, await_some, await_true};

use super::{
    DEVICE_MIB, GPU, RESERVATIONS, VALUES, await_none, cluster, kill_leader, leader, running_slice,
};
use crate::tenant_log::{judge, log, tenant};
use crate::{OURS, setting, slice};

const WAVE: usize = 25;
const UNFINISHED: &str = "--field-selector status.phase!=Succeeded,status.phase!=Failed";

/// It returns the pods that it has deleted on purpose.
type Fault = fn(&Cluster) -> BTreeSet<String>;

const FAULTS: [(&str, Fault); 6] = [
    ("leader killed", replace_leader),
    ("plugin killed", kill_plugin),
    ("node rebooted", reboot),
    ("node cut off", cut_off),
    ("reservations force-deleted", force_delete),
    ("kubectl drain", drain),
];

#[test]
#[ignore = "needs a cluster"]
fn two_hundred_pods_all_run_and_leave_nothing_behind() {
    let cluster = &cluster([4, 4, 4], VALUES);
    assert_eq!(round(cluster, "no fault", 200, |_| BTreeSet::new()), 0);
    let logs = cluster.nodes().map(|node| judge(&log(&node), |_| DEVICE_MIB).unwrap().0);
    assert_eq!(logs.sum::<usize>(), 200);
    for node in cluster.nodes() {
        assert_eq!(node.run("cat /var/lib/shardgate/claims.json"), "{}");
    }
}

#[test]
#[ignore = "needs a cluster"]
fn no_fault_fails_a_slice_or_over_commits() {
    let cluster = &cluster([4, 4, 4], VALUES);
    let end = Instant::now() + Duration::from_secs(60 * setting("RESERVATION_MINUTES", 0));
    loop {
        for (name, fault) in FAULTS {
            round(cluster, name, setting("RESERVATION_PODS", WAVE as u64) as usize, fault);
        }
        if Instant::now() >= end {
            break;
        }
    }
}

#[test]
#[ignore = "needs a cluster"]
fn slices_keep_their_device_when_its_reservation_is_evicted_or_lost() {
    let cluster = &cluster([0, 1, 0], VALUES);
    let node = cluster.node(2);
    let evict = |name: &str| {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
        let path = format!("/api/v1/namespaces/shardgate-system/pods/{name}/eviction");
        cluster
            .try_run(&format!("kubectl create --raw {path} -f -"), &eviction.to_string())
            .unwrap();
    };
    let force = |name: &str| drop(cluster.run(&format!("{OURS} delete pod {name} --force")));
    for (is_evicted, end) in [(true, &evict as &dyn Fn(&str)), (false, &force)] {
        let before = running_slice(cluster, "first", 1000);
        let reservation = &super::reservations(cluster)[0]["metadata"]["name"];
        let reservation = reservation.as_str().unwrap();
        cluster.await_running(&format!("-n shardgate-system {reservation}"));
        // Without the grace period, a waiting pod can reach the node first, and would fail there.
        if is_evicted {
            cluster.create(&super::whole("whole")).unwrap();
        }
        end(reservation);
        node.await_allocatable(GPU, 0);
        if !is_evicted {
            cluster.create(&super::whole("whole")).unwrap();
        }
        running_slice(cluster, "second", 1000);
        let after = cluster.get("pod first");
        assert_eq!(after["status"]["containerStatuses"], before["status"]["containerStatuses"]);
        assert_eq!(cluster.get("pod whole")["spec"]["nodeName"], Value::Null);
        cluster.run("kubectl delete pods first second");
        cluster.await_running("whole");
        cluster.run("kubectl delete pod whole");
        await_none(cluster);
    }
}

/// Creates the pods in waves, breaks something once some run, and waits for all of them to end.
/// Returns how many whole-device pods failed.
fn round(cluster: &Cluster, name: &str, pods: usize, fault: Fault) -> usize {
    let began = Instant::now();
    cluster.nodes().for_each(|node| drop(node.run("rm -f /var/lib/kubelet/tenants/dynamic")));
    cluster.run("kubectl create configmap owner");
    let owner = cluster.get("configmap owner")["metadata"]["uid"].take();
    let unfinished =
        || cluster.run(&format!("kubectl get pods -o name {UNFINISHED}")).lines().count();
    let await_at_most = |most: usize| {
        let mut left = usize::MAX;
        while left > most {
            left = await_some("a pod to end", || Some(unfinished()).filter(|now| *now < left));
        }
    };
    let mut deleted = BTreeSet::new();
    for first in (0..pods).step_by(WAVE) {
        await_at_most(WAVE);
        let items =
            Vec::from_iter((first..pods.min(first + WAVE)).map(|it| random_pod(it, &owner)));
        cluster.create(&json!({"apiVersion": "v1", "kind": "List", "items": items})).unwrap();
        if first == pods / 2 / WAVE * WAVE {
            deleted = fault(cluster);
        }
    }
    await_at_most(0);

    let stored = cluster.get("pods")["items"].as_array().unwrap().clone();
    let mut failed = 0;
    for pod in &stored {
        let name = pod["metadata"]["name"].as_str().unwrap();
        deleted.remove(name);
        if pod["status"]["phase"] != "Succeeded" {
            assert!(name.starts_with("whole"), "{name} failed: {}", pod["status"]);
            failed += 1;
        }
    }
    assert_eq!(stored.len() + deleted.len(), pods, "a pod was deleted");
    for node in cluster.nodes() {
        judge(&log(&node), |_| DEVICE_MIB).unwrap();
    }
    cluster.run(
        "kubectl delete --raw /api/v1/namespaces/default/pods; kubectl delete configmap owner",
    );
    await_none(cluster);
    println!("{name}: {pods} pods in {:.0?}; {failed} whole-device pods failed", began.elapsed());
    failed
}

/// Every fourth is whole. Its owner lets `kubectl drain` evict it, and makes no other.
fn random_pod(number: usize, owner: &Value) -> Value {
    let mib = (!number.is_multiple_of(4)).then(|| fastrand::u64(200..=14000));
    let mut pod = tenant(mib, fastrand::u32(5..=20));
    let kind = if mib.is_some() { "slice" } else { "whole" };
    pod["metadata"]["generateName"] = json!(format!("{kind}-"));
    pod["metadata"]["ownerReferences"] = json!([
        {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner, "controller": true},
    ]);
    pod["spec"]["restartPolicy"] = json!("OnFailure");
    pod["spec"]["terminationGracePeriodSeconds"] = json!(3);
    pod
}

/// Does something to `node-2` while a slice runs there, and while others are on their way.
fn with_a_slice_on_node_2(cluster: &Cluster, fault: impl FnOnce()) {
    let mut stayer = slice("stayer", 100);
    stayer["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": "node-2"});
    cluster.create(&stayer).unwrap();
    cluster.await_running("stayer");
    fault();
    cluster.await_running("stayer");
    await_true("the slice to have its limit", || {
        let limit = "kubectl exec stayer -- sh -c 'echo $CUDA_DEVICE_MEMORY_LIMIT'";
        cluster.try_run(limit, "").is_ok_and(|limit| limit == "100m")
    });
    cluster.run("kubectl delete pod stayer");
}

fn replace_leader(cluster: &Cluster) -> BTreeSet<String> {
    await_true("a reservation", || !super::reservations(cluster).is_empty());
    let killed = leader(cluster);
    kill_leader(cluster);
    await_true("another leader", || leader(cluster) != killed);
    cluster.await_shardgate();
    BTreeSet::new()
}

fn kill_plugin(cluster: &Cluster) -> BTreeSet<String> {
    with_a_slice_on_node_2(cluster, || {
        cluster.node(2).kill_plugin();
    });
    BTreeSet::new()
}

fn reboot(cluster: &Cluster) -> BTreeSet<String> {
    with_a_slice_on_node_2(cluster, || {
        cluster.node(2).power_off();
        cluster.node(2).power_on();
    });
    BTreeSet::new()
}

fn cut_off(cluster: &Cluster) -> BTreeSet<String> {
    let node = cluster.node(2);
    with_a_slice_on_node_2(cluster, || {
        node.unplug();
        node.await_ready("Unknown");
        node.plug_in();
        node.await_ready("True");
    });
    BTreeSet::new()
}

fn force_delete(cluster: &Cluster) -> BTreeSet<String> {
    with_a_slice_on_node_2(cluster, || {
        cluster.run(&format!("{OURS} delete {RESERVATIONS} --force --wait=false"));
    });
    BTreeSet::new()
}

fn drain(cluster: &Cluster) -> BTreeSet<String> {
    let mut pod = random_pod(1, &cluster.get("configmap owner")["metadata"]["uid"]);
    pod["metadata"]["name"] = json!("stayer");
    pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": "node-2"});
    pod["spec"]["containers"][0]["command"] = Value::Null;
    cluster.create(&pod).unwrap();
    cluster.await_running("stayer");
    // The plugin's DaemonSet needs that flag, as any does.
    let said = cluster.run("kubectl drain node-2 --ignore-daemonsets --timeout=100s");
    assert_says(&said, &["evicting pod shardgate-system/shardgate-reservation-", "drained"]);
    cluster.run("kubectl uncordon node-2");
    let evicted = said.lines().filter_map(|line| line.strip_prefix("evicting pod default/"));
    evicted.filter(|name| *name != "stayer").map(str::to_owned).collect()
}
