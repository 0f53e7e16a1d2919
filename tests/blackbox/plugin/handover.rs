//! The taint around a restart of the plugin, a fault, and a restart of the kubelet.

use std::thread::sleep;

use serde_json::json;
use shardgate_tests::{ApiServer, Hardware, Machine, Plugin, await_true};

use super::relayout::{A_WHILE, cluster, config, edit, set_allocatable, taints};
use super::{SHARED, await_healthy, installed, machine};
use crate::assert_says;

const TAINTED: &str = "theirs shardgate.dev/relayout";

fn serve(machine: &Machine, api: &ApiServer) -> Plugin {
    let mut command = machine.command("serve");
    command.args(["--node-name=node-1", "--handover-wait=2s"]).env("KUBECONFIG", api.kubeconfig());
    Plugin::spawn(&mut command)
}

#[test]
fn a_successor_takes_over_behind_the_taint_once_the_bound_pods_are_admitted() {
    let (api, machine) = (cluster(), machine(&config("shards: 2")));
    let (kubelet, mut old) = (machine.kubelet(), serve(&machine, &api));
    let before = kubelet.plugin(SHARED);
    set_allocatable(&api, "2");
    let new = serve(&machine, &api);
    await_true("the successor to stand by", || new.is_ready());
    assert_eq!(taints(&api), "theirs");

    api.set_pod("bound", json!({"phase": "Pending"}));
    old.process.terminate();
    await_true("the taint", || taints(&api) == TAINTED);
    sleep(A_WHILE);
    assert!(before.is_streaming(), "a bound pod has yet to be admitted");
    api.set_pod("bound", json!({"phase": "Running"}));
    assert!(old.process.wait().success());
    new.process.await_log("removed the taint");
    let log = new.process.log();
    assert!(log.find("registered with the kubelet").unwrap() < log.find("removed the").unwrap());
    assert_eq!((taints(&api), kubelet.plugin(SHARED).healthy().len()), ("theirs".into(), 2));
}

#[test]
fn without_a_successor_the_taint_stays_until_the_node_shows_none() {
    let (api, machine) = (cluster(), machine(&config("shards: 2")));
    let (kubelet, mut plugin) = (machine.kubelet(), serve(&machine, &api));
    let shared = kubelet.plugin(SHARED);
    set_allocatable(&api, "2");
    plugin.process.terminate();
    await_true("the plugin to stop serving", || !shared.is_streaming());
    sleep(A_WHILE);
    assert_eq!(taints(&api), TAINTED);
    set_allocatable(&api, "0");
    assert!(plugin.process.wait().success());
    assert_eq!(taints(&api), "theirs");
}

#[test]
fn a_plugin_that_loses_its_permissions_as_it_is_stopped_sets_no_taint() {
    let (api, machine) = (cluster(), machine(&config("shards: 2")));
    let (kubelet, mut plugin) = (machine.kubelet(), serve(&machine, &api));
    kubelet.plugin(SHARED);
    plugin.process.terminate();
    sleep(A_WHILE / 6);
    api.set_forbidden(true);
    assert!(plugin.process.wait().success());
    assert_eq!(taints(&api), "theirs");
}

#[test]
fn a_fault_withdraws_at_once_and_taints_until_the_node_has_caught_up() {
    let (api, machine) = (cluster(), machine(&config("shards: 2")));
    let (kubelet, _plugin) = (machine.kubelet(), serve(&machine, &api));
    let shared = kubelet.plugin(SHARED);
    set_allocatable(&api, "2");
    // A fault does not wait for this pod, as a withdrawal on purpose would.
    api.set_pod("bound", json!({"phase": "Pending"}));
    std::fs::remove_file(machine.path("/dev/nvidia3")).unwrap();
    await_true("the taint", || taints(&api) == TAINTED);
    await_healthy(&shared, 0);
    sleep(A_WHILE);
    assert_eq!(taints(&api), TAINTED);
    set_allocatable(&api, "0");
    await_true("the taint to go", || taints(&api) == "theirs");
}

#[test]
fn a_restarted_kubelet_finds_held_ids_healthy_for_a_while_behind_the_taint() {
    let (api, machine) = (cluster(), machine(&config("shards: 2")));
    api.set_pod("holder", json!({"phase": "Running"}));
    machine.set_claims(&[("holder", SHARED, "GPU-a::2")]);
    let (kubelet, _plugin) = (machine.kubelet(), serve(&machine, &api));
    let shared = kubelet.plugin(SHARED);
    edit(&machine, "mode: hidden");
    await_true("the withdrawal", || shared.healthy().is_empty() && taints(&api) == "theirs");

    drop(kubelet);
    await_true("the taint", || taints(&api) == TAINTED);
    let kubelet = machine.kubelet();
    let shared = kubelet.plugin(SHARED);
    assert_eq!(shared.healthy(), ["GPU-a::2"]);
    await_true("the withdrawal", || shared.healthy().is_empty() && taints(&api) == "theirs");
}

#[test]
fn a_successor_that_cannot_read_the_devices_is_not_ready() {
    let (api, machine) = (cluster(), installed("", "nvidia"));
    let (_kubelet, old) = (machine.kubelet(), serve(&machine, &api));
    await_true("readiness", || old.is_ready());
    std::fs::remove_file(machine.path(Hardware::of("nvidia").library.0)).unwrap();
    let new = serve(&machine, &api);
    await_true("the cause", || new.get("/readyz").contains("cannot read the nvidia devices"));
    assert_says(new.status()["waitingFor"].as_str().unwrap(), &["the running one serves"]);
}

#[test]
fn a_start_with_fewer_shards_than_the_node_counts_taints_until_it_has_caught_up() {
    let (api, machine) = (cluster(), machine(&config("shards: 2")));
    set_allocatable(&api, "10");
    let (_kubelet, _plugin) = (machine.kubelet(), serve(&machine, &api));
    await_true("the taint", || taints(&api) == TAINTED);
    set_allocatable(&api, "2");
    await_true("the taint to go", || taints(&api) == "theirs");
}

#[test]
fn an_outage_at_the_moment_of_leaving_does_not_strand_the_taint() {
    let (api, machine) = (cluster(), machine(&config("shards: 2")));
    let (kubelet, mut plugin) = (machine.kubelet(), serve(&machine, &api));
    let shared = kubelet.plugin(SHARED);
    plugin.process.terminate();
    await_true("the plugin to stop serving", || !shared.is_streaming());
    api.set_forbidden(true);
    set_allocatable(&api, "0");
    sleep(A_WHILE);
    api.set_forbidden(false);
    assert!(plugin.process.wait().success());
    assert_eq!(taints(&api), "theirs");
}
