//! Finding devices through the real loading path, with stand-in libraries and sysfs trees.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;
use shardgate_tests::{CARDS, Hardware, Machine, Plugin, VENDORS, await_true};

use super::{SHARED, column, installed, summary};
use crate::assert_says;

#[test]
fn reads_each_vendors_cards() {
    const UUID: &str = "GPU-e5f60718-0000-4000-8000-00000000cafe";
    let drm = json!({"card_id": 5, "renderd_id": 133});
    let cases = [
        ("nvidia", "", UUID, json!({"minor_number": 5})),
        ("nvidia", "-DOLD", UUID, json!({"minor_number": 5})),
        (
            "amd",
            "",
            "GPU-a1b2c3d4e5f60718",
            json!({"card_id": 5, "renderd_id": 133, "kfd_id": "0x0"}),
        ),
        ("ascend", "", "A1B2C3D4 E5F60718 A 140C979 3039", json!({"physical_id": 5})),
        ("ascend", "-DOLD", "A1B2C3D4 E5F60718 A 140C979 3039", json!({"physical_id": 5})),
        ("ascend", "-DSECOND", "A1B2C3D4 E5F60718 A 140C979 3039", json!({"physical_id": 5})),
        ("cambricon", "", "MLU-e5f60718-0000-4000-8000-00000000cafe", json!({})),
        ("hygon", "", "GPU-a1b2c3d4e5f60718", drm.clone()),
        ("iluvatar", "", UUID, json!({"minor_number": 5})),
        ("metax", "", UUID, drm),
        ("mthreads", "", &UUID[4..], json!({})),
        ("thead", "", UUID, json!({"minor_number": 5})),
    ];
    for (vendor, flags, uuid, mut appendix) in cases {
        let machine = Machine::new("");
        machine.install(vendor, flags, CARDS);
        let mut devices = machine.devices();
        devices.sort_by_key(|device| device["index"].as_u64());
        json_patch::merge(&mut appendix, &json!({"bdf": "0000:3b:00.0", "numa": "1"}));
        assert_eq!(
            (&devices[0]["uuid"], &devices[0]["appendix"]),
            (&json!(uuid), &appendix),
            "{vendor}"
        );
        assert_eq!(column(&devices, "/manufacturer"), json!([vendor, vendor]));
        assert_eq!(column(&devices, "/memory"), json!([81920, 24576]), "{vendor}");
        assert_eq!(column(&devices, "/appendix/numa"), json!(["1", null]), "{vendor}");
        assert_eq!(column(&devices, "/shardgate/fault"), json!([null, null]), "{vendor}");
        assert_ne!(devices[0]["name"], "", "{vendor}");

        // What it prints is an inventory that means the same.
        let printed = machine.devices();
        machine.set_inventory(&json!(printed));
        assert_eq!(machine.devices(), printed, "{vendor}");
    }
}

#[test]
fn serves_all_nine_at_once() {
    let machine = Machine::new("");
    for (bus, hardware) in VENDORS.iter().enumerate() {
        machine.install(
            hardware.vendor,
            "",
            &CARDS.replace(" 3b ", &format!(" 1{bus} ")).replace(" af ", &format!(" 2{bus} ")),
        );
    }
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    await_true("readiness", || plugin.is_ready());
    for hardware in &VENDORS {
        assert_eq!(kubelet.plugin(&hardware.shared()).healthy().len(), 20, "{}", hardware.vendor);
    }
}

#[test]
fn the_table_says_what_is_offered() {
    let machine = Machine::new("devices: [{match: {index: 1}, mode: whole, placement: pack}]");
    assert_eq!(machine.run("devices", &[]), ("No devices found.\n".into(), "".into()));
    machine.install("amd", "", &CARDS.replacen("ok", "sick", 1));
    let expected = "\
DEVICE   ID                     MODEL      MEMORY      MODE     RESOURCE                 POLICY           HEALTH
amd 0    GPU-a1b2c3d4e5f60718   Stand-in   81920 MiB   shared   amd.com/gpu.shared x10   opaque, spread   unhealthy: uncorrectable memory errors; repair the device or its driver; it is offered again after node.quietPeriod
amd 1    GPU-1122334455667788   Stand-in   24576 MiB   whole    amd.com/gpu x1           opaque, pack     healthy

amd is injected by opaque: no CDI spec of kind amd.com/gpu names the devices, and its nodes are known
";
    assert_eq!(machine.run("devices", &[]).0, expected);
}

#[test]
fn reads_mig_instances_and_nvlink_peers() {
    let machine = Machine::new("");
    machine.install(
        "nvidia",
        "",
        "a0 01 0 81559 mig\nb0 02 1 81559 nvlink\nc0 03 2 81559 ok\nd0 04 3 81559 nvlink",
    );
    let devices = machine.devices();
    assert_eq!(column(&devices, "/appendix/peers"), json!([null, [3], null, [1]]));
    let instances = devices[0]["appendix"]["mig_devices"].as_array().unwrap();
    assert_eq!(column(instances, "/name"), json!(["3g.40gb", "1c.2g.20gb", "1g.10gb+me"]));
    assert_eq!(instances[1]["appendix"], json!({"gpu_instance_id": 7, "compute_instance_id": 1}));
    assert_eq!(instances[1]["uuid"], "MIG-000000a3-0000-4000-8000-00000000cafe");
}

