//! AMD's devices, on trees like those that the amdgpu and KFD drivers put in sysfs.

use std::fs;

use serde_json::json;
use shardgate_tests::Machine;

use super::check::report;
use super::{column, installed, summary};
use crate::assert_says;

const SHARED: &str = "amd.com/gpu.shared";
const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";
const FIRST_CARD: &str = "/sys/module/amdgpu/drivers/pci:amdgpu/0000:3b:00.0";
const FIRST: &str = "GPU-a1b2c3d4e5f60718";
const SECOND: &str = "GPU-1122334455667788";

/// Adds a KFD node. Its location is the PCI bus, and then the partition's number.
fn add_node(machine: &Machine, number: u32, location: u32, minor: u32, id: u64, gib: u64) {
    let properties = format!(
        "cpu_cores_count 0\nsimd_count 152\nsimd_per_cu 4\ngfx_target_version 90402\ndevice_id 29857\n\
         domain 0\nlocation_id {location}\ndrm_render_minor {minor}\nunique_id {id}\n"
    );
    machine.write(&format!("{NODES}/{number}/properties"), properties);
    machine.write(&format!("{NODES}/{number}/name"), "ip discovery\n");
    let bank = format!("heap_type 1\nsize_in_bytes {}\n", gib << 30);
    machine.write(&format!("{NODES}/{number}/mem_banks/0/properties"), bank);
}

/// The first card has three partitions with these ids, and the second is whole.
fn partitioned(config: &str, ids: [u64; 3]) -> Machine {
    let machine = installed(config, "amd");
    machine.write(&format!("{FIRST_CARD}/current_compute_partition"), "TPX\n");
    add_node(&machine, 1, 0xaf00, 132, 0xb, 24);
    add_node(&machine, 2, 0x3b00, 133, ids[0], 26);
    // The driver makes more platform devices than the mode uses.
    for partition in 1..8 {
        let (card, render) =
            (format!("card{}", 5 + partition), format!("renderD{}", 133 + partition));
        for directory in ["/dev/dri", &format!("/sys/devices/platform/amdgpu_xcp_{partition}/drm")]
        {
            machine.add_nodes(&format!("{directory}/{card} {directory}/{render}"));
        }
        if let Some(id) = ids.get(partition as usize) {
            add_node(&machine, 2 + partition, 0x3b00 + partition, 133 + partition, *id, 26);
        }
    }
    machine
}

#[test]
fn each_partition_is_a_device_with_its_own_nodes() {
    let machine = partitioned("", [0xa; 3]);
    let devices = machine.devices();
    let uuids = json!([FIRST, format!("{FIRST}-p1"), format!("{FIRST}-p2"), SECOND]);
    assert_eq!(column(&devices, "/uuid"), uuids);
    assert_eq!(column(&devices, "/memory"), json!([26624, 26624, 26624, 24576]));
    assert_eq!(column(&devices, "/appendix/numa"), json!(["1", "1", "1", null]));

    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    assert_eq!(
        summary(kubelet.plugin(SHARED).allocate(&[format!("{FIRST}-p2::1")])),
        "AMD_VISIBLE_DEVICES=void /dev/dri/card7 /dev/dri/renderD135 /dev/kfd"
    );
    machine.set_inventory(&json!(devices));
    assert_eq!(machine.devices(), devices);
}

#[test]
fn a_cards_uuid_matches_all_of_its_partitions() {
    let cases = [
        (FIRST.to_owned(), ["whole", "whole", "whole", "shared"]),
        (format!("{FIRST}-p1"), ["shared", "whole", "shared", "shared"]),
    ];
    for (uuid, modes) in cases {
        let config = format!("devices: [{{match: {{uuid: {uuid}}}, mode: whole}}]");
        let devices = partitioned(&config, [0xa; 3]).devices();
        assert_eq!(column(&devices, "/shardgate/mode"), json!(modes));
    }
}

#[test]
fn each_variable_gets_kfds_id_unless_that_is_unknown_or_repeated() {
    let cases = [
        ([0xa0, 0xa1, 0xa2], "0xa1", "GPU-00000000000000a1"),
        ([0xa0, 0xa0, 0xa0], "1", "0"),
        ([0, 0, 0], "1", "0"),
    ];
    for (ids, for_runtime, for_rocm) in cases {
        let rule = "{mode: sliced, slices: [half], allocation: env}";
        let machine =
            partitioned(&format!("{{slices: {{half: {{memory: 50%}}}}, devices: [{rule}]}}"), ids);
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
        let halves = kubelet.plugin("amd.com/gpu.sliced.half");
        let variables = |device: &str| {
            let id = halves.ids().into_iter().find(|id| id.starts_with(&format!("{device}::")));
            let answer = halves.allocate(&[id.unwrap()]).unwrap();
            ["AMD", "ROCR"].map(|name| answer.envs[&format!("{name}_VISIBLE_DEVICES")].clone())
        };
        assert_eq!(variables(&format!("{FIRST}-p1")), [for_runtime, for_rocm]);
        assert_eq!(variables(SECOND), ["0xb", "GPU-000000000000000b"]);
    }
}

