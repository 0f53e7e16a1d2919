//! What a start makes of a lost state file, a bad configuration, or a Node that was made again.

use std::thread::sleep;

use serde_json::json;
use shardgate_tests::{Process, await_true};

use super::relayout::{A_WHILE, WHOLE, cluster, config, edit};
use super::{SHARED, await_healthy, column, installed, machine};
use crate::assert_says;

#[test]
fn a_lost_ledger_never_lets_a_pod_join_a_holder_of_another_layout() {
    let halves = "mode: sliced, slices: [half, half], enforcer: {required: false}";
    // The rule under which the first ID was given out, the new rule, and the new resource.
    let cases = [
        ("mode: whole", "resource: nvidia.com/gpu", WHOLE),
        ("mode: whole", "shards: 2", SHARED),
        ("mode: whole, resource: nvidia.com/gpu.shared", "shards: 2", SHARED),
        ("shards: 2", "mode: whole", WHOLE),
        (halves, "mode: whole", WHOLE),
    ];
    let damage = ["", "{\"nvidia/GP", "{}", "[]", "null"];
    for ((before, after, resource), ledger) in cases.into_iter().zip(damage) {
        let config = |rule| format!("slices: {{half: {{memory: 50%}}}}\n{}", config(rule));
        let machine = machine(&config(before));
        machine.set_inventory(
            &json!([{"manufacturer": "nvidia", "index": 0, "uuid": "GPU-a", "memory": 1000}]),
        );
        let (kubelet, plugin) = (machine.kubelet(), machine.serve());
        await_true("readiness", || plugin.is_ready());
        let held = kubelet.resources().remove(0);
        machine.set_claims(&[("pod", &held, &kubelet.plugin(&held).ids()[0])]);
        drop((plugin, kubelet));
        machine.write("/config.yaml", config(after));
        machine.write("/state/ledger.json", ledger);

        // The second start has the ledger that the first one made up.
        for is_last in [false, true] {
            let (kubelet, plugin) = (machine.kubelet(), machine.serve());
            let offered = kubelet.plugin(resource);
            sleep(A_WHILE / 2);
            assert_eq!(offered.healthy(), [""; 0], "{before} to {after}");
            let device = plugin.status()["devices"][0].take();
            assert_eq!(device["holders"][0]["uid"], "pod");
            assert!(!device.to_string().contains("plugin"), "{device}");
            if is_last {
                machine.set_claims(&[]);
                await_true("the new layout", || !offered.healthy().is_empty());
            }
        }
    }
}

#[test]
fn replicas_of_nvidias_time_slicing_are_listed_and_leave_the_others_usable() {
    let machine =
        machine("devices: [{match: {vendor: nvidia}, shards: 4, resource: nvidia.com/gpu}]");
    let claims = [("p", WHOLE, "GPU-a::0"), ("q", WHOLE, "GPU-a::3"), ("r", WHOLE, "GPU-b::1")];
    machine.set_claims(&claims);
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let offered = kubelet.plugin(WHOLE);
    assert_eq!((offered.ids().len(), offered.healthy().len()), (9, 8));
    assert!(!offered.healthy().contains(&"GPU-a::0".into()));
    let devices = plugin.status()["devices"].as_array().unwrap()[..2].to_vec();
    assert_eq!(column(&devices, "/healthy"), json!([true, true]));
    assert_eq!(column(&devices, "/holders/0/uid"), json!(["p", "r"]));
    assert_eq!(column(&devices, "/holders/1/uid"), json!(["q", null]));
}

