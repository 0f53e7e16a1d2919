//! Pods of random sizes come and go, first in peace and then while things break.

use std::time::{Duration, Instant};

use serde_json::json;
use shardgate_tests::{Cluster, await_some, await_true};

use super::{DEVICES, cluster, delete_pods, holdings, published, slice};
use crate::tenant_log::{self, tenant};
use crate::{OURS, reservations, setting};

const PLUGIN: &str = "pods -l app.kubernetes.io/component=plugin";
const FAULTS: [Fault; 7] = [
    Fault::new("SIGKILL", kill),
    Fault::new("upgrade", upgrade),
    Fault {
        cuts_short: Some("context canceled"),
        ..Fault::new("kubelet restart", |it| it.node(1).restart("kubelet"))
    },
    Fault { cuts_short: Some("/dev/nvidia0"), ..Fault::new("device fault", spoil_device) },
    Fault::new("forced deletion", force_deletion),
    Fault::new("lost record", lose_record),
    Fault::new("reboot", reboot),
];

struct Fault {
    name: &'static str,
    cause: fn(&Cluster),
    /// The runtime's error for a container that was starting at that moment, whatever served it.
    cuts_short: Option<&'static str>,
}

impl Fault {
    const fn new(name: &'static str, cause: fn(&Cluster)) -> Self {
        Self { name, cause, cuts_short: None }
    }
}

#[test]
#[ignore = "needs a cluster"]
fn eighty_pods_get_their_sizes() {
    let cluster = &cluster();
    cluster.run("mkdir /var/lib/kubelet/tenants; touch /var/lib/kubelet/tenants/stay");
    let fill = |cluster: &Cluster| {
        await_true("a device to be 90% full", || {
            judge(cluster).is_ok_and(|(_, fullest)| fullest >= 90)
        });
        cluster.run("rm /var/lib/kubelet/tenants/stay");
    };
    let (pods, _) = round(cluster, 80, &Fault::new("none", fill));
    assert_eq!(pods, 80);
}

/// `make soak` has 80 pods in each round.
#[test]
#[ignore = "needs a cluster"]
fn no_fault_fails_a_pod_or_over_commits() {
    let cluster = &cluster();
    let (length, began) = (Duration::from_secs(60 * setting("DYNAMIC_MINUTES", 0)), Instant::now());
    let mut stayer = slice("stayer", 1000);
    stayer["metadata"]["annotations"] = json!({"nvidia.com/devices": "0"});
    cluster.create(&stayer).unwrap();
    let container =
        || cluster.await_running("stayer")["status"]["containerStatuses"][0]["containerID"].clone();
    loop {
        for fault @ Fault { name, .. } in &FAULTS {
            let (before, start) = (container(), Instant::now());
            let (pods, _) = round(cluster, if length.is_zero() { 18 } else { 80 }, fault);
            println!("{name}: {pods} pods ran in {:.0?}", start.elapsed());
            assert_eq!(holdings(cluster, "stayer", "main"), "/dev/nvidia0 1000m 0");
            assert_eq!(container() != before, *name == "reboot", "{name}");
        }
        if began.elapsed() >= length {
            break;
        }
    }
    delete_pods(cluster);
    nothing_is_left_behind(cluster);
}

/// Once a minute, the kubelet unprepares the claims of deleted pods even if their containers still run.
#[test]
#[ignore = "needs a cluster"]
fn a_force_deleted_holder_keeps_its_room_through_the_kubelets_sweep() {
    let cluster = &cluster();
    cluster.run("mkdir /var/lib/kubelet/tenants; touch /var/lib/kubelet/tenants/stay");
    queue_behind_a_holder(cluster, 10);
    // A forced deletion does not shorten a grace period that has begun.
    cluster.run("kubectl delete pod holder --grace-period=300 --wait=false");
    await_true("the grace period", || {
        cluster.run("kubectl events --for pod/holder").contains("Killing")
    });
    cluster.run("kubectl delete pod holder --force");

    let has_followed = || log(cluster).contains("successor");
    await_true("the sweep", || {
        has_followed() || cluster.node(1).log("kubelet").contains("still runs")
    });
    assert!(!has_followed(), "the successor runs beside the holder");
    cluster.run("rm /var/lib/kubelet/tenants/stay");
    await_true("the successor", has_followed);
    assert_eq!(judge(cluster), Ok((2, 97)));
}

/// Creates the pods, breaks something once some run, and waits for all of them to end.
fn round(cluster: &Cluster, pods: usize, fault: &Fault) -> (usize, u64) {
    cluster.run("rm -f /var/lib/kubelet/tenants/dynamic /run/rebooted; touch /run/rebooted");
    let items = Vec::from_iter(
        (0..pods).map(|_| tenant(Some(fastrand::u64(200..=14000)), fastrand::u32(5..=20))),
    );
    cluster.create(&json!({"apiVersion": "v1", "kind": "List", "items": items})).unwrap();
    await_true("a tenant", || !log(cluster).is_empty());
    (fault.cause)(cluster);
    let unfinished = "-l tenant --field-selector status.phase!=Succeeded,status.phase!=Failed";
    let unfinished =
        || cluster.run(&format!("kubectl get pods -o name {unfinished}")).lines().count();
    let mut left = usize::MAX;
    while left > 0 {
        left = await_some("a pod to end", || Some(unfinished()).filter(|now| *now < left));
    }
    let rebooted = cluster.run("cat /run/rebooted");
    for pod in cluster.get("pods -l tenant --field-selector status.phase=Failed")["items"]
        .as_array()
        .unwrap()
    {
        let (name, status) = (pod["metadata"]["name"].as_str().unwrap(), pod["status"].to_string());
        let is_cut_short = fault
            .cuts_short
            .is_some_and(|words| status.contains("StartError") && status.contains(words));
        assert!(is_cut_short || rebooted.contains(name), "{name} failed: {status}");
        println!("{name} failed, as it would on any node");
    }
    cluster.run("kubectl delete pods -l tenant --wait=false");
    judge(cluster).unwrap()
}

