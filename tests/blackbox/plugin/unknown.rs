//! What a driver fails to tell us never becomes a fact, or another device's fault.

use std::fs;

use serde_json::{Value, json};
use shardgate_tests::{Machine, VENDORS};

use super::{SHARED, column, first_is, installed};
use crate::assert_says;

/// Whether the machine's only device is left out with a warning, or unhealthy. Otherwise it must
/// be just as it is when nothing fails.
#[track_caller]
fn is_doubted(machine: &Machine, clean: &[Value], case: &str) -> bool {
    let (printed, warnings) = machine.run("devices", &["-o", "json"]);
    let devices: Vec<Value> = serde_json::from_str(&printed).unwrap();
    let is_doubted = match devices.first() {
        Some(device) => !device["shardgate"]["fault"].is_null(),
        None => warnings.contains("cannot read the device"),
    };
    assert!(is_doubted || devices == clean, "{case}: {printed}");
    is_doubted
}

#[test]
fn no_failed_query_leaves_a_default_in_its_place() {
    let libraries = VENDORS.iter().filter(|it| it.vendor != "amd").map(|it| (it.vendor, "", "ok"));
    let variants = [("nvidia", "", "mig"), ("ascend", "-DOLD", "ok"), ("ascend", "-DSECOND", "ok")];
    for (vendor, flags, state) in libraries.chain(variants) {
        let (machine, card) = (Machine::new(""), format!("a0 3b 5 81920 {state}"));
        machine.install(vendor, flags, &card);
        let clean = machine.devices();
        // The first call that makes no difference is the one after the last of a reading.
        let doubted = (1..).take_while(|call| {
            machine.set_cards(vendor, &format!("{card},fail{call}"));
            is_doubted(&machine, &clean, &format!("{vendor} {flags}, call {call}"))
        });
        assert!(doubted.count() >= 3, "{vendor} {flags}");
    }
}

#[test]
fn nor_does_a_sysfs_file_that_cannot_be_read() {
    for file in ["unique_id", "product_name", "mem_info_vram_total", "ras/umc_err_count"] {
        let machine = Machine::new("");
        machine.install("amd", "", "a0 3b 5 81920 ok");
        let clean = machine.devices();
        let path =
            machine.path(&format!("/sys/module/amdgpu/drivers/pci:amdgpu/0000:3b:00.0/{file}"));
        fs::remove_file(&path).and_then(|()| fs::create_dir(&path)).unwrap();
        assert!(is_doubted(&machine, &clean, file));
    }
}

#[test]
fn a_crash_over_links_or_events_costs_no_device() {
    for (state, warning) in [
        ("tangled", "placement may miss links"),
        ("startled", "Xids can go unseen"),
        ("startled,slow", "Xids can go unseen"),
    ] {
        let machine = Machine::new("");
        machine.install("nvidia", "", &first_is(state));
        let (kubelet, plugin) = (machine.kubelet(), machine.serve());
        assert_says(&plugin.process.await_log(warning), &["crashes the vendor's library"]);
        let shared = kubelet.plugin(SHARED);
        assert_eq!((shared.healthy().len(), shared.lists().len()), (20, 1), "{state}");
    }
}

#[test]
fn a_rule_matches_whatever_we_print_for_a_device() {
    for hardware in &VENDORS {
        let machine = installed("", hardware.vendor);
        let uuid = machine.devices()[0]["uuid"].as_str().unwrap().to_owned();
        let table = machine.run("devices", &[]).0;
        let row = table.lines().nth(1).unwrap();
        let id = row.split("   ").map(str::trim).filter(|it| !it.is_empty()).nth(1).unwrap();
        // Where a vendor's IDs go by the index, that is what the table shows.
        let by_id = id.parse().map_or(json!({"uuid": id}), |index: u32| json!({"index": index}));
        for matcher in [json!({"uuid": uuid}), json!({"uuid": uuid.to_lowercase()}), by_id] {
            let config = json!({"devices": [{"match": matcher, "mode": "whole"}]});
            machine.write("/config.yaml", config.to_string());
            assert_eq!(
                column(&machine.devices(), "/shardgate/mode"),
                json!(["whole", "shared"]),
                "{matcher}"
            );
        }
    }
}
