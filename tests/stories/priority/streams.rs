//! A large pod and a rolling update, on devices that a long Job keeps full.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, await_true};

use super::placement::deployment;
use super::{HALF, cluster, events, of_class, victims};
use crate::reservations::DEVICE_MIB;
use crate::slice;

const LARGE: u64 = DEVICE_MIB * 7 / 8;

#[test]
#[ignore = "needs a cluster"]
fn a_stream_of_small_pods_starves_no_large_one() {
    let cluster = &cluster();
    cluster.create(&long_job()).unwrap();
    await_full(cluster);
    for large in [slice("equal", LARGE), of_class("polite", slice("polite", LARGE))] {
        let name = large["metadata"]["name"].as_str().unwrap();
        cluster.create(&large).unwrap();
        cluster.await_running(name);
        cluster.run(&format!("kubectl delete pod {name}"));
        await_full(cluster);
    }
    assert_eq!(victims(cluster), [""; 0]);
    assert!(!events(cluster, "WaitingForTurn").is_empty(), "both found room by chance");

    cluster.create(&of_class("production", slice("urgent", LARGE))).unwrap();
    cluster.await_running("urgent");
    let first_set = victims(cluster).len();
    assert!((1..=3).contains(&first_set));
    cluster.run("kubectl delete pod urgent");
    await_full(cluster);

    // Each new replica must start before an old one may end.
    let mut web = deployment("web", 2, of_class("production", slice("web", HALF + 1)));
    web["spec"]["strategy"] = json!({"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}});
    cluster.create(&web).unwrap();
    let rolled_out = "kubectl rollout status deployment web --timeout=100s";
    cluster.run(&format!("{rolled_out}; kubectl rollout restart deployment web; {rolled_out}"));
    assert!(victims(cluster).len() > first_set);
}

/// Three of its pods fill a device, and three more always wait. Each lives 8 to 20 s.
fn long_job() -> Value {
    let mut pod = slice("batch", DEVICE_MIB * 5 / 16);
    let script = "trap exit TERM; sleep $((8 + $(od -An -N1 -tu1 /dev/urandom) % 13)) & wait";
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    pod["spec"]["restartPolicy"] = json!("Never");
    let template = json!({"spec": pod["spec"]});
    let spec =
        json!({"parallelism": 12, "completions": 9999, "backoffLimit": 999, "template": template});
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "batch"}, "spec": spec})
}

fn await_full(cluster: &Cluster) {
    let bound = "kubectl get pods -l job-name -o name --field-selector spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";
    await_true("the devices to fill", || cluster.run(bound).lines().count() >= 9);
}
