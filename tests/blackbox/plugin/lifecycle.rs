//! Staying registered, and leaving tidily.

use std::fs;
use std::os::unix::fs::PermissionsExt as _;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use shardgate_tests::{Kubelet, Machine, Process, await_true};

use super::{SHARED, inventory, machine};
use crate::assert_says;

fn sockets(machine: &Machine) -> usize {
    fs::read_dir(machine.path("/plugins")).unwrap().count()
}

#[test]
fn waits_for_the_kubelet_and_follows_its_restarts_within_200_ms() {
    let machine = machine("");
    let plugin = machine.serve();
    plugin.process.await_log("not registered");
    assert!(!plugin.is_ready());

    let mut delays = Vec::new();
    for gap in [400, 0, 1, 5, 30, 0, 250, 10, 0, 60] {
        sleep(Duration::from_millis(gap));
        let kubelet = machine.kubelet();
        let shared = kubelet.plugin(SHARED);
        delays.push(shared.at - kubelet.started);
        assert_eq!(shared.healthy().len(), 20);
        kubelet.plugin("amd.com/gpu.shared");
        await_true("readiness", || plugin.is_ready());
        assert_eq!(sockets(&machine), 3);
    }
    println!("{delays:?}");
    // One may be lost to the other tests, which share the processor.
    delays.sort();
    assert!(delays[8] < Duration::from_millis(200), "{delays:?}");
}

#[test]
fn registers_again_when_its_stream_ends_or_its_socket_goes() {
    let machine = machine("");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let (first, amd) = (kubelet.plugin(SHARED), kubelet.plugin("amd.com/gpu.shared"));
    assert_eq!(fs::metadata(&first.socket).unwrap().permissions().mode() & 0o777, 0o600);

    kubelet.hang_up(SHARED);
    let second = kubelet.plugin(SHARED);
    plugin.process.await_log("ended the device list's stream");

    fs::remove_file(&second.socket).unwrap();
    await_true("a third registration", || kubelet.plugin(SHARED).at > second.at);
    assert!(kubelet.plugin(SHARED).allocate(&["GPU-a::1"]).is_ok());
    assert!(amd.is_streaming(), "the other resource is not disturbed");
}

#[test]
fn one_refused_resource_does_not_stop_the_others() {
    let machine = machine("");
    let kubelet = Kubelet::refusing(&machine.path("/plugins"), &["amd.com/gpu.shared"]);
    let plugin = machine.serve();
    assert_says(&plugin.process.await_log("refused"), &["amd.com/gpu.shared", "not this one"]);
    assert!(kubelet.plugin(SHARED).allocate(&["GPU-a::1"]).is_ok());
    assert!(!plugin.is_ready());
}

#[test]
fn idles_until_there_are_devices() {
    let machine = machine("");
    machine.set_inventory(&json!([]));
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    await_true("readiness", || plugin.is_ready());
    assert_eq!(sockets(&machine), 1);
    machine.set_inventory(&inventory());
    assert_eq!(kubelet.plugin(SHARED).ids().len(), 20);
}

#[test]
fn a_second_instance_takes_over_when_the_first_has_cleaned_up() {
    let machine = machine("");
    let (kubelet, mut first) = (machine.kubelet(), machine.serve());
    let old = kubelet.plugin(SHARED);
    let mut second = machine.serve();
    second.process.await_log("waiting for another instance");
    assert!(!second.is_ready() && old.is_streaming());

    first.process.terminate();
    assert!(first.process.wait().success());
    await_true("the takeover", || kubelet.plugin(SHARED).at > old.at);
    assert_eq!(old.ids().len(), 20, "the IDs were never withdrawn");

    second.process.terminate();
    assert!(second.process.wait().success());
    assert_eq!(sockets(&machine), 1);
}

#[test]
fn clears_away_the_sockets_of_a_killed_instance() {
    let machine = machine("");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let old = kubelet.plugin("amd.com/gpu.shared");
    drop(plugin);
    assert!(old.socket.exists());
    machine.set_inventory(&json!([]));
    fs::remove_dir_all(machine.path("/state")).unwrap();
    let plugin = machine.serve();
    await_true("readiness", || plugin.is_ready());
    assert!(!old.socket.exists());
}

#[test]
fn long_names_get_short_sockets_and_a_deep_directory_an_error() {
    let [a, b] = ["a", "b"].map(|end| format!("nvidia.com/gpu.{}{end}", "x".repeat(58)));
    let rules = format!(
        "{{match: {{uuid: GPU-a}}, resource: {a}}}, {{match: {{uuid: GPU-b}}, resource: {b}}}"
    );
    let machine = machine(&format!("devices: [{rules}]"));
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    assert_ne!(kubelet.plugin(&a).socket, kubelet.plugin(&b).socket);

    let deep = machine.path(&"d".repeat(80));
    let error = Process::failure(machine.command("serve").arg("--plugin-dir").arg(&deep));
    assert_says(&error, &[deep.to_str().unwrap(), "107 bytes"]);
}
