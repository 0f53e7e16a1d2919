//! Finding NVML on each kind of host.

use std::env::consts::ARCH;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use shardgate_tests::{CARDS, Machine};

use super::check::report;
use super::{SHARED, column, summary};

const NVML: &str = "libnvidia-ml.so.1";

/// A host with NVIDIA's toolkit, whose only NVML is at `path`.
fn host(config: &str, path: &str, cards: &str) -> Machine {
    let machine = Machine::new(config);
    machine.compile(path, &format!("nvml.c -Wl,-soname,{NVML}"));
    machine.write(&format!("{path}.cards"), cards);
    machine.add_nodes("/usr/bin/nvidia-container-runtime");
    machine
}

#[track_caller]
fn assert_found(machine: &Machine, path: &str) {
    let report = report(machine, &[]).1;
    assert_eq!(report["vendors"]["nvidia"], json!({"driver": "580.1", "library": path}));
    assert_eq!(column(report["devices"].as_array().unwrap(), "/memory"), json!([81920, 24576]));
}

#[test]
fn nvml_is_found_where_each_platform_puts_it() {
    let directories = [
        "/home/kubernetes/bin/nvidia/lib64",
        "/usr/lib/nvidia/tesla",
        "/usr/local/glibc/lib",
        "/run/opengl-driver/lib",
        &format!("/usr/lib/{ARCH}-linux-gnu/nvidia/current"),
    ];
    for directory in directories {
        let path = format!("{directory}/{NVML}");
        let machine = host("", &path, CARDS);
        // Talos has its own C library there, and our loader would choke on this one.
        machine.write("/usr/local/glibc/lib/libc.so.6", "not for our loader");
        assert_found(&machine, &path);
    }
}

#[test]
fn elsewhere_the_loaders_cache_leads_to_it_past_a_32_bit_copy() {
    let path = format!("/opt/gpu/lib/{NVML}");
    let machine = host("", &path, CARDS);
    machine.write("/etc/ld.so.conf", "/opt/gpu/lib\n");
    machine.write(&format!("/usr/lib/{NVML}"), b"\x7fELF\x01");
    assert_eq!(machine.devices(), [json!(null); 0]);
    let ldconfig =
        Command::new("/sbin/ldconfig").arg("-Xr").arg(machine.path("/")).output().unwrap();
    assert!(ldconfig.status.success(), "{ldconfig:?}");
    assert_found(&machine, &path);
}

#[test]
fn and_so_does_a_cdi_spec() {
    let path = "/nix/store/abc-nvidia-x11/lib/libnvidia-ml.so.580.1";
    let machine = host("", path, CARDS);
    let mounts = json!([{"hostPath": path, "containerPath": "/usr/lib/libnvidia-ml.so.580.1"}]);
    let spec = json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [], "containerEdits": {"mounts": mounts}});
    machine.write("/run/cdi/nvidia.json", spec.to_string());
    assert_found(&machine, path);
}

#[test]
fn wsl2_and_jetson_serve_a_gpu_that_has_no_node_of_its_own() {
    let cases = [
        ("/dev/dxg", "/usr/lib/wsl/lib", "all"),
        ("/etc/nv_tegra_release", &format!("/usr/lib/{ARCH}-linux-gnu/nvidia"), "0"),
    ];
    for (mark, directory, name) in cases {
        let machine = host("", &format!("{directory}/{NVML}"), "a0 00 0 8192 nodeless");
        machine.add_nodes(mark);
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
        let shared = kubelet.plugin(SHARED);
        assert_eq!(shared.healthy().len(), 10, "{mark}");
        assert_eq!(
            summary(shared.allocate(&shared.ids()[..1])),
            format!("NVIDIA_VISIBLE_DEVICES={name}")
        );
    }
}

#[test]
fn a_gb10_is_sliced_by_the_hosts_memory_or_a_configured_size() {
    let sliced = "slices: {s: {memory: 24Gi, cores: 50%}}\ndevices: [{mode: sliced, slices: [s, s], enforcer: {required: false}}]\n";
    let machine = host(sliced, &format!("/usr/lib64/{NVML}"), "a0 01 0 0 unified");
    let offer = || {
        let device: Value = machine.devices().remove(0);
        json!([device["memory"], device["shardgate"]["resources"]])
    };
    let two = json!({"nvidia.com/gpu.sliced.s": 2});
    machine.write("/proc/meminfo", "MemTotal:       125512164 kB\nMemFree: 1 kB\n");
    assert_eq!(offer(), json!([119 * 1024, two]));
    machine.write("/config.yaml", format!("{sliced}node: {{integratedMemory: 50%}}"));
    assert_eq!(offer(), json!([119 * 512, two]));
    fs::remove_file(machine.path("/proc/meminfo")).unwrap();
    assert_eq!(offer(), json!([null, {}]));
    machine.write("/config.yaml", format!("{sliced}node: {{integratedMemory: 64Gi}}"));
    assert_eq!(offer(), json!([65536, two]));
}
