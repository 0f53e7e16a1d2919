//! Whole-device pods and slices of two priorities come and go, while the faults of this module strike.
//!
//! `make soak` sets `RESILIENCE_MINUTES`. Without it, the faults that take long are left out.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Usage, await_some, await_true};

use super::stuck::set_health;
use super::{assert_no_restarts, count, floods, list};
use crate::priority::{events, of_class, with_classes};
use crate::reservations::{DEVICE_MIB, VALUES, await_none, cluster};
use crate::setting;
use crate::tenant_log::{judge, log, tenant};

const UNFINISHED: &str = "pods --field-selector status.phase!=Succeeded,status.phase!=Failed";
/// About twice what fits.
const PODS: usize = 20;

type Fault = (&'static str, fn(&Cluster));

const QUICK: [Fault; 3] = [
    ("plugin killed", |cluster| cluster.node(2).kill_plugin()),
    ("flood", flood),
    ("device fault", spoil_a_device),
];
const SLOW: [Fault; 2] = [
    ("power cut", |cluster| cluster.cut_power(Duration::from_secs(8))),
    ("partition", |cluster| cluster.partition(Duration::from_secs(25))),
];

#[test]
#[ignore = "needs a cluster"]
fn nothing_is_over_committed_gets_stuck_or_grows() {
    let cluster = &with_classes(cluster([2, 2, 2], VALUES));
    cluster.run(
        "kubectl create configmap owner; kubectl create namespace refused
         kubectl -n refused create quota none --hard=pods=0",
    );
    let length = Duration::from_secs(60 * setting("RESILIENCE_MINUTES", 0));
    let is_over = AtomicBool::new(false);
    let samples = thread::scope(|scope| {
        scope.spawn(|| feed(cluster, &is_over));
        let samples = scope.spawn(|| strike(cluster, length)).join();
        is_over.store(true, Relaxed);
        samples.unwrap()
    });

    let mut left = usize::MAX;
    while left > 0 {
        left = await_some("a pod to end", || {
            Some(count(cluster, UNFINISHED)).filter(|now| *now < left)
        });
    }
    let ran: usize =
        cluster.nodes().map(|node| judge(&log(&node), |_| DEVICE_MIB).unwrap().0).sum();
    let failed = cluster.run("kubectl get pods --field-selector status.phase=Failed -o name");
    let [preempted, replaced] =
        ["Preempted", "Replaced"].map(|reason| events(cluster, reason).len());
    println!(
        "{ran} pods ran, {preempted} were preempted and {replaced} replaced; failed: {failed:?}"
    );
    assert!(ran >= PODS && !failed.contains("slice"));
    cluster.run("kubectl delete pods --all");
    await_none(cluster);
    assert_no_restarts(cluster);
    if !length.is_zero() {
        await_true("the templates to go", || count(cluster, "resourceclaimtemplates -A") == 0);
        assert_flat(&samples[samples.len() / 3], &samples[samples.len() - 1]);
    }

    // Without the hook, the webhook sees its DeviceClass go before it ends.
    cluster.run("helm -n shardgate-system uninstall shardgate --no-hooks");
    await_true("the servers to end", || count(cluster, "pods -n shardgate-system") == 0);
    await_true("their objects to go", || {
        count(cluster, "-n shardgate-system deviceclasses,leases") == 0
            && count(cluster, "resourceclaimtemplates -A") == 0
    });
}

/// Returns what the servers of `node-1` use after each round of faults.
fn strike(cluster: &Cluster, length: Duration) -> Vec<Vec<Usage>> {
    let began = Instant::now();
    let mut samples = Vec::new();
    let ran =
        || cluster.nodes().map(|node| judge(&log(&node), |_| DEVICE_MIB).unwrap().0).sum::<usize>();
    while samples.is_empty() || began.elapsed() < length {
        for (name, fault) in QUICK.iter().chain(if length.is_zero() { &[][..] } else { &SLOW }) {
            fault(cluster);
            let before = ran();
            await_true(&format!("pods to run after a {name}"), || ran() >= before + 10);
        }
        let usages = cluster.node(1).usages("shardgate-(webhook serve|plugin)");
        println!(
            "{:5.0?}: {} pods; {} templates, {} claims, {} pods of ours; KiB and files {:?}",
            began.elapsed(),
            ran(),
            count(cluster, "resourceclaimtemplates -A"),
            count(cluster, "resourceclaims -A"),
            count(cluster, "pods -n shardgate-system"),
            Vec::from_iter(usages.iter().map(|it| (it.anonymous_kib, it.open_files))),
        );
        samples.push(usages);
    }
    samples
}

/// Sums are compared, since either replica may lead.
fn assert_flat(early: &[Usage], last: &[Usage]) {
    let kib = |usages: &[Usage]| usages.iter().map(|it| it.anonymous_kib).sum::<u64>();
    let files = |usages: &[Usage]| usages.iter().map(|it| it.open_files).sum::<usize>();
    assert!(kib(last) < kib(early) + 4096 && files(last) < files(early) + 16, "{early:?} {last:?}");
}

/// Any call can fail while the control plane is away.
fn feed(cluster: &Cluster, is_over: &AtomicBool) {
    let owner = cluster.get("configmap owner")["metadata"]["uid"].take();
    while !is_over.load(Relaxed) {
        let listing = format!(
            "kubectl delete --raw '/api/v1/namespaces/default/pods?fieldSelector=status.phase=Succeeded' >/dev/null
             kubectl get {UNFINISHED} -o name"
        );
        if let Ok(names) = cluster.try_run(&listing, "") {
            drop(cluster.create(&list((names.lines().count()..PODS).map(|_| random_pod(&owner)))));
        }
        sleep(Duration::from_secs(2));
    }
}

/// Its owner lets the planner replace it, and makes no other.
fn random_pod(owner: &Value) -> Value {
    let mib = (fastrand::u8(..5) > 0).then(|| fastrand::u64(1000..=12000));
    let mut pod = tenant(mib, fastrand::u32(20..=60));
    pod["metadata"]["generateName"] = json!(if mib.is_some() { "slice-" } else { "whole-" });
    pod["metadata"]["ownerReferences"] = json!([
        {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner, "controller": true},
    ]);
    pod["spec"]["terminationGracePeriodSeconds"] = json!(2);
    if fastrand::u8(..6) == 0 { of_class("production", pod) } else { pod }
}

fn flood(cluster: &Cluster) {
    let pods = list((0..20).map(|_| floods::large_pod(1, |_| fastrand::u64(100..16000))));
    cluster.try_run("kubectl -n refused create -f -", &pods.to_string()).unwrap_err();
}

fn spoil_a_device(cluster: &Cluster) {
    set_health(&cluster.node(3), "sick");
    sleep(Duration::from_secs(10));
    set_health(&cluster.node(3), "ok");
}
