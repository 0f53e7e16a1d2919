//! Injection on a real containerd, as the host changes. NVIDIA's runtime is not there.

use std::fs;

use serde_json::json;
use shardgate_tests::{CARDS, Cluster, Machine, Setup, assert_says, await_true};

use super::operator::await_words;
use super::{dry_run, greedy_pod, pod};

const GPU: &str = "GPU-e5f60718-0000-4000-8000-00000000cafe";
const NODES: &str = "/dev/nvidia-uvm /dev/nvidia5 /dev/nvidiactl";
const LIBRARY: &str = "/usr/lib64/libcuda.so.580";

/// As `nvidia-ctk cdi generate` writes it, for the one device that is offered.
fn spec() -> String {
    let node = |path| json!({"path": path, "major": 1, "minor": 3});
    let devices = json!([{"name": GPU, "containerEdits": {"deviceNodes": [node("/dev/nvidia5")]}}]);
    let common = json!({
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "deviceNodes": [node("/dev/nvidiactl"), node("/dev/nvidia-uvm")],
        "mounts": [{"hostPath": LIBRARY, "containerPath": LIBRARY, "options": ["ro", "bind"]}],
    });
    json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": common})
        .to_string()
}

#[test]
#[ignore = "needs a cluster"]
fn pods_keep_starting_with_one_gpu_as_the_host_changes() {
    let cluster = Cluster::for_story(Setup::DEFAULT);
    let machine = Machine::new("");
    machine.install("nvidia", "", &CARDS.replace("24576 ok", "24576 mig"));
    machine.write(LIBRARY, "");
    cluster.simulate_cards();
    cluster.node(1).add_device_nodes("/dev/nvidia{4,5}");
    cluster.node(1).fit(&machine);
    cluster.try_run("cat >/etc/cdi/nvidia.json", &spec()).unwrap();
    let without_mig = json!({"match": {"mig": true}, "mode": "hidden"});
    let install = |rules| {
        cluster.install(&json!({"preset": "shared", "config": {"devices": rules}}).to_string())
    };
    install(json!([without_mig]));
    // The variable, the device nodes, and whether the spec's library is there.
    let given = |name: &str| {
        cluster.create(&greedy_pod(name, json!({"nvidia.com/gpu": 1}))).unwrap();
        cluster.await_running(name);
        let seen = cluster.inside(
            name,
            "echo $NVIDIA_VISIBLE_DEVICES $(ls /usr/lib64 2>/dev/null | grep libcuda)",
        );
        format!("{seen} {}", cluster.devices_inside(name))
    };
    let by_cdi = ["node-1: nvidia is injected by cdi: /etc/cdi/nvidia.json names the devices"];
    await_words(&cluster, "status", &by_cdi);
    assert_eq!(given("fresh"), format!("void libcuda.so.580 {NODES}"));

    cluster.run(&format!("mv {LIBRARY} {LIBRARY}.1"));
    let stale =
        format!("injected by env: /etc/cdi/nvidia.json is stale (the host has no {LIBRARY})");
    await_words(
        &cluster,
        "doctor",
        &["ok    injection (node-1): ", &stale, "nvidia-ctk cdi generate"],
    );
    assert_eq!(given("stale"), format!("{GPU} {NODES}"));

    cluster.run(&format!(
        "mv {LIBRARY}.1 {LIBRARY}; mknod -m 666 /dev/uvm c 1 5; mv /dev/uvm /dev/nvidia-uvm"
    ));
    await_words(&cluster, "status", &["/dev/nvidia-uvm is now 1:5, not 1:3"]);
    cluster.run("mv /usr/bin/nvidia-container-runtime /run");
    let missing = ["FAIL  injection (node-1): nvidia cannot be injected: ", "-> install it"];
    await_words(&cluster, "doctor", &missing);
    cluster.await_allocatable("nvidia.com/gpu", 0);
    cluster.run("mv /run/nvidia-container-runtime /usr/bin; rm /dev/nvidia-uvm");
    cluster.node(1).add_device_nodes("/dev/nvidia-uvm");
    await_words(&cluster, "status", &by_cdi);

    cluster.node(1).edit_containerd("s/enable_cdi = true/enable_cdi = false/");
    await_words(
        &cluster,
        "status",
        &["injected by env: /etc/containerd/config.toml turns CDI off"],
    );
    assert_eq!(given("off"), format!("{GPU} {NODES}"));
    // The file now lies about the running containerd, which drops the names that we send.
    cluster.run("sed -i 's/enable_cdi = false/enable_cdi = true/' /etc/containerd/config.toml");
    await_words(&cluster, "status", &by_cdi);
    assert_eq!(given("dropped"), format!("{GPU} "));

    // No spec names the MIG instances, so they go by the variable, which can hold one resource's.
    install(json!([]));
    cluster.await_allocatable("nvidia.com/mig-3g.42gb", 1);
    let both = pod("both", json!({"nvidia.com/mig-3g.42gb": 1, "nvidia.com/mig-1g.10gb.me": 1}));
    await_true("the refusal", || dry_run(&cluster, &both).is_err());
    assert_says(&dry_run(&cluster, &both).unwrap_err(), &["asks for both", "would see only one"]);
}

#[test]
#[ignore = "needs root"]
fn under_selinux_what_containers_mount_has_their_label() {
    let rule = "{mode: sliced, slices: [half], enforcer: {library: /lib/libvgpu.so}}";
    let machine =
        Machine::new(&format!("{{slices: {{half: {{memory: 50%}}}}, devices: [{rule}]}}"));
    machine.install("nvidia", "", CARDS);
    machine.add_nodes("/lib/libvgpu.so /sys/fs/selinux/enforce");
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    assert_eq!(kubelet.plugin("nvidia.com/gpu.sliced.half").healthy().len(), 2);
    let label = |entry: std::io::Result<fs::DirEntry>| {
        let mut value = [0; 64];
        let length = rustix::fs::getxattr(entry.unwrap().path(), "security.selinux", &mut value);
        String::from_utf8_lossy(&value[..length.unwrap()]).trim_end_matches('\0').to_owned()
    };
    let entries = |directory| fs::read_dir(machine.path(directory)).unwrap();
    let entries = entries("/state/slices").chain(entries("/state/slices-limits"));
    assert_eq!(Vec::from_iter(entries.map(label)), ["system_u:object_r:container_file_t:s0"; 8]);
}
