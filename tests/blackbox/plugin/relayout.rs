//! Changing the layout under running pods.

use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use shardgate_tests::{ApiServer, Machine, Process, await_true};

use super::{SHARED, machine};

pub(super) const WHOLE: &str = "nvidia.com/gpu";
/// Long enough for the plugin to have acted, had it been going to.
pub(super) const A_WHILE: Duration = Duration::from_secs(3);

/// Only `GPU-a` is offered.
pub(super) fn config(rule: &str) -> String {
    format!(
        "node: {{settlePeriod: 1s}}\ndevices: [{{match: {{uuid: GPU-a}}, {rule}}}, {{mode: hidden}}]"
    )
}

pub(super) fn edit(machine: &Machine, rule: &str) {
    machine.write("/config.yaml", config(rule));
}

pub(super) fn cluster() -> ApiServer {
    let api = ApiServer::start();
    api.patch_node(json!({"spec": {"taints": [{"key": "theirs", "effect": "NoSchedule"}]}}));
    api
}

pub(super) fn taints(api: &ApiServer) -> String {
    let node = api.node();
    Vec::from_iter(
        node["spec"]["taints"].as_array().unwrap().iter().map(|it| it["key"].as_str().unwrap()),
    )
    .join(" ")
}

pub(super) fn set_allocatable(api: &ApiServer, count: &str) {
    api.patch_node(json!({"status": {"allocatable": {SHARED: count}}}));
}

#[test]
fn grows_at_once_shrinks_as_pods_end_and_survives_bad_edits() {
    let machine = machine(&config("shards: 4"));
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin(SHARED);
    edit(&machine, "shards: 8");
    await_true("growth", || shared.healthy().len() == 8);

    machine.set_claims(&[("pod", SHARED, "GPU-a::8")]);
    edit(&machine, "shards: 2");
    await_true("the shrink", || shared.ids() == ["GPU-a::1", "GPU-a::2", "GPU-a::8"]);
    assert_eq!(shared.healthy().len(), 2);
    plugin.process.await_log("without a taint");

    for (rule, cause) in
        [("shard: 9", "did you mean `shards`?"), ("resource: amd.com/gpu", "cannot be offered as")]
    {
        edit(&machine, rule);
        await_true(cause, || {
            plugin.status()["configError"].as_str().is_some_and(|it| it.contains(cause))
        });
    }
    machine.write("/plugins/kubelet_internal_checkpoint", "{}");
    plugin.process.await_log("count as held");
    sleep(A_WHILE);
    assert_eq!((shared.ids().len(), shared.healthy().len()), (3, 2));
    edit(&machine, "shards: 5");
    await_true("growth beside a retired ID", || shared.healthy().len() == 5);
    machine.set_claims(&[]);
    await_true("the last ID to go", || shared.ids().len() == 5);
}

#[test]
fn withdraws_ids_only_behind_a_taint() {
    let (api, machine) = (cluster(), machine(&config("shards: 2")));
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
    let shared = kubelet.plugin(SHARED);
    set_allocatable(&api, "2");
    api.set_pod("bound", json!({"phase": "Pending"}));

    edit(&machine, "mode: whole");
    await_true("the taint", || taints(&api) == "theirs shardgate.dev/relayout");
    sleep(A_WHILE);
    assert_eq!(shared.healthy().len(), 2, "a bound pod has yet to be admitted");
    machine.set_claims(&[("bound", SHARED, "GPU-a::1")]);
    api.set_pod("bound", json!({"phase": "Running"}));
    await_true("the withdrawal", || shared.healthy().is_empty());
    sleep(A_WHILE);
    assert_ne!(taints(&api), "theirs", "the scheduler still counts two");
    set_allocatable(&api, "0");
    await_true("the taint to go", || taints(&api) == "theirs");

    assert_eq!((shared.ids(), kubelet.resources()), (vec!["GPU-a::1".into()], vec![SHARED.into()]));
    api.set_pod("bound", json!({"phase": "Succeeded"}));
    assert_eq!(kubelet.plugin(WHOLE).healthy(), ["GPU-a::1"]);
}

