//! NVIDIA's health: Xids, the driver's recovery action and remapped rows.

use serde_json::{Value, json};
use shardgate_tests::{CARDS, Machine, Plugin, await_true};

use super::{BRIEF, SHARED, await_healthy, column, first_is, installed};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

fn fault_codes(plugin: &Plugin) -> Value {
    column(plugin.status()["devices"].as_array().unwrap(), "/faultCode")
}

#[test]
fn each_state_of_the_driver_has_its_verdict() {
    let cases = [
        ("recovery0", None),
        ("recovery1", Some("reset-needed")),
        ("recovery2", Some("reset-needed")),
        ("recovery3", Some("reset-needed")),
        ("recovery4", Some("reset-needed")),
        ("recovery5", None),
        ("remapped0", None),
        ("remapped1", Some("memory-errors")),
        ("remapped1,mig", Some("memory-errors")),
        ("sick", Some("memory-errors")),
        ("sick,recovery0", None),
        ("xid31", None),
        ("xid94", None),
        ("xid154", None),
        ("xid61", Some("xid")),
        ("xid109", Some("reset-needed")),
        ("xid79,recovery0", Some("xid")),
        ("xid13", Some("reset-needed")),
        ("xid119", None),
        ("xid48", Some("xid")),
    ];
    let machine = Machine::new("node: {xids: {reset: [13], ignore: [119], transient: [48]}}");
    let card =
        |(n, (state, _)): (usize, _)| format!("{:x} {n:02x} {n} 81920 {state}\n", (n + 1) << 4);
    machine.install("nvidia", "", &String::from_iter(cases.into_iter().enumerate().map(card)));
    let (_kubelet, plugin) = (machine.kubelet(), machine.serve());
    await_true("readiness", || plugin.is_ready());
    assert_eq!(fault_codes(&plugin), Value::from_iter(cases.map(|(_, code)| code)));
}

#[test]
fn a_device_returns_once_its_driver_no_longer_asks_for_a_reset() {
    let machine = installed(BRIEF, "nvidia");
    machine.set_cards("nvidia", &first_is("recovery0"));
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin(SHARED);
    machine.set_cards("nvidia", &first_is("xid119,recovery1"));
    await_healthy(&shared, 10);
    machine.set_cards("nvidia", &first_is("recovery0"));
    await_healthy(&shared, 20);
}

#[test]
fn with_an_older_driver_it_stays_out_until_a_reboot() {
    let machine = installed(BRIEF, "nvidia");
    machine.write(BOOT_ID, "first");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    machine.set_cards("nvidia", &first_is("xid119"));
    await_healthy(&kubelet.plugin(SHARED), 10);
    drop((plugin, kubelet));

    // The second card's quiet period begins later, and ends.
    machine.set_cards("nvidia", &CARDS.replace("24576 ok", "24576 xid61"));
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    plugin.process.await_log("Xid 61");
    await_true("the second card", || fault_codes(&plugin) == json!(["reset-needed", null]));
    drop((plugin, kubelet));

    machine.set_cards("nvidia", CARDS);
    machine.write(BOOT_ID, "second");
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    await_healthy(&kubelet.plugin(SHARED), 20);
}

#[test]
fn an_xid_on_a_mig_instance_spares_the_others_unless_it_needs_a_reset() {
    let machine = Machine::new("node: {quietPeriod: 2s}");
    let card = |state: &str| format!("a0 3b 5 81559 mig,{state}");
    machine.install("nvidia", "", &card("ok"));
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let [hit, other] = ["3g.40gb", "1g.10gb.me"]
        .map(|profile| kubelet.plugin(&format!("nvidia.com/gpu.partitioned.mig-{profile}")));
    machine.set_cards("nvidia", &card("xid61,on5"));
    await_healthy(&hit, 0);
    plugin.process.await_log("Xid 61 on its instance MIG-000000a1");
    await_healthy(&hit, 1);
    assert_eq!(other.healthy().len(), 1);
    assert!(other.lists().iter().all(|list| *list == other.devices()), "it was out for a while");

    machine.set_cards("nvidia", &card("xid95,on5"));
    await_healthy(&other, 0);
    await_true("the status", || plugin.status()["devices"][0]["files"] == json!({}));
}
