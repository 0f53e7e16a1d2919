//! What pods use, from a stand-in library that reports their real process IDs.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Hardware, assert_says, await_true, yaml};

use super::operator::{await_words, metrics};
use super::{SHARED, pod, with_driver};

const SLICE: &str = "nvidia.com/gpu.sliced.small";

#[test]
#[ignore = "needs a cluster"]
fn usage_is_shown_for_each_pod_and_limits_hold() {
    let cluster = with_driver();
    let mut values = yaml(
        "plugin: {usage: true, hamiCore: {enabled: true}}
config:
  node: {settlePeriod: 2s}
  slices: {small: {memory: 1Gi, cores: 10%}}
  devices: [{match: {index: 0}, mode: sliced, slices: [small, small, small, small]}, {shards: 2}]",
    );
    cluster.install(&values.to_string());
    cluster.await_allocatable(SLICE, 4);
    for (name, resource, number) in
        [("hog", SLICE, 1001), ("meek", SLICE, 1002), ("replica", SHARED, 1003)]
    {
        cluster.create(&sleeper(name, resource, number)).unwrap();
    }
    ["hog", "meek", "replica"].iter().for_each(|name| drop(cluster.await_running(name)));
    each_slice_has_its_own_accounting_file(&cluster);

    // The last line is a process of the host.
    cluster.run(&format!(
        "pid() {{ pgrep --full --exact \"sleep $1\"; }}
         printf '%s\\n' \"0 $(pid 1001) 1500 70\" \"0 $(pid 1002) 900 0\" \"1 $(pid 1003) 9000 5\" '0 1 50 1' >{}.processes",
        Hardware::of("nvidia").library.0
    ));
    let began = Instant::now();
    let overruns = || {
        cluster.run("kubectl get events --field-selector reason=SliceOverrun -o jsonpath='{range .items[*]}{.involvedObject.name} {.message}{end}'")
    };
    await_true("the Event", || !overruns().is_empty());
    println!("the Event came after {:.0?}", began.elapsed());
    assert!(began.elapsed() < Duration::from_secs(30));
    figures_are_shown(&cluster);
    assert_eq!(
        overruns(),
        "hog Container main keeps using 1500 MiB of nvidia device 0, and asked for 1024 MiB; ask for more, or use less"
    );

    let may_evict = || {
        cluster.try_run("kubectl auth can-i create pods --subresource eviction --as system:serviceaccount:shardgate-system:shardgate-plugin", "").is_ok()
    };
    assert!(!may_evict() && cluster.get("pod hog")["metadata"]["deletionTimestamp"].is_null());
    values["config"]["node"]["overrun"] = json!("evict");
    cluster.install(&values.to_string());
    await_true("the eviction", || cluster.try_run("kubectl get pod hog", "").is_err());
    await_true("its series to go", || !metrics(&cluster).contains("hog"));
    assert_says(&metrics(&cluster), &[r#"pod="meek",container="main"} 943718400"#]);
    drain_spares_the_neighbours(&cluster);
}

/// Its number tells its process from the others.
fn sleeper(name: &str, resource: &str, number: u32) -> Value {
    let mut pod = pod(name, json!({resource: 1}));
    pod["metadata"]["labels"] = json!({"app": name});
    pod["spec"]["terminationGracePeriodSeconds"] = json!(1);
    pod["spec"]["containers"][0]["image"] = json!("debian:13-slim");
    pod["spec"]["containers"][0]["command"] = json!(["sleep", number.to_string()]);
    pod
}

fn each_slice_has_its_own_accounting_file(cluster: &Cluster) {
    let container = |name| {
        json!({"name": name, "image": "debian:13-slim", "resources": {"limits": {SLICE: 1}},
            "securityContext": {"readOnlyRootFilesystem": true, "runAsUser": 1000},
            "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}]})
    };
    let mut twins = pod("twins", json!({}));
    twins["spec"] = json!({"containers": [container("a"), container("b")], "volumes": [{"name": "tmp", "emptyDir": {}}]});
    cluster.create(&twins).unwrap();
    cluster.run("kubectl wait --for=condition=Ready pod/twins --timeout=60s");
    let inside = |name: &str, script: &str| {
        cluster.try_run(&format!("kubectl exec -qi twins -c {name} -- sh -e"), script).unwrap()
    };
    let claim = "file=$CUDA_DEVICE_MEMORY_SHARED_CACHE; test ! -e $file; memory; test -e $file";
    assert_eq!(["a", "b"].map(|name| inside(name, claim)), ["1024"; 2]);
    cluster.run("kubectl delete pod twins");
}

fn figures_are_shown(cluster: &Cluster) {
    let top = cluster.run("kubectl shardgate top");
    println!("{top}");
    let rows = Vec::from_iter(
        top.lines().skip(1).map(|it| Vec::from_iter(it.split_whitespace()).join(" ")),
    );
    assert_eq!(
        rows[0],
        "hog main node-1 nvidia/0 1024 MiB ██████████ 1500 MiB overrun ███████░░░ 70%"
    );
    assert_eq!(rows[1], "replica main node-1 nvidia/1 50% 9000 MiB █░░░░░░░░░ 5%");
    assert_says(
        &rows[2],
        &["meek main node-1 nvidia/0 1024 MiB ████████░░ 900 MiB ░░░░░░░░░░ 0% "],
    );
    let idle = yaml(&cluster.run("kubectl shardgate top -A --idle 5s -o json"));
    assert_eq!((&idle[0]["pod"], idle.get(1)), (&json!("meek"), None));
    assert_says(&cluster.run("kubectl shardgate top --idle 1h"), &["No such pod"]);
    assert_says(&cluster.run("kubectl shardgate top -n kube-system"), &["No such pod"]);
    await_words(cluster, "top devices", &["nvidia/0", "81920 MiB", "20%", "2450 MiB", "71%"]);
    await_words(cluster, "status", &["default/hog (small), enforced by a library"]);
    await_words(cluster, "doctor", &["note  usage (default/hog): the slice keeps using more"]);
    let device = r#"{vendor="nvidia",index="0",device="GPU-e5f60718-0000-4000-8000-00000000cafe""#;
    let of = |pod| format!(r#"{device},namespace="default",pod="{pod}",container="main"}}"#);
    let series = [
        format!("container_memory_used_bytes{} 1572864000", of("hog")),
        format!("container_memory_used_bytes{} 943718400", of("meek")),
        format!("container_memory_limit_bytes{} 1073741824", of("meek")),
        format!("container_utilization_ratio{} 0.7", of("hog")),
        format!("container_device_fraction{} 0.1", of("hog")),
        format!("device_memory_unattributed_bytes{device}}} 52428800"),
    ];
    assert_says(&metrics(cluster), &series.each_ref().map(String::as_str));
}

fn drain_spares_the_neighbours(cluster: &Cluster) {
    let container = || {
        cluster.await_running("replica")["status"]["containerStatuses"][0]["containerID"].clone()
    };
    let before = container();
    cluster.run("kubectl create pdb meek --selector app=meek --min-available 1");
    await_true("the budget", || cluster.get("pdb meek")["status"]["currentHealthy"] == 1);
    let drain = "kubectl shardgate drain node-1 0 --force --reason 'fan noise'";
    let refused = cluster.try_run(&format!("{drain} --timeout 4s"), "").unwrap_err();
    assert_says(
        &refused,
        &["nvidia/0 cordoned", "cannot evict pod default/meek yet", "stay cordoned"],
    );
    await_words(cluster, "doctor", &["nvidia 0 is cordoned: fan noise"]);
    cluster.run("kubectl delete pdb meek");
    assert_says(
        &cluster.run(&format!("{drain} --timeout 60s")),
        &["evicting pod default/meek", "nvidia/0 drained"],
    );
    assert_eq!(
        (cluster.run("kubectl get pods -o name"), container()),
        ("pod/replica".into(), before)
    );
    cluster.run("kubectl shardgate uncordon node-1 0");
    assert!(!cluster.run("kubectl get node -o yaml").contains("fan noise"));
}