#[test]
fn amd_takes_the_rest_from_kfd() {
    let machine = installed("devices: [{allocation: env}]", "amd");
    let node = |name: &str, properties: &str| {
        machine.write(&format!("/sys/class/kfd/kfd/topology/nodes/{name}/properties"), properties);
    };
    node("0", "simd_count 0\nlocation_id 0\n");
    node("2", "simd_count 120\nsimd_per_cu 2\ndomain 0\nlocation_id 15104\nunique_id 255\n");
    node("1", "simd_count 1216\nsimd_per_cu 4\ndomain 0\nlocation_id 44800\nunique_id 0\n");
    node("2/io_links/0", "type 2\nnode_to 0\n");
    node("2/io_links/1", "type 11\nnode_to 1\n");
    node("1/io_links/0", "type 2\nnode_to 2\n");
    for bus in ["3b", "af"] {
        let path = format!("/sys/module/amdgpu/drivers/pci:amdgpu/0000:{bus}:00.0/unique_id");
        fs::remove_file(machine.path(&path)).unwrap();
    }
    let devices = machine.devices();
    assert_eq!(column(&devices, "/uuid"), json!(["GPU-00000000000000ff", "PCI-0000-af-00.0"]));
    assert_eq!(column(&devices, "/cores"), json!([60, 304]));
    assert_eq!(column(&devices, "/appendix/peers"), json!([[1], null]));

    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    let answer = kubelet.plugin("amd.com/gpu.shared").allocate(&["PCI-0000-af-00.0::1"]);
    assert_eq!(summary(answer), "AMD_VISIBLE_DEVICES=1", "its runtime knows no such UUID");
}

#[test]
fn a_display_adapter_under_another_driver_is_no_accelerator() {
    let machine = installed("", "amd");
    machine.plug_in("amd", "a0 01 0 16 ok");
    machine
        .add_nodes("/sys/bus/pci/devices/0000:01:00.0/drm/card0 /sys/bus/pci/drivers/radeon/bind");
    symlink("../../drivers/radeon", machine.path("/sys/bus/pci/devices/0000:01:00.0/driver"))
        .unwrap();
    assert_eq!(column(&machine.devices(), "/memory"), json!([81920, 24576]));
}

#[test]
fn rules_stay_with_their_cards_when_the_driver_renumbers() {
    let machine = Machine::new(
        "devices: [{match: {index: 0}}, {match: {index: 1}, mode: whole}, {mode: hidden}]",
    );
    let cards = ["a0 01 0 1 ok\n", "b0 02 1 1 ok\n", "c0 03 2 1 ok\n"];
    machine.install("cambricon", "", &cards.concat());
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let whole = kubelet.plugin("cambricon.com/mlu");
    let ids = whole.ids();
    machine.set_cards("cambricon", &cards[1..].concat());
    plugin.process.await_log("cambricon device 1 keeps its index");
    await_true("the driver's new number", || {
        summary(whole.allocate(&ids)) == "CAMBRICON_VISIBLE_DEVICES=0"
    });
    assert_eq!(whole.healthy(), ids);
    assert_eq!(column(&machine.devices(), "/shardgate/mode"), json!(["whole", "hidden"]));
}

#[test]
fn nvidia_falls_back_to_procfs() {
    let machine = Machine::new("");
    let information =
        "Model: \t\t NVIDIA L4\nIRQ:   \t\t 44\nGPU UUID: \t GPU-17\nDevice Minor: \t 6\n";
    machine.write("/proc/driver/nvidia/gpus/0000:3b:00.0/information", information);
    machine.write("/usr/lib64/libnvidia-ml.so.1", "not a library");
    let device = &machine.devices()[0];
    assert_eq!((&device["uuid"], &device["name"]), (&json!("GPU-17"), &json!("NVIDIA L4")));
    assert_eq!(device["appendix"], json!({"bdf": "0000:3b:00.0", "minor_number": 6}));
    assert_says(&machine.run("devices", &[]).1, &["read from procfs", "cannot load"]);
}

