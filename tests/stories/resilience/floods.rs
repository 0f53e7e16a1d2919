//! One namespace sends far more than it could run, while another creates ordinary slices.
//!
//! `make soak` sets `FLOOD_SCALE`, in percent of the floods that once stopped the webhook.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shardgate_tests::{Cluster, assert_says, await_true};

use super::{assert_no_restarts, count, list};
use crate::reservations::{VALUES, cluster, whole};
use crate::{OURS, setting, slice};

const WEBHOOK: &str = "shardgate-webhook serve";
/// How many pods one kubectl sends.
const BATCH: u64 = 10;

#[test]
#[ignore = "needs a cluster"]
fn a_flood_costs_the_webhook_little_and_delays_no_other_namespace() {
    let cluster = &cluster([1, 1, 1], VALUES);
    cluster.run(
        "for name in bystander refused waiting padded; do kubectl create namespace $name; done
         kubectl -n refused create quota none --hard=pods=0",
    );
    await_true("the quota", || cluster.get("-n refused quota none")["status"]["used"].is_object());
    let scaled = |pods| pods * setting("FLOOD_SCALE", 10) / 100;
    let usual = median_latency(cluster, |rounds| rounds < 10);
    println!("usual: {usual} ms");

    // Each pod is refused by its quota, after the webhook has passed it.
    let said = flood(cluster, usual, "refused", scaled(246), |number| {
        let sizes = if number % 4 == 0 { 4 } else { 32 };
        large_pod(1, |container| 100 + number * 32 + container % sizes)
    });
    assert_says(&said, &["exceeded quota"]);
    assert!(count(cluster, "-n refused resourceclaimtemplates") <= 64);
    check_memory(cluster, "refused", 32);

    // No node has eight devices.
    let said = flood(cluster, usual, "waiting", scaled(440), |number| {
        large_pod(8, |container| 100 + number * 8 + container % 8)
    });
    assert_says(&said, &["over 5000 devices", "wait for some of them to start"]);
    check_memory(cluster, "waiting", 32);
    cluster.run("kubectl -n waiting delete pods --all --wait=false");

    // Nothing refuses these, so the planner must stop keeping them.
    flood(cluster, usual, "padded", 40 + scaled(100), padded_pod);
    await_true("doctor to name the namespace", || {
        let report = cluster.try_run("kubectl shardgate doctor -n bystander", "");
        report.unwrap_or_else(|report| report).contains("the namespace padded has more pods")
    });
    check_memory(cluster, "padded", 64);
    assert_no_restarts(cluster);

    // New replicas must read all that is stored.
    cluster.run(&format!("{OURS} delete pods -l app.kubernetes.io/component=webhook"));
    cluster.await_shardgate();
    await_true("a slice", || cluster.create(&slice("after", 1000)).is_ok());
    cluster.await_running("after");
    check_memory(cluster, "a restart", 64);
    assert_no_restarts(cluster);
}

/// Returns all that kubectl said to the flood's author.
fn flood(
    cluster: &Cluster,
    usual: u64,
    namespace: &str,
    pods: u64,
    pod: impl Fn(u64) -> Value + Sync,
) -> String {
    let began = Instant::now();
    let send = |first: u64| {
        let batch = list((first..pods.min(first + BATCH)).map(&pod)).to_string();
        let create = format!("kubectl -n {namespace} create --validate=false -f -");
        cluster.try_run(&create, &batch).unwrap_or_else(|refusals| refusals)
    };
    let (said, latency) = thread::scope(|scope| {
        let author = scope.spawn(|| (0..pods).step_by(BATCH as usize).map(send).collect());
        let latency = median_latency(cluster, |rounds| rounds == 0 || !author.is_finished());
        (author.join().unwrap(), latency)
    });
    println!(
        "{namespace}: {pods} pods in {:.0?}; {} were stored, with {} templates; the bystander: {latency} ms",
        began.elapsed(),
        count(cluster, &format!("-n {namespace} pods")),
        count(cluster, &format!("-n {namespace} resourceclaimtemplates")),
    );
    // Beside other stories, the processors decide more than the flood does.
    assert!(latency <= usual * setting("FLOOD_SLOWDOWN", 40), "{latency} ms, and {usual} before");
    said
}

/// Of the creations of another namespace, in milliseconds. Each needs a template of its own.
fn median_latency(cluster: &Cluster, goes_on: impl Fn(usize) -> bool) -> u64 {
    let mut latencies: Vec<u64> = Vec::new();
    for _ in (0..).take_while(|rounds| goes_on(*rounds)) {
        let pods = list((0..3).map(|number| {
            let mut pod = slice(&format!("p{number}"), fastrand::u64(100..16000));
            pod["spec"]["schedulingGates"] = json!([{"name": "example.com/never"}]);
            pod
        }));
        let log = cluster.try_run(
            "kubectl -n bystander create --validate=false -v=6 -f -
             kubectl delete --raw /api/v1/namespaces/bystander/pods >/dev/null",
            &pods.to_string(),
        );
        let log = log.unwrap();
        let posts = log.lines().filter(|line| line.contains(r#"verb="POST""#));
        latencies
            .extend(posts.map(|line| line.rsplit_once('=').unwrap().1.parse::<u64>().unwrap()));
        thread::sleep(Duration::from_millis(500));
    }
    latencies.sort_unstable();
    latencies[latencies.len() / 2]
}

/// Code is not counted, since an unoptimised build has much more. That of a release takes 16 MiB.
fn check_memory(cluster: &Cluster, after: &str, max_mib: u64) {
    for usage in cluster.node(1).usages(WEBHOOK) {
        let own_kib = usage.peak_kib - (usage.resident_kib - usage.anonymous_kib);
        println!("  after {after}: a peak of {} KiB, {own_kib} without code", usage.peak_kib);
        assert!(own_kib < max_mib << 10, "{usage:?}");
    }
}

/// It has 32 containers, each with this many slices.
pub(super) fn large_pod(slices: u32, mib_of: impl Fn(u64) -> u64) -> Value {
    let container = |number| {
        let mut container = slice("", mib_of(number))["spec"]["containers"][0].take();
        container["name"] = json!(format!("c{number}"));
        container["resources"]["limits"]["nvidia.com/gpu.sliced"] = json!(slices);
        container
    };
    let spec = json!({"containers": Vec::from_iter((0..32).map(container))});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "large-"}, "spec": spec})
}

/// It asks for whole devices, on any of 8000 nodes that do not exist.
fn padded_pod(number: u64) -> Value {
    let mut pod = whole(&format!("padded-{number}"));
    let hosts = Vec::from_iter((0..8000).map(|host| format!("h{number}-{host}")));
    let term = json!({"matchExpressions": [{"key": "host", "operator": "In", "values": hosts}]});
    let required = json!({"nodeSelectorTerms": [term]});
    pod["spec"]["affinity"] =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
    pod["spec"]["schedulerName"] = json!("nobody");
    pod
}
