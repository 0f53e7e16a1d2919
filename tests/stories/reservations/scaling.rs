//! What an autoscaler sees of a slice that has no room.

use serde_json::{Value, json};
use shardgate_core::quantity;
use shardgate_tests::{Cluster, Node, await_some, await_true};

use super::{GPU, VALUES, await_none, cluster, half, reservations, whole};

#[test]
#[ignore = "needs a cluster"]
fn a_slice_without_room_leaves_a_pending_pod_and_runs_on_the_node_that_joins() {
    let cluster = &cluster([0, 1, 1], VALUES);
    let [small, joining] = [2, 3].map(|number| cluster.node(number));
    let remove = |node: &Node<'_>| {
        node.power_off();
        cluster.run(&format!("kubectl delete node {}", node.name));
    };
    // It needs most of a node's processors, so the reservation must give those up for it.
    let processors = &joining.object()["status"]["allocatable"]["cpu"];
    let millicores = processors.as_str().unwrap().parse::<u64>().unwrap() * 700;
    let slice = |name| {
        let mut pod = half(name);
        pod["spec"]["containers"][0]["resources"]["requests"] =
            json!({"cpu": format!("{millicores}m")});
        pod["spec"]["nodeSelector"] = json!({"kubernetes.io/os": "linux"});
        cluster.create(&pod).unwrap();
    };

    remove(&joining);
    cluster.create(&whole("holder")).unwrap();
    cluster.await_running("holder");
    slice("no-free-device");
    await_a_plain_pending_pod(cluster, millicores);
    cluster.run("kubectl delete pods --all");
    await_true("the reservation to go", || reservations(cluster).is_empty());

    remove(&small);
    slice("no-node");
    await_a_plain_pending_pod(cluster, millicores);
    joining.power_on();
    assert_eq!(cluster.await_running("no-node")["spec"]["nodeName"], "node-3");
    let holding = cluster.inside("no-node", "echo /dev/nvidia[0-9]* $CUDA_DEVICE_MEMORY_LIMIT");
    assert!(holding.starts_with("/dev/nvidia30 ") && holding.ends_with("00m"), "{holding}");
    small.power_on();
    cluster.run("kubectl delete pod no-node");
    await_none(cluster);
}

#[track_caller]
fn await_a_plain_pending_pod(cluster: &Cluster, millicores: u64) {
    let pending = await_some("an unschedulable reservation", || {
        let found = reservations(cluster);
        let is_refused = |pod: &Value| pod["status"]["conditions"][0]["reason"] == "Unschedulable";
        (found.len() == 1 && is_refused(&found[0])).then(|| found[0]["spec"].clone())
    });
    let requests = &pending["containers"][0]["resources"]["requests"];
    assert_eq!(requests[GPU], "1");
    assert_eq!(quantity::parse(requests["cpu"].as_str().unwrap()), Some(millicores as f64 / 1e3));
    assert_eq!(pending["nodeSelector"], json!({"kubernetes.io/os": "linux"}));
    assert_eq!(pending["resourceClaims"], Value::Null);
    assert!(!pending.to_string().contains("matchFields"), "{pending}");
}
