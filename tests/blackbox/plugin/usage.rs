//! Usage from each vendor's library, and the limits that NVIDIA's driver keeps.

use std::fs;

use serde_json::{Value, json};
use shardgate_tests::{
    ApiServer, CARDS, Hardware, Kubelet, Machine, Plugin, await_some, await_true,
};

use super::installed;
use crate::assert_says;

const UID: &str = "5c88f1e2-0000-4000-8000-00000000cafe";
const HALVES: &str = "{slices: {half: {memory: 50%}}, \
    devices: [{mode: sliced, slices: [half, half], enforcer: {required: false}}]}";

fn cgroup() -> String {
    format!("/kubepods/pod{UID}/{}", "c".repeat(64))
}

/// Serves with usage on. Process 70 is the container `main` of the pod `p`, and 71 is the host's.
fn serve(machine: &Machine, api: &ApiServer, vendor: &str) -> Plugin {
    machine.write("/proc/self/status", "NSpid:\t9\n");
    machine.write("/proc/70/cgroup", format!("0::{}\n", cgroup()));
    machine.write("/proc/71/cgroup", "0::/system.slice/other.service\n");
    machine.write(
        &format!("{}.processes", Hardware::of(vendor).library.0),
        "0 70 300 25\n0 71 200 5\n",
    );
    let running = json!({"name": "main", "containerID": format!("cri-o://{}", "c".repeat(64)), "state": {"running": {}}});
    api.put_pod(json!({
        "metadata": {"name": "p", "namespace": "default", "uid": UID},
        "spec": {"nodeName": "node-1", "containers": [{"name": "main"}]},
        "status": {"phase": "Running", "containerStatuses": [running]},
    }));
    Plugin::spawn(
        machine
            .command("serve")
            .args(["--node-name=node-1", "--usage"])
            .env("KUBECONFIG", api.kubeconfig()),
    )
}

/// The usage of the first card, once the figure at `pointer` is known.
#[track_caller]
fn await_usage(plugin: &Plugin, pointer: &str) -> Value {
    await_some(pointer, || {
        let status = plugin.status();
        let mut devices = status["devices"].as_array()?.iter();
        let usage = devices.find(|it| it["memoryMib"] == 81920)?["usage"].clone();
        usage.pointer(pointer).is_some_and(|it| !it.is_null()).then_some(usage)
    })
}

#[test]
fn the_node_and_its_pods_are_each_watched_once() {
    let api = ApiServer::start();
    api.patch_node(json!({}));
    let machine = installed("devices: [{mode: scheduled, scheduler: {slicing: hard}}]", "ascend");
    let plugin = serve(&machine, &api, "ascend");
    await_usage(&plugin, "/containers/0");
    await_true("Volcano's heartbeat", || api.node().to_string().contains("node-vnpu-handshake"));
    api.await_watches(2);
}

#[test]
fn each_vendor_gives_the_figures_that_its_library_has() {
    // The vendor, its library's flags, and then the container's MiB and utilisation.
    let cases = [
        ("nvidia", "", Some((300, json!(0.25)))),
        ("thead", "", Some((300, json!(0.25)))),
        ("ascend", "", Some((300, Value::Null))),
        ("ascend", "-DSECOND", Some((300, Value::Null))),
        ("ascend", "-DOLD", Some((300, Value::Null))),
        ("amd", "", Some((300, Value::Null))),
        ("cambricon", "", None),
        ("hygon", "", None),
        ("metax", "", None),
        ("mthreads", "", None),
    ];
    for (vendor, flags, of_container) in cases {
        let (machine, api) = (Machine::new(""), ApiServer::start());
        machine.install(vendor, flags, CARDS);
        let (card, kfd) =
            ("/sys/module/amdgpu/drivers/pci:amdgpu/0000:3b:00.0", "/sys/class/kfd/kfd");
        for (path, content) in [
            (format!("{card}/mem_info_vram_used"), (500 << 20).to_string()),
            (format!("{card}/gpu_busy_percent"), "30".into()),
            (
                format!("{kfd}/topology/nodes/1/properties"),
                "simd_count 8\ndrm_render_minor 133\n".into(),
            ),
            (format!("{kfd}/topology/nodes/1/gpu_id"), "77\n".into()),
            (format!("{kfd}/proc/70/vram_77"), format!("{}\n", 300 << 20)),
            (format!("{kfd}/proc/70/vram_78"), "1\n".into()),
        ] {
            if vendor == "amd" {
                machine.write(&path, content);
            }
        }
        let plugin = serve(&machine, &api, vendor);
        let usage = await_usage(
            &plugin,
            if of_container.is_some() { "/containers/0" } else { "/utilization" },
        );
        assert_eq!(
            (&usage["memoryUsedBytes"], &usage["utilization"]),
            (&json!(500 << 20), &json!(0.3)),
            "{vendor}"
        );
        let row = usage["containers"].get(0);
        let found = row
            .map(|it| (it["memoryUsedBytes"].as_u64().unwrap() >> 20, it["utilization"].clone()));
        assert_eq!(found, of_container, "{vendor} {flags}");
        assert_eq!(usage["unattributedBytes"], if row.is_some() { 200 << 20 } else { 500 << 20 });
    }
}