#[test]
fn a_device_keeps_the_index_and_the_ids_that_it_had_before_partitions_were_listed() {
    let machine =
        installed("devices: [{match: {index: 1}, mode: whole}, {allocation: env}]", "amd");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let before = kubelet.plugin(SHARED).ids();
    drop((plugin, kubelet));

    let upgraded = partitioned(&fs::read_to_string(machine.path("/config.yaml")).unwrap(), [0; 3]);
    fs::rename(machine.path("/state"), upgraded.path("/state")).unwrap();
    let (kubelet, _plugin) = (upgraded.kubelet(), upgraded.serve());
    assert_eq!(kubelet.plugin("amd.com/gpu").healthy(), [format!("{SECOND}::1")]);
    let shared = kubelet.plugin(SHARED);
    assert_eq!((shared.healthy().len(), &shared.healthy()[..10]), (30, &before[..]));
    assert_eq!(summary(shared.allocate(&[format!("{FIRST}-p1::1")])), "AMD_VISIBLE_DEVICES=1");
}

#[test]
fn when_kfd_refuses_we_say_so_and_offer_no_partition_as_a_whole_card() {
    let machine = partitioned("", [0xa; 3]);
    for number in 1..5 {
        let path = machine.path(&format!("{NODES}/{number}/properties"));
        fs::remove_file(&path).and_then(|()| fs::create_dir(&path)).unwrap();
    }
    let (code, report) = report(&machine, &[]);
    let faults = column(report["devices"].as_array().unwrap(), "/shardgate/fault");
    assert_eq!((code, faults[0].is_string(), faults[1].is_string()), (1, true, false));
    assert_says(
        &report["problems"].to_string(),
        &[
            "KFD does not list its TPX partitions",
            "links are unknown (cannot read",
            "`plugin.privileged: true`",
        ],
    );
}

#[test]
fn nor_when_kfd_lists_nothing() {
    let machine = partitioned("", [0xa; 3]);
    fs::remove_dir_all(machine.path(NODES)).unwrap();
    let devices = machine.devices();
    assert_eq!(column(&devices, "/shardgate/healthy"), json!([false, true]));
    assert_says(&devices[0].to_string(), &["KFD does not list its TPX partitions"]);
}

#[test]
fn a_chip_without_a_name_goes_by_its_architecture() {
    let machine = partitioned("", [0xa; 3]);
    fs::remove_file(machine.path(&format!("{FIRST_CARD}/product_name"))).unwrap();
    let chip = "gfx942 (0x74a1)";
    assert_eq!(column(&machine.devices(), "/name"), json!([chip, chip, chip, "Stand-in"]));
}

#[test]
fn an_apu_is_offered_only_alone_or_by_name() {
    let offer = |config: &str, cards: &str| {
        let machine = Machine::new(config);
        machine.install("amd", "", cards);
        add_node(&machine, 1, 0x3b00, 133, 0, 30);
        add_node(&machine, 2, 0xaf00, 132, 0xb, 24);
        let devices = machine.devices();
        assert_eq!(devices[0]["memory"], 30 * 1024);
        column(&devices, "/shardgate/mode")
    };
    let (apu, both) = ("0 3b 5 512 ok", "0 3b 5 512 ok\nb af 4 24576 ok");
    assert_eq!(offer("", apu), json!(["shared"]));
    assert_eq!(offer("", both), json!(["hidden", "shared"]));
    assert_eq!(
        offer("devices: [{match: {vendor: amd}, mode: whole}]", both),
        json!(["hidden", "whole"])
    );
    assert_eq!(
        offer("devices: [{match: {index: 0}, mode: whole}]", both),
        json!(["whole", "shared"])
    );
}

#[test]
fn our_spec_serves_non_root_pods_where_cdi_is_on() {
    let machine = installed("", "amd");
    let injection =
        |runtime| report(&machine, &["--container-runtime", runtime]).1["injection"].to_string();
    assert_says(
        &injection("containerd://2.1.0"),
        &["our spec gives its nodes to the container's user"],
    );
    assert_says(&injection("containerd://1.6.0"), &["its nodes are known"]);
}

#[test]
fn without_our_spec_root_pods_still_get_their_nodes() {
    let machine = installed("", "amd");
    machine.write("/run/cdi", "a file in the directory's place");
    machine.write("/state/memory.json", r#"{"node": {"runtime": "containerd://2.1.0"}}"#);
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    assert_says(&plugin.process.await_log("only root"), &["cannot write"]);
    assert_eq!(
        summary(kubelet.plugin(SHARED).allocate(&[format!("{FIRST}::1")])),
        "AMD_VISIBLE_DEVICES=void /dev/dri/card5 /dev/dri/renderD133 /dev/kfd"
    );
}
