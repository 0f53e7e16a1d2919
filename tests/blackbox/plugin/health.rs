//! Faults, and recovery from them.

use std::fs;
use std::time::{Duration, Instant};

use shardgate_proto::HEALTHY;
use shardgate_tests::{CARDS, Hardware, Machine, Registered, VENDORS, await_true};

use super::{BRIEF, SHARED, await_healthy, first_is, installed};
use crate::assert_says;

#[test]
fn every_vendors_health_call_counts_both_ways() {
    for hardware in &VENDORS {
        let machine = installed(BRIEF, hardware.vendor);
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
        let shared = kubelet.plugin(&hardware.shared());
        await_healthy(&shared, 20);
        machine.set_cards(hardware.vendor, &first_is("sick"));
        await_healthy(&shared, 10);
        machine.set_cards(hardware.vendor, CARDS);
        await_healthy(&shared, 20);
    }
}

#[test]
fn an_xid_flips_all_ids_of_its_card_at_once_for_the_quiet_period() {
    let machine = installed("node: {quietPeriod: 2s}\ndevices: [{naming: both}]", "nvidia");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let (pool, own) = (kubelet.plugin(SHARED), kubelet.plugin("nvidia.com/gpu0"));

    // The second card's is the application's own fault.
    let began = Instant::now();
    machine.set_cards("nvidia", &first_is("xid61").replace("ok", "xid43"));
    await_healthy(&own, 0);
    assert_says(&plugin.process.await_log("unhealthy"), &["nvidia device 0", "Xid 61"]);
    assert_says(&plugin.get("/metrics"), &["reason=\"Xid 61\"} 0"]);
    await_healthy(&own, 5);
    await_healthy(&pool, 10);
    assert!(began.elapsed() >= Duration::from_secs(2));

    let history = |resource: &Registered| {
        let healthy = |list: Vec<shardgate_proto::Device>| {
            list.iter().filter(|it| it.health == HEALTHY).count()
        };
        let mut counts = Vec::from_iter(resource.lists().into_iter().map(healthy));
        counts.dedup();
        counts
    };
    assert_eq!((history(&pool), history(&own)), (vec![10, 5, 10], vec![5, 0, 5]));
}

#[test]
fn the_probes_follow_an_edit_of_the_quiet_period() {
    let cards = |sick: usize| {
        let state = |card| if card < sick { "sick" } else { "ok" };
        String::from_iter((0..6).map(|card| format!("a{card} 0{card} {card} 1 {}\n", state(card))))
    };
    let machine = Machine::new("devices: [{shards: 2}]");
    machine.install("nvidia", "", &cards(0));
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin(SHARED);
    await_healthy(&shared, 12);
    machine.write("/config.yaml", format!("{BRIEF}devices: [{{shards: 3}}]"));
    await_healthy(&shared, 18);

    // Each fault needs a round of its own, and the default has 2 s between rounds.
    let mut shortest = Duration::MAX;
    for sick in 1..=6 {
        let began = Instant::now();
        machine.set_cards("nvidia", &cards(sick));
        await_healthy(&shared, 18 - 3 * sick);
        if sick > 1 {
            shortest = shortest.min(began.elapsed());
        }
    }
    assert!(shortest < Duration::from_secs(1), "{shortest:?}");
}

#[test]
fn a_restart_forgets_neither_a_fault_nor_a_lost_card() {
    let machine = Machine::new("");
    machine.install("nvidia", "", "a0 01 0 1 ok\nb0 02 1 1 ok\nc0 03 2 1 ok\nd0 04 3 1 ok");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let before = kubelet.plugin(SHARED);
    machine.set_cards("nvidia", "a0 01 0 1 xid48\nb0 02 1 1 lost\nc0 03 2 1 ok\nd0 04 3 1 ok");
    await_healthy(&before, 20);
    drop((plugin, kubelet));

    // No driver tells of an Xid twice.
    machine.set_cards("nvidia", "a0 01 0 1 ok\nb0 02 1 1 lost\nc0 03 2 1 sick\nd0 04 3 1 ok");
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    let after = kubelet.plugin(SHARED);
    assert_eq!((after.ids(), after.healthy()), (before.ids(), before.ids()[30..].to_vec()));
    assert!(after.lists().iter().all(|list| *list == after.devices()));
    let table = machine.run("devices", &[]).0;
    assert_says(
        &table,
        &["unhealthy: Xid 48", "the GPU is lost (15)", "uncorrectable memory errors"],
    );
}