#[test]
fn finds_a_containerised_driver_and_what_its_library_needs() {
    let machine = Machine::new("devices: [{allocation: opaque}]");
    let (root, library) = ("/run/driver", "/usr/lib64/libnvidia-ml.so.580.1");
    machine.compile(&format!("{root}/lib64/libhelper.so"), "mtml.c -Wl,-soname,libhelper.so");
    let helper = machine.path(&format!("{root}/lib64"));
    machine.compile(
        &format!("{root}{library}"),
        &format!("nvml.c -Wl,--no-as-needed -L{} -lhelper", helper.display()),
    );
    symlink(library, machine.path(&format!("{root}/usr/lib64/libnvidia-ml.so.1"))).unwrap();
    machine.write(&format!("{root}{library}.cards"), CARDS);
    machine.add_nodes("/run/driver/dev/nvidiactl /run/driver/dev/nvidia5 /dev/nvidia-uvm");
    assert_eq!(machine.devices(), [json!(null); 0]);

    let kubelet = machine.kubelet();
    let _plugin = Plugin::spawn(machine.command("serve").args(["--driver-root", root]));
    let shared = kubelet.plugin(SHARED);
    assert_eq!(
        summary(shared.allocate(&shared.healthy()[..1])),
        "NVIDIA_VISIBLE_DEVICES=void /dev/nvidia-uvm /dev/nvidia5<-/run/driver/dev/nvidia5 \
         /dev/nvidiactl<-/run/driver/dev/nvidiactl"
    );
}

#[test]
fn a_broken_vendor_leaves_the_others_served() {
    let machine = installed("", "amd");
    machine.install("nvidia", "", "a0 01 0 1024 crash\nb0 07 1 1024 ok");
    machine.install("cambricon", "", "a0 02 0 1024 garbage\nb0 03 0 1024 ok\nb0 04 0 1024 ok");
    machine.install("metax", "", "a0 05 0 1024 ok");
    machine.compile(Hardware::of("metax").library.0, "rsmi.c");
    machine.plug_in("ascend", "a0 06 0 1024 ok");
    assert_eq!(
        column(&machine.devices(), "/manufacturer"),
        json!(["nvidia", "amd", "amd", "cambricon"])
    );
    let expected = [
        "nvidia: cannot read the device in slot 0: asking about it crashes",
        "cambricon: cannot read the device in slot 0",
        "cambricon: the device in slot 2 has the identity of another",
        "mxSmlInit is missing from the library",
        "ascend: waiting for the driver of 0000:06:00.0: the host has no libdcmi.so",
    ];
    assert_says(&machine.run("devices", &[]).1, &expected);
}

#[test]
fn picks_up_a_driver_that_loads_late_and_cards_that_come_and_go() {
    let machine = Machine::new("");
    machine.plug_in("nvidia", CARDS);
    machine.compile(Hardware::of("nvidia").library.0, "nvml.c");
    machine.add_nodes("/usr/bin/nvidia-container-runtime");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    assert_says(
        &plugin.process.await_log("waiting for the driver"),
        &["0000:3b:00.0", "not loaded (9)"],
    );
    await_true("readiness", || plugin.is_ready());

    machine.set_cards("nvidia", CARDS);
    let shared = kubelet.plugin(SHARED);
    assert_eq!(shared.healthy().len(), 20);
    let first = shared.ids()[..10].to_vec();
    machine.set_cards("nvidia", &format!("{CARDS}c0 c1 0 1024 ok"));
    await_true("a third card", || shared.healthy().len() == 30);
    machine.set_cards("nvidia", CARDS.lines().next().unwrap());
    await_true("two cards to go", || shared.ids() == first);
    assert_eq!(plugin.status()["warnings"], json!([]));
}

#[test]
fn says_how_to_make_an_ascend_chip_accept_a_second_container() {
    let machine = Machine::new("");
    machine.install("ascend", "", "a0 01 5 1024 ok\nb0 02 4 1024 unshared");
    let warning = machine.serve().process.await_log("second container");
    assert_says(&warning, &["ascend device 4", "`npu-smi set -t device-share -i 11 -d 1`"]);
    machine.write("/config.yaml", "devices: [{mode: whole}]");
    assert_eq!(machine.run("devices", &[]).1, "");
}

#[test]
fn a_runtime_gets_the_number_that_it_goes_by() {
    let cases = [
        ("ascend", "", "env", "ASCEND_VISIBLE_DEVICES=4"),
        ("ascend", "-DSECOND", "env", "ASCEND_VISIBLE_DEVICES=1"),
        ("ascend", "", "opaque", " /dev/davinci4 "),
        ("ascend", "-DSECOND", "opaque", " /dev/davinci1 "),
        ("iluvatar", "", "env", "IX_VISIBLE_DEVICES=1"),
    ];
    for (vendor, flags, allocation, expected) in cases {
        let machine = Machine::new(&format!("devices: [{{allocation: {allocation}}}]"));
        machine.install(vendor, flags, CARDS);
        machine.add_nodes("/dev/davinci0 /dev/davinci1");
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
        let shared = kubelet.plugin(&Hardware::of(vendor).shared());
        // The second card, under the ID that it had in 0.1.0.
        let id = if vendor == "ascend" { "4" } else { "GPU-55667788-0000-4000-8000-00000000cafe" };
        assert_says(&summary(shared.allocate(&[format!("{id}::1")])), &[expected]);
    }
}
