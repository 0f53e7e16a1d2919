//! What a container is given.

use std::fs;
use std::os::unix::fs::MetadataExt as _;

use serde_json::json;
use shardgate_tests::{Machine, Process, await_true};

use super::{SHARED, machine, summary};
use crate::assert_says;

const A_BY_ENV: &str = "NVIDIA_VISIBLE_DEVICES=GPU-a /dev/nvidia-uvm /dev/nvidia3 /dev/nvidiactl";
const BOTH_BY_ENV: &str =
    "NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b /dev/nvidia-uvm /dev/nvidia2 /dev/nvidia3 /dev/nvidiactl";
const OUR_SPEC: &str = "/run/cdi/shardgate.dev-nvidia.json";
/// Two shards of one card and one of another, in no order.
const THREE: &[&str] = &["GPU-b::7", "GPU-a::1", "GPU-b::2"];

fn vendor_spec(names: &[&str]) -> String {
    let device = |name| format!("- name: '{name}'\n  containerEdits: {{env: [A=b]}}\n");
    format!(
        "---\ncdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices:\n{}",
        String::from_iter(names.iter().map(device))
    )
}

fn allocate_once(machine: &Machine, resource: &str, ids: &[&str]) -> String {
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    summary(kubelet.plugin(resource).allocate(ids))
}

#[test]
fn each_way_names_a_device_once() {
    let cases = [
        ("env", BOTH_BY_ENV),
        (
            "cdi",
            "NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b cdi:shardgate.dev/nvidia=GPU-a cdi:shardgate.dev/nvidia=GPU-b",
        ),
        (
            "opaque",
            "NVIDIA_VISIBLE_DEVICES=void /dev/nvidia-uvm /dev/nvidia2 /dev/nvidia3 /dev/nvidiactl",
        ),
    ];
    for (allocation, expected) in cases {
        let machine = machine(&format!("devices: [{{allocation: {allocation}}}]"));
        let (kubelet, plugin) = (machine.kubelet(), machine.serve());
        for _ in 0..2 {
            assert_eq!(summary(kubelet.plugin(SHARED).allocate(THREE)), expected);
        }
        plugin.process.await_log("several shards are of the same device");
        assert_eq!(machine.path(OUR_SPEC).exists(), allocation == "cdi");
    }
}

#[test]
fn auto_falls_back_per_vendor() {
    let machine = machine("");
    assert_eq!(allocate_once(&machine, SHARED, &["GPU-a::3"]), A_BY_ENV);
    assert_eq!(
        allocate_once(&machine, "amd.com/gpu.shared", &["GPU-c::3"]),
        "AMD_VISIBLE_DEVICES=void /dev/dri/card1 /dev/dri/renderD129 /dev/kfd"
    );
    let line = machine.serve().process.await_log("nvidia device 0");
    assert_says(&line, &["allocation=env", "no CDI spec of kind nvidia.com/gpu"]);
}

#[test]
fn ascend_goes_by_physical_id_and_mthreads_is_spelt_right() {
    let machine = Machine::new("");
    machine.set_inventory(&json!([
        {"manufacturer": "ascend", "index": 0, "uuid": "E2 1 C", "appendix": {"physical_id": 6}},
        {"manufacturer": "mthreads", "index": 0, "uuid": "m-0"},
    ]));
    assert_eq!(
        allocate_once(&machine, "huawei.com/npu.shared", &["6::1"]),
        "ASCEND_VISIBLE_DEVICES=6"
    );
    assert_eq!(
        allocate_once(&machine, "mthreads.com/gpu.shared", &["m-0::1"]),
        "MTHREADS_VISIBLE_DEVICES=m-0"
    );
}

#[test]
fn auto_takes_a_vendors_spec_only_if_a_runtime_would_find_every_device() {
    const ENV: &str = "/dev/nvidia-uvm /dev/nvidia2 /dev/nvidiactl";
    let cases: [(&[&str], &[&str], &str); 6] = [
        (&["/etc/cdi/n.yaml"], &["0", "1", "GPU-a", "GPU-b"], "cdi:nvidia.com/gpu=GPU-b"),
        (&["/run/cdi/n.yaml"], &["0", "1"], "cdi:nvidia.com/gpu=1"),
        (&["/etc/cdi/n.yaml", "/run/cdi/n.yaml"], &["0", "1"], "cdi:nvidia.com/gpu=1"),
        (&["/etc/cdi/n.yaml"], &["GPU-b", "all"], ENV),
        (&["/etc/cdi/n.yml"], &["0", "1"], ENV),
        (&["/etc/cdi/n.yaml", "/etc/cdi/copy.yaml"], &["0", "1"], ENV),
    ];
    for (files, names, expected) in cases {
        let machine = machine("");
        machine.write("/etc/cdi/broken.json", "{");
        files.iter().for_each(|file| machine.write(file, vendor_spec(names)));
        let expected = format!("NVIDIA_VISIBLE_DEVICES=GPU-b {expected}");
        assert_eq!(allocate_once(&machine, SHARED, &["GPU-b::1"]), expected, "{files:?} {names:?}");
        assert!(!machine.path(OUR_SPEC).exists());
        assert_eq!(fs::read_to_string(machine.path(files[0])).unwrap(), vendor_spec(names));
    }
}

