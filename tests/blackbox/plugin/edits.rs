//! The nodes and mounts of each vendor, as `opaque` answers and as CDI specs.

use std::process::Command;

use serde_json::{Value, json};
use shardgate_tests::{CARDS, Machine, Process};

use super::{SHARED, installed, machine, summary};
use crate::assert_says;

const OPAQUE: &str = "devices: [{allocation: opaque}]";

/// The answer for the card with the lowest index, and the plugin's log.
fn answer(machine: &Machine, resource: &str) -> (String, String) {
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    let shared = kubelet.plugin(resource);
    (summary(shared.allocate(&shared.ids()[..1])), plugin.process.log())
}

fn ascend(flags: &str) -> Machine {
    let machine = Machine::new(OPAQUE);
    machine.install("ascend", flags, CARDS);
    machine
        .add_nodes("/dev/davinci_manager_docker /dev/uburma /dev/ummu/README /dev/ummu/deeper/x");
    let nodes = ["/dev/ummu/tid", "/dev/ummu/a", "/dev/ummu/deeper/b"].map(|it| machine.path(it));
    assert!(Command::new("mkfifo").args(nodes).status().unwrap().success());
    machine.add_nodes(
        "/usr/local/bin/npu-smi /usr/lib64/libnl-3.so.200 /usr/lib64/liburma.so /usr/lib64/libc.so",
    );
    machine
}

#[test]
fn ascend_gets_its_renamed_node_and_its_directories() {
    let (answer, log) = answer(&ascend(""), "huawei.com/npu.shared");
    assert_eq!(
        answer,
        "ASCEND_VISIBLE_DEVICES=void /dev/davinci4 /dev/davinci_manager<-/dev/davinci_manager_docker \
         /dev/devmm_svm /dev/hisi_hdc /dev/uburma /dev/ummu/a /dev/ummu/tid \
         ro:/usr/local/Ascend/driver/lib64 ro:/usr/local/bin/npu-smi"
    );
    assert!(!log.contains("matches"), "{log}");
}

#[test]
fn only_the_950_gets_the_ub_libraries() {
    let machine = ascend("-DSECOND");
    machine.add_nodes("/dev/davinci0 /dev/davinci1");
    let (answer, _) = answer(&machine, "huawei.com/npu.shared");
    assert_says(
        &answer,
        &["/dev/ummu/tid ro:/usr/lib64/libnl-3.so.200 ro:/usr/lib64/liburma.so ro:/usr/local/"],
    );
    assert_says(
        &machine.serve().process.await_log("libummu"),
        &["nothing on the host matches /usr/lib64/libummu*"],
    );
}

#[test]
fn a_spec_names_devices_by_index_uuid_and_all() {
    let machine = ascend("");
    let spec: Value = serde_json::from_str(&machine.run("cdi", &[]).0).unwrap();
    let paths = |device: &Value| {
        let nodes = device["containerEdits"]["deviceNodes"].as_array().unwrap().iter();
        format!("{}={}", device["name"], Value::from_iter(nodes.map(|node| node["path"].clone())))
    };
    assert_eq!(
        Vec::from_iter(spec["devices"].as_array().unwrap().iter().map(paths)),
        [
            r#""4"=["/dev/davinci4"]"#,
            r#""5"=["/dev/davinci5"]"#,
            r#""11223344-55667788-0000000A-0140C979-00003039"=["/dev/davinci4"]"#,
            r#""A1B2C3D4-E5F60718-0000000A-0140C979-00003039"=["/dev/davinci5"]"#,
            r#""all"=["/dev/davinci4","/dev/davinci5"]"#,
        ]
    );
    let common = &spec["containerEdits"];
    assert_eq!(
        common["deviceNodes"][0],
        json!({"path": "/dev/davinci_manager", "hostPath": "/dev/davinci_manager_docker", "permissions": "rw"})
    );
    assert_eq!(
        common["mounts"][1]["options"],
        json!(["ro", "nosuid", "nodev", "rbind", "rprivate"])
    );

    assert!(!machine.path("/run/cdi").exists());
    assert_says(&machine.run("cdi", &["--write"]).0, &["/run/cdi/shardgate.dev-ascend.json"]);
    assert_eq!(machine.json("/run/cdi/shardgate.dev-ascend.json"), spec);
}

#[test]
fn there_is_no_spec_for_devices_whose_nodes_are_unknown() {
    let error = Process::failure(&mut installed("", "mthreads").command("cdi"));
    assert_says(&error, &["mthreads device 1 is left out", "no device to describe"]);
}

#[test]
fn metax_keeps_the_variable_that_applications_read() {
    let (answer, _) = answer(&installed("", "metax"), "metax-tech.com/gpu.shared");
    assert_eq!(answer, "/dev/dri/card5 /dev/dri/renderD133 /dev/mxcd");
}

#[test]
fn nvidia_needs_its_toolkits_spec_for_the_libraries() {
    let machine = machine(OPAQUE);
    assert_says(
        &machine.serve().process.await_log("device nodes only"),
        &["image must bring", "nvidia-ctk"],
    );

    let device =
        |name, node| json!({"name": name, "containerEdits": {"deviceNodes": [{"path": node}]}});
    let links = [
        "libcuda.so.1::/usr/lib/libcuda.so",
        "libcuda.so.580::/usr/lib/libcuda.so.1",
        "../x::/usr/lib/y",
    ];
    let spec = json!({
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [device("0", "/dev/nvidia3"), device("1", "/dev/nvidia2")],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "mounts": [{"hostPath": "/drv/libcuda.so.580", "containerPath": "/usr/lib/libcuda.so.580", "options": ["ro"]}],
            "hooks": [{"args": ["hook", "create-symlinks", "--link", links[0], "--link", links[1], "--link", links[2]]}],
        },
    });
    machine.write("/etc/cdi/nvidia.json", spec.to_string());
    machine.add_nodes("/drv/libcuda.so.580");
    assert_eq!(
        answer(&machine, SHARED).0,
        "NVIDIA_VISIBLE_DEVICES=void /dev/nvidia3 ro:/usr/lib/libcuda.so<-/drv/libcuda.so.580 \
         ro:/usr/lib/libcuda.so.1<-/drv/libcuda.so.580 ro:/usr/lib/libcuda.so.580<-/drv/libcuda.so.580"
    );
    assert_says(&machine.run("devices", &[]).1, &["cannot run the spec's hooks"]);

    // After the cards have swapped their minor numbers, each name has the other card's node.
    machine.write("/etc/cdi/nvidia.json", spec.to_string().replace("nvidia3", "nvidia2"));
    assert_says(&answer(&machine, SHARED).0, &["/dev/nvidia3"]);
}

#[test]
fn thead_leaves_nvidias_variable_alone_where_it_is_in_use() {
    let machine = installed("", "thead");
    let answer = || answer(&machine, "alibabacloud.com/ppu.shared").0;
    assert_says(&answer(), &["NVIDIA_VISIBLE_DEVICES=void"]);
    machine.set_inventory(&json!([
        {"manufacturer": "thead", "index": 0, "uuid": "a"},
        {"manufacturer": "nvidia", "index": 0, "uuid": "b"},
    ]));
    assert_eq!(answer(), "/dev/alixpu /dev/alixpu_ctl /dev/alixpu_ppu0");
}