fn log(cluster: &Cluster) -> String {
    tenant_log::log(&cluster.node(1))
}

fn judge(cluster: &Cluster) -> Result<(usize, u64), String> {
    tenant_log::judge(&log(cluster), |minor| DEVICES[minor].1)
}

fn kill(cluster: &Cluster) {
    cluster.node(1).kill_plugin();
}

fn upgrade(cluster: &Cluster) {
    let helm = "helm upgrade shardgate manifests/chart -n shardgate-system --reuse-values";
    cluster.run(&format!("{helm} --set-string plugin.podAnnotations.round={}", fastrand::u32(..)));
    cluster.await_shardgate();
    await_true("the old pod to end", || {
        cluster.run(&format!("{OURS} get {PLUGIN} -o name")).lines().count() == 1
    });
}

fn spoil_device(cluster: &Cluster) {
    cluster.run("rm /dev/nvidia0");
    let is_published = || published(cluster).contains(&"GPU-sim-0".to_owned());
    await_true("the device to be withdrawn", || !is_published());
    cluster.node(1).add_device_nodes("/dev/nvidia0");
    await_true("the device to return", is_published);
}

/// The scheduler gives the holder's share away at once, while its container runs on for seconds.
fn force_deletion(cluster: &Cluster) {
    queue_behind_a_holder(cluster, 500);
    cluster.run("kubectl delete pod holder --force");
    await_true("the successor", || log(cluster).contains("successor"));
}

/// The holder runs for `ticks`, on a device that has no room for the successor too.
fn queue_behind_a_holder(cluster: &Cluster, ticks: u32) {
    let create = |name: &str, ticks| {
        let mut pod = tenant(Some(40000), ticks);
        pod["metadata"]["name"] = json!(name);
        pod["metadata"]["annotations"] = json!({"nvidia.com/devices": "3"});
        cluster.create(&pod).unwrap();
    };
    create("holder", ticks);
    await_true("the holder", || log(cluster).contains("holder"));
    create("successor", 10);
}

fn lose_record(cluster: &Cluster) {
    cluster.run(&format!(
        "pkill -STOP --full '^shardgate-plugin serve'; echo garbage >/var/lib/shardgate/claims.json
         pkill -KILL --full '^shardgate-plugin serve'; {OURS} delete {PLUGIN}"
    ));
    await_true("the record", || {
        cluster.run("cat /var/lib/shardgate/claims.json").contains("stayer")
    });
}

/// A pod that may not restart fails if its container or sandbox existed, as on any node.
fn reboot(cluster: &Cluster) {
    cluster.run(
        "pkill -STOP --pidfile /run/kubelet.unit; sleep 1
         ls /var/log/pods >/run/rebooted
         for task in $(ctr -n k8s.io tasks ls -q); do ctr -n k8s.io tasks kill -a -s KILL $task || true; done
         rm -f /run/cdi/* /var/lib/kubelet/device-plugins/*.sock",
    );
    cluster.node(1).restart("containerd");
    cluster.node(1).restart("kubelet");
    await_true("the CDI spec", || cluster.try_run("ls /run/cdi/*claims.json", "").is_ok());
    cluster.await_shardgate();
    delete_pods_that_never_started(cluster);
}

/// If the reboot came between the creation of a container and its start, the kubelet leaves the pod Pending.
fn delete_pods_that_never_started(cluster: &Cluster) {
    let rebooted = cluster.run("cat /run/rebooted");
    for pod in cluster.get("pods -l tenant")["items"].as_array().unwrap() {
        let name = pod["metadata"]["name"].as_str().unwrap();
        let state = &pod["status"]["containerStatuses"][0]["state"];
        if rebooted.contains(name) && *state == json!({"waiting": {}}) {
            cluster.run(&format!("kubectl delete pod {name} --wait=false"));
            println!("{name} never started, as on any node");
        }
    }
}

fn nothing_is_left_behind(cluster: &Cluster) {
    let left = |kind| cluster.run(&format!("kubectl get {kind} -A -o name"));
    await_true("the claims to go", || left("resourceclaims").is_empty());
    assert_eq!(
        cluster.run("cat /var/lib/shardgate/claims.json; ls -A /var/lib/shardgate/claims"),
        "{}"
    );
    assert!(!cluster.run("ls /run/cdi").contains("claims"));
    reservations::await_none(cluster);
    // A template stays for a minute after its last use.
    await_true("the templates to go", || left("resourceclaimtemplates").is_empty());
}
