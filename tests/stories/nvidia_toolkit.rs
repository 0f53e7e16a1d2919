//! NVIDIA's real container runtime and `nvidia-ctk`, on NVIDIA's mock driver.
//!
//! `docs/development.md` says what the directory in `SHARDGATE_NVIDIA_TOOLKIT` must hold.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Setup, assert_says, await_true};

use super::admission::unrequested;
use super::operator::await_words;
use super::{OURS, greedy_pod};

const OPERATOR: &str = "/usr/local/nvidia/toolkit";
const OPERATORS_CONFIG: &str =
    "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml";
const DRIVER_ROOT: &str = "/run/nvidia/driver";

/// Puts the mock, an empty `libcuda` and the nodes of the mock's eight GPUs below `root`.
fn install_driver(cluster: &Cluster, programs: &str, root: &str) {
    cluster.run(&format!(
        "mkdir -p {root}/usr/lib64; cd {root}/usr/lib64; cp {programs}/libnvidia-ml.so.*.* .
         version=$(ls libnvidia-ml.so.*.*); version=${{version#*.so.}}
         cc -shared -Wl,-soname,libcuda.so.1 -o libcuda.so.$version -x c /dev/null
         for name in libcuda libnvidia-ml; do ln -s $name.so.$version $name.so.1; done"
    ));
    cluster
        .node(1)
        .add_device_nodes(&format!("{root}/dev/nvidia{{ctl,-uvm,-uvm-tools,-modeset,{{0..7}}}}"));
}

fn run_nvidia_pods_with(cluster: &Cluster, program: &str) {
    let options = "plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.nvidia.options";
    cluster.node(1).edit_containerd(&format!(
        "/nvidia.options/d\n/BinaryName/d\n/runtimes.amd/i [{options}]\\nBinaryName = \"{program}\""
    ));
}

fn count_gpus(nodes: &str) -> usize {
    let numbers = nodes.split(' ').filter_map(|node| node.strip_prefix("/dev/nvidia"));
    numbers.filter(|number| number.parse::<u8>().is_ok()).count()
}

/// A pod without a request gets no GPU, unless it is an agent.
fn check_guards(cluster: &Cluster) {
    let tolerant = |mut pod: Value| {
        pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        pod
    };
    let look = |name: &str| count_gpus(&cluster.devices_inside(name)).to_string();
    assert_eq!(
        unrequested::run_all(cluster, &unrequested::attempts().map(tolerant), look),
        ["0"; 7]
    );
    let [exporter, _] = unrequested::agents().map(tolerant);
    assert_eq!(unrequested::run_all(cluster, &[exporter], look), ["8"]);
}

/// Waits for this injection, runs a pod, and checks that it has the libraries and `gpus` GPUs.
#[track_caller]
fn check(cluster: &Cluster, injection: &[&str], mut pod: Value, gpus: usize) {
    await_words(cluster, "status", injection);
    pod["spec"]["terminationGracePeriodSeconds"] = json!(0);
    cluster.create(&pod).unwrap();
    cluster.await_running("p");
    let nodes = cluster.devices_inside("p");
    let libraries =
        cluster.inside("p", "cd /usr/lib64; ls libcuda.so.* libnvidia-ml.so.*").replace('\n', " ");
    println!("{injection:?}\n  {nodes}\n  {libraries}");
    assert_eq!(count_gpus(&nodes), gpus, "{nodes}");
    assert_says(
        &format!("{nodes} {libraries}"),
        &["/dev/nvidiactl", "/dev/nvidia-uvm", "libcuda.so.", "libnvidia-ml.so."],
    );
    cluster.run("kubectl delete pod p");
    let table = cluster.run("kubectl shardgate smoke-test");
    assert!(table.contains("passed") && !table.contains("skipped"), "{table}");
}

#[test]
#[ignore = "needs a cluster, and NVIDIA's toolkit in SHARDGATE_NVIDIA_TOOLKIT"]
fn a_plain_pod_gets_one_gpu_and_the_libraries() {
    let programs = std::env::var("SHARDGATE_NVIDIA_TOOLKIT").expect("the toolkit's directory");
    let cluster = Cluster::for_story(Setup::DEFAULT);
    let plain = || greedy_pod("p", json!({"nvidia.com/gpu": 1}));
    let importer = || {
        let mut pod = plain();
        json_patch::merge(&mut pod["spec"]["containers"][0], &unrequested::importing());
        pod
    };
    unrequested::create_greedy_config_map(&cluster);
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"});
    cluster.create(&class).unwrap();
    cluster.run("kubectl taint node node-1 nvidia.com/gpu=present:NoSchedule");

    // The toolkit's packages, with a driver on the host.
    install_driver(&cluster, &programs, "");
    cluster.run(&format!(
        "cp {programs}/nvidia-{{container-runtime,ctk,cdi-hook}} /usr/bin; ldconfig /usr/lib64
         nvidia-ctk config --output /etc/nvidia-container-runtime/config.toml"
    ));
    run_nvidia_pods_with(&cluster, "/usr/bin/nvidia-container-runtime");
    // The only node is the tainted one.
    let mut values =
        json!({"preset": "whole", "webhook": {"tolerations": [{"operator": "Exists"}]}});
    cluster.install(&values.to_string());
    cluster.await_allocatable("nvidia.com/gpu", 8);
    check(&cluster, &["by env", "the variable, in mode auto"], plain(), 1);

    check_guards(&cluster);
    check(&cluster, &["by env", "the variable, in mode auto"], importer(), 1);

    // As on Bottlerocket.
    let accept =
        |key: &str, value: bool| format!("--set accept-nvidia-visible-devices-{key}={value}");
    let by_mounts = |on: bool| {
        format!("{} {}", accept("as-volume-mounts", on), accept("envvar-when-unprivileged", !on))
    };
    cluster.run(&format!("nvidia-ctk config --in-place {}", by_mounts(true)));
    check(&cluster, &["by env", "reads mounts, in mode auto"], plain(), 1);
    cluster.run(&format!("nvidia-ctk config --in-place {}", by_mounts(false)));

    // Recent packages also write a spec.
    cluster.run("nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml");
    check(&cluster, &["by cdi: /var/run/cdi/nvidia.yaml names the devices"], plain(), 1);
    check(&cluster, &["by cdi"], importer(), 1);

    // The GPU Operator, with its driver container.
    cluster.run(
        "rm /var/run/cdi/nvidia.yaml /usr/lib64/lib{cuda,nvidia-ml}.so* /dev/nvidia*; ldconfig",
    );
    install_driver(&cluster, &programs, DRIVER_ROOT);
    cluster.run(&format!(
        r#"mkdir -p $(dirname {OPERATORS_CONFIG}); cd {OPERATOR}; mv /usr/bin/nvidia-{{ctk,cdi-hook}} .
        mv /usr/bin/nvidia-container-runtime runtime.real
        variables="LD_LIBRARY_PATH={DRIVER_ROOT}/usr/lib64 NVIDIA_CTK_CONFIG_FILE_PATH={OPERATORS_CONFIG}"
        printf '#!/bin/sh\nexec env %s {OPERATOR}/runtime.real "$@"\n' "$variables PATH=$PATH:{OPERATOR}" >nvidia-container-runtime
        chmod +x nvidia-container-runtime
        ./nvidia-ctk config --output {OPERATORS_CONFIG} --set nvidia-container-cli.root={DRIVER_ROOT} \
          --set nvidia-container-runtime.mode=cdi --set nvidia-ctk.path={OPERATOR}/nvidia-ctk \
          --set nvidia-container-runtime.modes.cdi.default-kind=management.nvidia.com/gpu
        env $variables ./nvidia-ctk cdi generate --mode=management --vendor=management.nvidia.com \
          --driver-root={DRIVER_ROOT} --nvidia-cdi-hook-path={OPERATOR}/nvidia-cdi-hook --output=/var/run/cdi/management.yaml"#
    ));
    run_nvidia_pods_with(&cluster, &format!("{OPERATOR}/nvidia-container-runtime"));
    values["preset"] = json!("shared");
    values["config"] = json!({"node": {"quietPeriod": "1s", "settlePeriod": "1s"}, "devices": [
        {"match": {"index": [6, 7]}, "naming": "perDevice"},
    ]});
    cluster.install(&values.to_string());
    cluster.run(&format!("{OURS} delete pods -l app.kubernetes.io/component=plugin"));
    cluster.await_allocatable("nvidia.com/gpu", 60);
    let derived = ["by cdi: our spec takes the driver's files from /var/run/cdi/management.yaml"];
    let two_cards = || greedy_pod("p", json!({"nvidia.com/gpu6": 1, "nvidia.com/gpu7": 1}));
    check(&cluster, &derived, plain(), 1);
    check(&cluster, &derived, two_cards(), 2);

    // In the Operator's NRI mode there is no RuntimeClass.
    cluster.run("kubectl delete runtimeclass nvidia");
    await_true("the webhook to notice", || super::dry_run(&cluster, &plain()).is_ok());
    check(&cluster, &derived, plain(), 1);
    cluster.create(&class).unwrap();

    cluster.node(1).edit_containerd("s/enable_cdi = true/enable_cdi = false/");
    let qualified = ["by env", "turns CDI off", "the variable, in mode cdi"];
    check(&cluster, &qualified, plain(), 1);
    check(&cluster, &qualified, two_cards(), 2);
    check(&cluster, &qualified, importer(), 1);
    let in_place =
        format!("{OPERATOR}/nvidia-ctk config --config-file {OPERATORS_CONFIG} --in-place");
    cluster.run(&format!("{in_place} {}", by_mounts(true)));
    check(&cluster, &["by env", "reads mounts, in mode cdi"], plain(), 1);
    cluster.run(&format!("{in_place} {}", by_mounts(false)));

    // The file now lies about the running containerd, which drops the names that we send.
    cluster.run("sed -i 's/enable_cdi = false/enable_cdi = true/' /etc/containerd/config.toml");
    check(&cluster, &derived, plain(), 1);
}