#[test]
fn our_spec_is_there_before_registration_and_for_as_long_as_an_answer_may_name_it() {
    let machine = machine("devices: [{allocation: cdi}]");
    let start = || {
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
        let answer = summary(kubelet.plugin(SHARED).allocate(&["GPU-a::1"]));
        (answer, fs::metadata(machine.path(OUR_SPEC)).unwrap().ino())
    };
    let first = start();
    let spec = machine.json(OUR_SPEC);
    let nodes = |paths: &[&str]| {
        Vec::from_iter(paths.iter().map(|it| json!({"path": it, "permissions": "rw"})))
    };
    assert_eq!(
        (&spec["cdiVersion"], &spec["kind"]),
        (&json!("0.5.0"), &json!("shardgate.dev/nvidia"))
    );
    assert_eq!(
        spec["containerEdits"],
        json!({"env": ["NVIDIA_VISIBLE_DEVICES=void"], "deviceNodes": nodes(&["/dev/nvidia-uvm", "/dev/nvidiactl"])})
    );
    assert_eq!(
        spec["devices"][0],
        json!({"name": "GPU-a", "containerEdits": {"deviceNodes": nodes(&["/dev/nvidia3"])}})
    );
    assert_eq!(start(), first, "an unchanged spec is not rewritten");

    // After a reboot the kubelet replays the old answer. Our own spec must not tip `auto`.
    machine.write("/config.yaml", "");
    fs::remove_dir_all(machine.path("/run/cdi")).unwrap();
    for _ in 0..2 {
        assert_eq!(start().0, A_BY_ENV);
        assert_eq!(machine.json(OUR_SPEC), spec);
    }
}

#[test]
fn a_way_that_would_give_nothing_stops_the_start() {
    let cases = [
        ("devices: [{allocation: opaque}]", "mthreads", "only mthreads's container runtime"),
        ("devices: [{allocation: cdi}]", "nvidia", "`appendix.minor_number` is unknown"),
        ("", "amd", "`appendix.card_id` is unknown"),
    ];
    for (config, vendor, cause) in cases {
        let machine = machine(config);
        machine.set_inventory(&json!([{"manufacturer": vendor, "index": 0, "uuid": "x"}]));
        let error = Process::failure(&mut machine.command("serve"));
        assert_says(
            &error,
            &[&format!("nothing of {vendor} device 0"), cause, "`allocation: env`"],
        );
    }
    let machine = machine("node: {generateCdi: false}\ndevices: [{allocation: cdi}]");
    assert_says(
        &Process::failure(&mut machine.command("serve")),
        &["config.yaml:2", "`node.generateCdi`"],
    );
}

#[test]
fn a_device_is_unhealthy_until_its_node_and_its_spec_exist() {
    let machine = machine("node: {}\ndevices: [{allocation: cdi, shards: 1}]");
    fs::remove_file(machine.path("/dev/nvidia2")).unwrap();
    machine.write("/run/cdi", "a file in the directory's place");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin(SHARED);
    assert_eq!((shared.ids().len(), shared.healthy().len()), (2, 0));
    assert_says(&shared.allocate(&["GPU-a::1"]).unwrap_err(), &["cannot write", OUR_SPEC]);

    fs::remove_file(machine.path("/run/cdi")).unwrap();
    await_true("the spec", || shared.healthy() == ["GPU-a::1"]);
    assert_says(&plugin.process.await_log("the host has no"), &["nvidia device 1", "/dev/nvidia2"]);
    machine.add_nodes("/dev/nvidia2");
    await_true("the node", || shared.healthy().len() == 2);
}

#[test]
fn refuses_ids_that_it_does_not_offer() {
    let machine = machine("devices: [{sameDevice: refuse}]");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin(SHARED);
    for id in ["GPU-a", "GPU-a::x", "GPU-a::11", "GPU-c::1", ""] {
        assert_says(
            &shared.allocate(&["GPU-b::1", id]).unwrap_err(),
            &[&format!("{id:?} is not an ID")],
        );
    }
    assert_says(&shared.allocate(&[""; 0]).unwrap_err(), &["no ID"]);
    assert_says(&shared.allocate(THREE).unwrap_err(), &["nvidia device 1", "`sameDevice: refuse`"]);
    assert_eq!(summary(shared.allocate(&THREE[..2])), BOTH_BY_ENV);
    assert_says(&plugin.get("/metrics"), &["outcome=\"refused\"} 7", "outcome=\"granted\"} 1"]);
}

#[test]
fn prefers_distinct_devices() {
    let machine = machine("");
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin(SHARED);
    let free = ["GPU-b::4", "GPU-b::3", "GPU-a::9", "GPU-b::2", "junk"];
    assert_eq!(shared.prefer(&free, &[], 2), ["GPU-b::2", "GPU-a::9"]);
    assert_eq!(shared.prefer(&free, &["GPU-b::4"], 2), ["GPU-b::4", "GPU-a::9"]);
    assert_eq!(shared.prefer(&free, &[], -1), [""; 0]);
    assert_eq!(shared.prefer(&free, &[], i32::MAX).len(), 4);
}