#[test]
fn a_hidden_device_that_another_plugin_serves_causes_no_alarm() {
    for id in ["GPU-b", "GPU-b::0"] {
        let (api, machine) = (cluster(), machine(&config("shards: 2")));
        api.set_pod("theirs", json!({"phase": "Running"}));
        machine.set_claims(&[("theirs", WHOLE, id)]);
        let (kubelet, plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
        await_true("readiness", || plugin.is_ready());
        let healthy = || column(plugin.status()["devices"].as_array().unwrap(), "/healthy");
        assert_eq!(
            (healthy(), kubelet.resources()),
            (json!([true, true, true]), vec![SHARED.into()])
        );

        machine.write("/config.yaml", "devices: [{shards: 2}]");
        await_true("the hold to count", || healthy() == json!([true, false, true]));
        await_true("the first Event", || api.list("events").len() == 1);
    }
}

#[test]
fn a_rejected_edit_stays_rejected_whole_across_a_restart() {
    let too_large = "slices: {big: {memory: 41Gi, cores: 50%}}\n\
        devices: [{match: {index: 0}, mode: sliced, slices: [big, big]}, {mode: whole}]";
    let (api, machine) = (cluster(), installed("devices: [{shards: 3}]", "nvidia"));
    let kubelet = machine.kubelet();
    let first = machine.serve_in(&api.kubeconfig());
    await_true("readiness", || first.is_ready());
    drop(first);
    for (edit, cause) in [(too_large, "the slices take"), ("devices: [{shard: 2}]", "`shards`?")] {
        machine.write("/config.yaml", edit);
        let plugin = machine.serve_in(&api.kubeconfig());
        await_true("readiness", || plugin.is_ready());
        let status = plugin.status();
        assert_says(status["configError"].as_str().unwrap(), &["config.yaml:", cause]);
        let devices = status["devices"].as_array().unwrap();
        assert_eq!(column(devices, "/resources"), json!([{SHARED: 3}, {SHARED: 3}]));
        assert_eq!(column(devices, "/mode"), json!(["shared", "shared"]));
        assert_eq!(column(devices, "/withheld"), json!([null, null]));
        await_true("the Event", || {
            let event = api.list("events").pop().unwrap_or_default();
            event["reason"] == "ConfigRejected" && event.to_string().contains(cause)
        });
    }
    machine.write("/config.yaml", "devices: [{mode: whole}]");
    let _plugin = machine.serve_in(&api.kubeconfig());
    await_true("a good edit to apply", || !kubelet.resources().is_empty());
    await_true("the withdrawal", || api.node()["spec"]["taints"][1].is_object());
}

#[test]
fn a_new_node_takes_the_last_good_configuration_from_the_cluster() {
    let (api, machine) = (cluster(), machine("devices: [{shard: 2}]"));
    api.put_config("shardgate", Some("devices: [{shard: 2}]"));
    let mut command = machine.command("serve");
    command.arg("--config-map=shardgate").env("KUBECONFIG", api.kubeconfig());
    assert_says(&Process::failure(&mut command), &["did you mean `shards`?"]);

    api.put_config("shardgate-last-good", Some(&config("shards: 3")));
    let (kubelet, _plugin) = (machine.kubelet(), shardgate_tests::Plugin::spawn(&mut command));
    assert_eq!(kubelet.plugin(SHARED).healthy().len(), 3);
}

#[test]
fn the_state_directory_is_marked_and_a_later_format_is_read_only_if_it_allows() {
    let machine = machine("");
    for stored in [None, Some(json!({"version": 7, "readableBy": 1})), Some(json!("damaged"))] {
        stored.iter().for_each(|format| machine.write("/state/format.json", format.to_string()));
        let (_kubelet, plugin) = (machine.kubelet(), machine.serve());
        await_true("readiness", || plugin.is_ready());
        assert_eq!(machine.json("/state/format.json"), json!({"version": 1, "readableBy": 1}));
    }
    let later = json!({"version": 7, "readableBy": 2});
    machine.write("/state/format.json", later.to_string());
    assert_says(&Process::failure(&mut machine.command("serve")), &["format 7", "later release"]);
    assert_eq!(machine.json("/state/format.json"), later);
}

#[test]
fn a_node_that_is_made_again_gets_its_cordons_back() {
    let (api, machine) = (cluster(), machine(""));
    let set = |uid, cordon: Option<&str>| {
        api.patch_node(
            json!({"metadata": {"uid": uid, "annotations": {"shardgate.dev/cordon": cordon}}}),
        );
    };
    set("first", Some("GPU-a"));
    let (kubelet, plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
    await_healthy(&kubelet.plugin(SHARED), 10);
    drop((plugin, kubelet));

    set("second", None);
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
    await_true("the cordon", || {
        api.node()["metadata"]["annotations"]["shardgate.dev/cordon"] == "GPU-a"
    });
    await_true("the new Node to be noted", || {
        machine.json("/state/memory.json")["node"]["uid"] == "second"
    });
    assert_eq!(kubelet.plugin(SHARED).healthy().len(), 10);
    set("second", None);
    await_healthy(&kubelet.plugin(SHARED), 20);
}

#[test]
fn a_retired_id_that_stays_held_costs_no_calls() {
    let (api, machine) = (cluster(), machine(&config("shards: 2")));
    api.set_pod("holder", json!({"phase": "Running"}));
    machine.set_claims(&[("holder", SHARED, "GPU-a::2")]);
    let (kubelet, plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
    let shared = kubelet.plugin(SHARED);
    edit(&machine, "shards: 1");
    plugin.process.await_log("removed the taint");
    let before = api.requests();
    sleep(A_WHILE * 2);
    assert_eq!((api.requests(), shared.ids().len()), (before, 2));
    api.set_pod("holder", json!({"phase": "Succeeded"}));
    await_true("the ID to go", || shared.ids().len() == 1);
}