#[test]
fn a_call_that_hangs_blocks_nothing_else() {
    let machine = installed(BRIEF, "nvidia");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin(SHARED);
    let ids = shared.ids();

    machine.set_cards("nvidia", &first_is("hang"));
    await_true("the verdict", || {
        assert!(shared.allocate(&shared.prefer(&ids, &[], 2)).is_ok());
        shared.healthy() == ids[10..]
    });
    plugin.process.await_log("a driver call hangs");
    machine.set_cards("nvidia", &first_is("hang").replace("ok", "sick"));
    await_healthy(&shared, 0);
    machine.set_cards("nvidia", CARDS);
    await_healthy(&shared, 20);
}

#[test]
fn cards_stay_listed_while_their_driver_is_away() {
    let machine = installed(BRIEF, "nvidia");
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin(SHARED);
    fs::remove_file(machine.path(&format!("{}.cards", Hardware::of("nvidia").library.0))).unwrap();
    await_healthy(&shared, 0);
    machine.set_cards("nvidia", CARDS);
    await_healthy(&shared, 20);
    assert!(shared.lists().iter().all(|list| list.len() == 20));
}

#[test]
fn a_vanished_node_is_a_fault_under_any_allocation() {
    let machine = installed(&format!("{BRIEF}devices: [{{allocation: env}}]"), "nvidia");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin(SHARED);
    fs::remove_file(machine.path("/dev/nvidia5")).unwrap();
    await_true("the fault", || shared.healthy() == shared.ids()[10..]);
    plugin.process.await_log("the host has no /dev/nvidia5");
    machine.add_nodes("/dev/nvidia5");
    await_healthy(&shared, 20);
}

#[test]
fn procfs_heals_nothing() {
    let machine = installed(BRIEF, "nvidia");
    machine.set_cards("nvidia", &first_is("sick"));
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let before = kubelet.plugin(SHARED);
    for (bus, id) in [("3b", &before.ids()[0]), ("af", &before.ids()[10])] {
        let information = format!("GPU UUID: {}\nDevice Minor: 4\n", id.replace("::1", ""));
        machine
            .write(&format!("/proc/driver/nvidia/gpus/0000:{bus}:00.0/information"), information);
    }
    drop((plugin, kubelet));

    let library = Hardware::of("nvidia").library.0;
    fs::remove_file(machine.path(library)).unwrap();
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    plugin.process.await_log("read from procfs");
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(kubelet.plugin(SHARED).healthy(), before.healthy());

    machine.install("nvidia", "", &first_is("mismatch"));
    assert_eq!(machine.run("devices", &[]).0.matches("different versions").count(), 2);
}

#[test]
fn a_lost_chip_spares_its_neighbour_on_the_card() {
    let machine = Machine::new(BRIEF);
    machine.install("ascend", "-DDUO", CARDS);
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin("huawei.com/npu.shared");
    machine.set_cards("ascend", &first_is("lost"));
    await_healthy(&shared, 10);
    assert_eq!((shared.ids().len(), &*shared.healthy()[0]), (20, "4::1"));
}

#[test]
fn cards_are_still_probed_when_the_driver_fails_in_other_ways() {
    let machine = installed(BRIEF, "nvidia");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin(SHARED);
    machine.set_cards("nvidia", &first_is("deaf"));
    plugin.process.await_log("Xids can go unseen");
    machine.set_cards("nvidia", &first_is("uncounted").replace("ok", "sick"));
    await_healthy(&shared, 10);
}

#[test]
fn a_device_that_its_rule_cannot_serve_freezes_no_other() {
    let machine = installed(&format!("{BRIEF}devices: [{{allocation: cdi}}]"), "nvidia");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    await_true("readiness", || plugin.is_ready());
    machine.install("mthreads", "", "a0 01 0 1 ok");
    assert_says(
        &plugin.process.await_log("is not offered"),
        &["mthreads device 0", "`allocation: env`"],
    );
    machine.set_cards("nvidia", &first_is("sick"));
    await_healthy(&kubelet.plugin(SHARED), 10);
}
