//! What running containers see.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Setup, assert_says, await_some, await_true};

use super::{SHARED, installed, pod, simulated};

#[test]
#[ignore = "needs a cluster"]
fn the_plain_manifests_run_a_privileged_pod_on_its_own_card() {
    let cluster = Cluster::for_story(Setup::DEFAULT);
    cluster.simulate_cards();
    cluster.run("kubectl apply -f manifests/shardgate.yaml");
    cluster.await_shardgate();

    let values = simulated();
    let (config, inventory) =
        (values["config"].to_string(), values["plugin"]["inventory"].to_string());
    let patch = json!({"data": {"config.yaml": config, "inventory.json": inventory}});
    let ours = "kubectl -n shardgate-system";
    cluster
        .try_run(
            &format!("{ours} patch configmap shardgate --patch-file /dev/stdin"),
            &patch.to_string(),
        )
        .unwrap();
    cluster.run(&format!("{ours} set env daemonset/shardgate-plugin SHARDGATE_INVENTORY=/etc/shardgate/inventory.json"));
    cluster.await_shardgate();

    let said = cluster.run("kubectl apply -f manifests/examples/pods");
    assert_says(&said, &["Warning: shardgate: removed `privileged`"]);
    let spec = &cluster.await_running("shared")["spec"];
    assert_eq!(spec["runtimeClassName"], "nvidia");
    assert_eq!(spec["terminationGracePeriodSeconds"], 120);
    assert_eq!(spec["containers"][0]["securityContext"], json!({}));
    assert_eq!(cluster.devices_inside("shared"), "/dev/nvidia-uvm /dev/nvidia0 /dev/nvidiactl");

    assert_eq!(cluster.await_running("whole")["spec"]["terminationGracePeriodSeconds"], 600);
    assert_eq!(cluster.devices_inside("whole"), "/dev/nvidia-uvm /dev/nvidia2 /dev/nvidiactl");
    cluster.await_running("amd");
    assert_eq!(cluster.devices_inside("amd"), "/dev/dri/card1 /dev/dri/renderD128 /dev/kfd");

    // The control: with its privilege, a pod sees every card.
    let mut privileged = pod("privileged", json!({}));
    privileged["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    cluster.create(&privileged).unwrap();
    cluster.await_running("privileged");
    assert_eq!(
        cluster.inside("privileged", "echo /dev/nvidia?"),
        "/dev/nvidia0 /dev/nvidia1 /dev/nvidia2"
    );
}

#[test]
#[ignore = "needs a cluster"]
fn each_allocation_hands_over_the_right_device() {
    let rule = |index, allocation| json!({"match": {"index": index}, "naming": "perDevice", "allocation": allocation});
    let mut values = simulated();
    values["config"]["devices"] = json!([rule(0, "opaque"), rule(1, "cdi"), rule(2, "env")]);
    let cluster = installed(&values);
    let cases = [
        ("nvidia.com/gpu0", "void", "/dev/nvidia-uvm /dev/nvidia0 /dev/nvidiactl"),
        ("nvidia.com/gpu1", "void", "/dev/nvidia-uvm /dev/nvidia1 /dev/nvidiactl"),
        ("nvidia.com/gpu2", "GPU-sim-2", "/dev/nvidia-uvm /dev/nvidia2 /dev/nvidiactl"),
        ("amd.com/gpu0", "void", "/dev/dri/card1 /dev/dri/renderD128 /dev/kfd"),
    ];
    for (n, (resource, ..)) in cases.iter().enumerate() {
        let said = cluster.create(&pod(&format!("p{n}"), json!({*resource: 2}))).unwrap();
        assert_says(&said, &["shards of one device"]);
    }
    for (n, (resource, variable, nodes)) in cases.iter().enumerate() {
        let name = format!("p{n}");
        cluster.await_running(&name);
        assert_eq!(cluster.devices_inside(&name), *nodes, "{resource}");
        assert_eq!(cluster.inside(&name, "echo $NVIDIA_VISIBLE_DEVICES"), *variable, "{resource}");
    }
}

#[test]
#[ignore = "needs a cluster"]
fn twenty_pods_fill_two_cards_and_outlive_a_kubelet_restart() {
    let cluster = installed(&simulated());
    cluster.await_allocatable(SHARED, 20);
    let names = Vec::from_iter((1..=20).map(|n| format!("p{n}")));
    let pods = Vec::from_iter(names.iter().map(|name| pod(name, json!({SHARED: 1}))));
    cluster.create(&json!({"apiVersion": "v1", "kind": "List", "items": pods})).unwrap();

    let container = |name: &String| -> Value {
        cluster.await_running(name)["status"]["containerStatuses"][0]["containerID"].take()
    };
    let containers = Vec::from_iter(names.iter().map(container));
    let card = |name: &str| cluster.inside(name, "echo /dev/nvidia?");
    let mut tenants = BTreeMap::new();
    names.iter().for_each(|name| *tenants.entry(card(name)).or_insert(0) += 1);
    assert_eq!(tenants, [("/dev/nvidia0".into(), 10), ("/dev/nvidia1".into(), 10)].into());

    cluster.create(&pod("p21", json!({SHARED: 1}))).unwrap();
    let verdict = await_some("the scheduler's verdict", || {
        cluster.get("pod p21")["status"]["conditions"][0]["message"].as_str().map(str::to_owned)
    });
    assert_says(&verdict, &["Insufficient nvidia.com/gpu.shared"]);

    cluster.node(1).restart("kubelet");
    await_true("a second registration", || {
        let log =
            cluster.try_run("kubectl -n shardgate-system logs daemonset/shardgate-plugin", "");
        log.is_ok_and(|log| {
            log.matches("registered with the kubelet resource=nvidia.com/gpu.shared").count() >= 2
        })
    });
    cluster.await_allocatable(SHARED, 20);
    assert_eq!(cluster.get("pod p21")["status"]["phase"], "Pending");

    // The new kubelet allocates, and gives out only what was freed.
    let freed = card("p7");
    cluster.run("kubectl delete pod p7");
    cluster.await_running("p21");
    assert_eq!(card("p21"), freed);
    for (name, before) in names.iter().zip(containers).filter(|(name, _)| *name != "p7") {
        assert_eq!(container(name), before, "{name} was restarted");
    }
}