#[test]
fn a_slow_library_gets_to_every_device_in_turn() {
    let (machine, api) = (Machine::new(""), ApiServer::start());
    machine.install("nvidia", "", &format!("{CARDS}99 b0 6 81920 ok\n").replace("ok", "sluggish"));
    let plugin = serve(&machine, &api, "nvidia");
    await_true("a figure for the last device", || {
        plugin.status()["devices"][2]["usage"]["utilization"] == 0.0
    });
}

/// Gives `main` the first slice, and returns that slice's variables.
fn hold_slice(machine: &Machine, kubelet: &Kubelet) -> String {
    let resource = kubelet.plugin("nvidia.com/gpu.sliced.half");
    let id = resource.ids().into_iter().find(|id| id.starts_with("GPU-e5f6")).unwrap();
    machine.set_claims(&[(UID, "nvidia.com/gpu.sliced.half", &id)]);
    super::summary(resource.allocate(&[&id]))
}

/// The metrics of a plugin whose one slice is in use.
pub(crate) fn metrics_of_a_slice() -> String {
    let (machine, api) = (installed(HALVES, "nvidia"), ApiServer::start());
    let (kubelet, plugin) = (machine.kubelet(), serve(&machine, &api, "nvidia"));
    hold_slice(&machine, &kubelet);
    await_usage(&plugin, "/containers/0/overrun");
    plugin.get("/metrics")
}

#[test]
fn a_hang_or_hidden_processes_leave_figures_unknown_and_devices_healthy() {
    let (machine, api) = (installed(HALVES, "nvidia"), ApiServer::start());
    let (kubelet, plugin) = (machine.kubelet(), serve(&machine, &api, "nvidia"));
    assert!(!hold_slice(&machine, &kubelet).contains("NVIDIA_GPU_MEMORY"));
    assert_eq!(
        await_usage(&plugin, "/containers/0/fraction")["containers"][0]["enforcer"],
        "nobody"
    );
    assert_says(&plugin.get("/metrics"), &[r#"pod="p",container="main"} 314572800"#]);

    machine.write("/proc/self/status", "NSpid:\t9\t1\n");
    await_true("no figure", || !plugin.get("/metrics").contains("container_memory_used_bytes{"));
    assert_says(
        &plugin.get("/metrics"),
        &["device_memory_used_bytes{", "container_device_fraction{"],
    );

    machine.set_cards("nvidia", &CARDS.replacen("ok", "stuck", 1));
    await_true("no figure", || plugin.status()["devices"][0]["usage"]["utilization"].is_null());
    let status = plugin.status();
    assert_eq!(
        (&status["devices"][0]["healthy"], &status["devices"][1]["usage"]["utilization"]),
        (&json!(true), &json!(0.0))
    );
    await_true("a warning", || {
        plugin.status()["warnings"].to_string().contains("the use of slot 0 is unknown")
    });
}

#[test]
fn the_drivers_limit_is_read_back_and_corrected_or_reported() {
    check_limit_in(&cgroup());
}

#[test]
fn under_crun_the_limit_is_that_of_the_child_cgroup() {
    check_limit_in(&format!("{}/container", cgroup()));
}

fn check_limit_in(cgroup: &str) {
    let (machine, api) = (Machine::new(HALVES), ApiServer::start());
    machine.install("nvidia", "-DLIMITS", CARDS);
    machine.write("/sys/fs/cgroup/cgroup.controllers", "misc\n");
    // An image's own variable has beaten ours.
    let limit = format!("/sys/fs/cgroup{cgroup}/limit");
    machine.write(&limit, "0 99999999999\n");
    let (kubelet, plugin) = (machine.kubelet(), serve(&machine, &api, "nvidia"));
    assert_says(
        &hold_slice(&machine, &kubelet),
        &["NVIDIA_GPU_MEMORY_LIMIT=40960 NVIDIA_GPU_MEMORY_REQUEST=0"],
    );
    await_true("the driver", || {
        plugin.status()["devices"][0]["enforcers"].to_string().contains("driver")
    });
    assert_eq!(
        fs::read_to_string(machine.path(&limit)).unwrap(),
        format!("0 {}\n", 40960u64 << 20)
    );

    fs::remove_dir_all(machine.path("/sys/fs/cgroup/kubepods")).unwrap();
    let row = await_usage(&plugin, "/containers/0/limitError")["containers"][0].take();
    assert_eq!(row["enforcer"], "nobody");
    assert_says(row["limitError"].as_str().unwrap(), &["nvmlDeviceGetMemoryLimits_v1 failed"]);
}