#[test]
fn never_leaves_the_taint_behind() {
    let (api, machine) = (cluster(), machine(&config("shards: 2")));
    let tainted = |shards: u32| {
        set_allocatable(&api, "0");
        let (kubelet, plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
        kubelet.plugin(SHARED);
        sleep(A_WHILE / 3);
        set_allocatable(&api, "9");
        edit(&machine, &format!("shards: {shards}"));
        await_true("the taint", || taints(&api) != "theirs");
        plugin
    };
    let mut plugin = tainted(1);
    plugin.process.terminate();
    plugin.process.wait();
    assert_eq!(taints(&api), "theirs");

    edit(&machine, "shards: 3");
    drop(tainted(2));
    set_allocatable(&api, "2");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
    await_true("the successor to clean up", || {
        taints(&api) == "theirs" && plugin.status()["devices"][0]["retiring"] == 0
    });
    drop((plugin, kubelet));

    drop(tainted(1));
    std::fs::remove_file(machine.path("/state/config.json")).unwrap();
    edit(&machine, "shards: none");
    Process::failure(
        machine.command("serve").arg("--node-name=node-1").env("KUBECONFIG", api.kubeconfig()),
    );
    assert_eq!(taints(&api), "theirs");
}

#[test]
fn a_whole_card_is_not_shared_under_its_holder_even_across_a_restart() {
    let machine = machine(&config("mode: whole"));
    machine.set_claims(&[("pod", WHOLE, "GPU-a::1")]);
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    kubelet.plugin(WHOLE);
    drop((plugin, kubelet));

    // The first ticket has the same ID, in the same resource.
    edit(&machine, "resource: nvidia.com/gpu");
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    let resource = kubelet.plugin(WHOLE);
    sleep(A_WHILE);
    assert!(resource.healthy().is_empty() && resource.lists().iter().all(|list| list.len() == 1));
    machine.set_claims(&[]);
    await_true("the tickets", || resource.healthy().len() == 10);
}

#[test]
fn without_dra_a_dynamic_device_is_served_whole_and_says_what_slices_lack() {
    let api = cluster();
    let machine = machine(&config("mode: dynamic, allocation: opaque"));
    let (kubelet, plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
    let device = || plugin.status()["devices"][0].clone();
    await_true("the probe", || device()["claimError"].is_string() && plugin.is_ready());
    assert_eq!(device()["claimError"], "the cluster has no resource.k8s.io/v1");
    assert_eq!(device()["healthy"], true);
    kubelet.plugin(WHOLE).allocate(&["GPU-a::1"]).unwrap();
    assert!(plugin.get("/metrics").contains(r#"code="dra-unavailable"} 1"#));
}

#[test]
fn follows_the_nodes_cordon_and_labels() {
    let api = cluster();
    let machine = machine(
        "node: {settlePeriod: 0s}\ndevices: [{match: {nodeLabels: {pool: a}}, mode: whole}]",
    );
    let (kubelet, plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
    let shared = kubelet.plugin(SHARED);
    let cordon = |value| {
        api.patch_node(json!({"metadata": {"annotations": {"shardgate.dev/cordon": value}}}))
    };
    for (names, left) in [("gpu-A, GPU-z", "GPU-b::1"), ("1", "GPU-a::1")] {
        cordon(names);
        await_true(names, || shared.ids().len() == 10 && shared.healthy().contains(&left.into()));
    }
    plugin.process.await_log("\"GPU-z\", which is no device here");
    machine.write("/config.yaml", "devices: [{match: {uuid: GPU-b}, resource: amd.com/gpu.x}]");
    await_true("a cordon not to hide a bad edit", || plugin.status()["configError"].is_string());
    cordon("");
    await_true("both cards", || shared.healthy().len() == 20);
    api.patch_node(json!({"metadata": {"labels": {"pool": "a"}}}));
    await_true("both to be whole", || kubelet.plugin(WHOLE).healthy().len() == 2);
}

#[test]
fn withholds_cards_that_pods_hold_from_another_plugin() {
    let cases = [
        (WHOLE, "GPU-b", 10),
        (WHOLE, "GPU-b::0", 10),
        (WHOLE, "1", 10),
        (WHOLE, "who-knows", 0),
        ("nvidia.com/rdma", "1", 20),
    ];
    for (resource, id, healthy) in cases {
        let (api, machine) = (cluster(), machine("node: {settlePeriod: 0s}"));
        api.set_pod("theirs", json!({"phase": "Running"}));
        machine.set_claims(&[("theirs", resource, id)]);
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
        let shared = kubelet.plugin(SHARED);
        assert_eq!(shared.healthy(), shared.ids()[..healthy], "{id}");
        assert_eq!(kubelet.plugin("amd.com/gpu.shared").healthy().len(), 10);
        api.set_pod("theirs", json!({"phase": "Failed"}));
        await_true("the release", || shared.healthy().len() == 20);
    }
}

#[test]
fn a_damaged_checkpoint_frees_no_card_of_another_plugins_pods() {
    let machine = machine("node: {settlePeriod: 0s}");
    machine.set_claims(&[("theirs", WHOLE, "GPU-b")]);
    for _ in 0..2 {
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
        assert_eq!(kubelet.plugin(SHARED).healthy().len(), 10);
        machine.write("/plugins/kubelet_internal_checkpoint", "damaged");
    }
}

#[test]
fn a_card_that_would_spoil_a_resource_is_the_one_left_out_also_after_a_restart() {
    let machine =
        machine("devices: [{match: {uuid: GPU-a}, resource: nvidia.com/gpu}, {mode: whole}]");
    machine.set_inventory(&json!([super::inventory()[1]]));
    for _ in 0..2 {
        let (kubelet, plugin) = (machine.kubelet(), machine.serve());
        kubelet.plugin(WHOLE);
        machine.set_inventory(&super::inventory());
        await_true("the report", || plugin.status()["configError"].is_string());
        assert_eq!(kubelet.plugin(WHOLE).ids(), ["GPU-b::1"]);
    }
}
