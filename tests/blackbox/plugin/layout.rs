//! Which IDs are offered, under which names.

use serde_json::json;
use shardgate_tests::{ApiServer, Process, await_true};

use super::{SHARED, inventory, machine};
use crate::assert_says;

#[test]
fn shares_each_device_ten_ways_with_numa_where_it_is_known() {
    let machine = machine("");
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin(SHARED);
    let ids = ["a", "b"].iter().flat_map(|card| (1..=10).map(move |n| format!("GPU-{card}::{n}")));
    assert_eq!(shared.healthy(), Vec::from_iter(ids));
    assert_eq!(shared.devices()[0].topology.as_ref().unwrap().nodes[0].id, 1);
    assert_eq!(shared.devices()[10].topology, None);
    assert!(
        shared.options.get_preferred_allocation_available && !shared.options.pre_start_required
    );
    assert_eq!(shared.pre_start(&["GPU-a::1"]), Ok(()));
    assert_eq!(kubelet.plugin("amd.com/gpu.shared").healthy().len(), 10);
}

#[test]
fn rules_decide_mode_and_name() {
    let cases: [(&str, &[(&str, &str)]); 4] = [
        ("{mode: whole}", &[("gpu", "GPU-a::1 GPU-b::1")]),
        ("{shards: 1, naming: perDevice}", &[("gpu0", "GPU-a::1"), ("gpu1", "GPU-b::1")]),
        (
            "{match: {model: 'H*'}, shards: 3, naming: both}, {mode: whole}",
            &[("gpu", "GPU-b::1"), ("gpu.shared", "GPU-a::1 GPU-a::3"), ("gpu0", "GPU-a::2")],
        ),
        (
            "{match: {index: 0}, mode: hidden}, {shards: 2, resource: nvidia.com/gpu}",
            &[("gpu", "GPU-b::1 GPU-b::2")],
        ),
    ];
    for (rules, expected) in cases {
        let machine =
            machine(&format!("devices: [{{match: {{vendor: amd}}, mode: hidden}}, {rules}]"));
        let (kubelet, plugin) = (machine.kubelet(), machine.serve());
        for (name, ids) in expected {
            assert_eq!(
                kubelet.plugin(&format!("nvidia.com/{name}")).ids().join(" "),
                *ids,
                "{rules}"
            );
        }
        await_true("readiness", || plugin.is_ready());
        assert_eq!(kubelet.resources().len(), expected.len(), "{rules}");
    }
}

#[test]
fn node_labels_are_remembered_for_a_start_without_the_api_server() {
    let api = ApiServer::start();
    api.patch_node(json!({"metadata": {"labels": {"pool": "training"}}}));
    let machine = machine("devices: [{match: {nodeLabels: {pool: training}}, mode: whole}]");
    for silent in [false, true] {
        api.set_silent(silent);
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
        assert_eq!(kubelet.plugin("nvidia.com/gpu").ids().len(), 2);
        assert!(!kubelet.resources().contains(&SHARED.to_owned()));
    }
}

#[test]
fn edits_to_the_inventory_apply_live() {
    let machine = machine("");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let (nvidia, amd) = (kubelet.plugin(SHARED), kubelet.plugin("amd.com/gpu.shared"));

    let mut edited = inventory();
    edited[0]["memory_status"] = json!("unhealthy");
    edited.as_array_mut().unwrap().pop();
    machine.set_inventory(&edited);
    await_true("the fault", || nvidia.healthy().len() == 10);
    assert!(nvidia.ids().len() == 20 && nvidia.healthy()[0] == "GPU-b::1");
    await_true("the AMD card to go", || !amd.is_streaming() && !amd.socket.exists());
    assert_eq!(amd.ids(), [""; 0]);

    machine.write("/inventory.json", "[{");
    assert_says(&plugin.process.await_log("last good inventory"), &["inventory.json:1"]);
    assert_eq!(nvidia.ids().len(), 20);
}

#[test]
fn a_bad_file_stops_the_start_with_line_and_cause() {
    let cases = [
        ("devices:\n- mode: shared\n  shards: ten", "config.yaml:3: expected a whole number"),
        (
            "devices:\n- resource: nvidia.com/gpu",
            "config.yaml:2: amd device 0 cannot be offered as nvidia.com/gpu",
        ),
        (
            "devices:\n- match: {uuid: GPU-a}\n  placement: pack",
            "would have `placement: pack` for nvidia device 0 (line 2) but `placement: spread`",
        ),
        (
            "devices:\n- {match: {uuid: GPU-a}, resource: nvidia.com/gpu}\n- mode: whole",
            "config.yaml:3: nvidia.com/gpu would have `mode: shared`",
        ),
    ];
    for (config, message) in cases {
        assert_says(&Process::failure(&mut machine(config).command("serve")), &[message]);
    }
    let machine = machine("");
    machine.write("/inventory.json", "[\n  {\"manufacturer\": \"amd\", \"index\": 4}\n]");
    let error = Process::failure(&mut machine.command("serve"));
    assert_says(&error, &["inventory.json:2: amd device 4 has no `uuid`"]);
}
