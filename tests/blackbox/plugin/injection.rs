//! The method of injection on each kind of host, and when the host changes.

use std::fs;

use serde_json::{Value, json};
use shardgate_tests::{ApiServer, Machine, await_true};

use super::{SHARED, inventory, machine, summary};
use crate::assert_says;

const TOOLKIT: &str = "/etc/nvidia-container-runtime/config.toml";
const OPERATORS: &str = "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml";
const CONTAINERD: &str = "/etc/containerd/config.toml";
const DROP_IN: &str = "/etc/containerd/conf.d/99-nvidia.toml";
const DERIVED: &str = "/run/cdi/shardgate.dev-nvidia-toolkit.json";
const LIBRARY: &str = "/usr/lib64/libcuda.so.580.1";
const HOOK: &str = "/usr/bin/nvidia-cdi-hook";

const MODE_CDI: &str = "[nvidia-container-runtime]\nmode = 'cdi'";
const NO_VARIABLE: &str = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n";
const MOUNTS: &str = "accept-nvidia-visible-devices-as-volume-mounts = true\n";
const CRI: &str = "[plugins.'io.containerd.grpc.v1.cri']\n";
const RUNC_ONLY: &str = "[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc]";

type File = (&'static str, String);

fn file(path: &'static str, content: &str) -> File {
    (path, content.to_owned())
}

fn spec(kind: &str, devices: &[(&str, &[&str])]) -> String {
    let device = |(name, paths): &(&str, &[&str])| {
        let nodes = Vec::from_iter(paths.iter().map(|path| json!({"path": path})));
        json!({"name": name, "containerEdits": {"deviceNodes": nodes}})
    };
    let devices = Vec::from_iter(devices.iter().map(device));
    json!({"cdiVersion": "0.5.0", "kind": kind, "devices": devices, "containerEdits": driver_edits()})
        .to_string()
}

fn driver_edits() -> Value {
    json!({
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "mounts": [{"hostPath": LIBRARY, "containerPath": LIBRARY, "options": ["ro", "bind"]}],
        "hooks": [{"hookName": "createContainer", "path": HOOK, "args": ["h", "update-ldcache"], "env": ["A=b"]}],
    })
}

fn vendors_spec() -> File {
    let devices = [("GPU-a", &["/dev/nvidia3"][..]), ("GPU-b", &["/dev/nvidia2"])];
    ("/run/cdi/nvidia.yaml", spec("nvidia.com/gpu", &devices))
}

fn management_spec() -> File {
    let all = ["/dev/nvidia3", "/dev/nvidia2", "/dev/nvidia-gone"];
    ("/run/cdi/management.yaml", spec("management.nvidia.com/gpu", &[("all", &all)]))
}

/// It has NVIDIA's driver, and these files.
fn host(config: &str, files: &[File]) -> Machine {
    let machine = machine(config);
    machine.add_nodes(&format!("/usr/lib64/libnvidia-ml.so.1 {LIBRARY} {HOOK}"));
    files.iter().for_each(|(path, content)| machine.write(path, content));
    machine
}

/// The first device's allocation, reason and any remedy, as `devices` gives them.
fn choice(machine: &Machine) -> String {
    let device = machine.devices().swap_remove(0)["shardgate"].take();
    let text = |key: &str| device[key].as_str().unwrap_or("none");
    let remedy =
        device["allocationRemedy"].as_str().map(|it| format!("; {it}")).unwrap_or_default();
    format!("{}: {}{remedy}", text("allocation"), text("allocationReason"))
}

#[test]
fn each_kind_of_host_gets_what_works_there() {
    const NODES: &str = "/dev/nvidia-uvm /dev/nvidia2 /dev/nvidia3 /dev/nvidiactl";
    const QUALIFIED: &str = "runtime.nvidia.com/gpu=GPU-a,runtime.nvidia.com/gpu=GPU-b";
    const REQUESTS: &str = "/var/run/nvidia-container-devices";
    let mounted = |below: &str| {
        let [a, b] = ["a", "b"].map(|it| format!("ro:{REQUESTS}{below}/GPU-{it}<-/dev/null"));
        format!("{REQUESTS} {NODES} {a} {b}")
    };
    let rows = [
        (
            vec![file("/dev/dxg", ""), file(TOOLKIT, ""), vendors_spec()],
            format!("all {NODES}"),
            "env: NVIDIA's runtime reads the variable",
        ),
        (
            vec![
                file("/etc/nv_tegra_release", ""),
                file(TOOLKIT, "nvidia-container-runtime.mode = 'csv'"),
            ],
            format!("0,1 {NODES}"),
            "in mode csv",
        ),
        (
            vec![vendors_spec(), management_spec(), file(TOOLKIT, "")],
            "GPU-a,GPU-b cdi:nvidia.com/gpu=GPU-a cdi:nvidia.com/gpu=GPU-b".to_owned(),
            "cdi: /run/cdi/nvidia.yaml names the devices",
        ),
        (
            vec![management_spec(), file(OPERATORS, MODE_CDI), file(TOOLKIT, "")],
            format!(
                "{QUALIFIED} cdi:shardgate.dev/nvidia-toolkit=GPU-a cdi:shardgate.dev/nvidia-toolkit=GPU-b"
            ),
            "cdi: our spec takes the driver's files from /run/cdi/management.yaml",
        ),
        (
            vec![file(OPERATORS, MODE_CDI)],
            format!("{QUALIFIED} {NODES}"),
            "in mode cdi (/usr/local/nvidia/",
        ),
        (vec![file(TOOLKIT, &[NO_VARIABLE, MOUNTS].concat())], mounted(""), "reads mounts"),
        (
            vec![file(TOOLKIT, &[NO_VARIABLE, MOUNTS, MODE_CDI].concat())],
            mounted("/cdi/runtime.nvidia.com/gpu"),
            "reads mounts, in mode cdi",
        ),
        (vec![file(TOOLKIT, MOUNTS)], format!("GPU-a,GPU-b {NODES}"), "the variable, in mode auto"),
        (
            vec![file("/home/kubernetes/bin/nvidia/vulkan/icd.d/nvidia_icd.json", "")],
            format!(
                "void {NODES} ro:/etc/vulkan/icd.d<-/home/kubernetes/bin/nvidia/vulkan/icd.d \
                 ro:/usr/local/nvidia<-/home/kubernetes/bin/nvidia"
            ),
            "opaque: no CDI spec of kind nvidia.com/gpu names the devices, and GKE's driver",
        ),
    ];
    for (files, answer, reason) in rows {
        let machine = host("", &files);
        assert_says(&choice(&machine), &[reason]);
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
        let given = summary(kubelet.plugin(SHARED).allocate(&["GPU-a::1", "GPU-b::1"]));
        assert_eq!(given, format!("NVIDIA_VISIBLE_DEVICES={answer}"), "{reason}");
    }
}

#[test]
fn where_no_method_can_work_the_devices_wait_and_say_for_what() {
    let rows = [
        (vec![], ["no NVIDIA Container Toolkit", "install it"]),
        (vec![file(TOOLKIT, NO_VARIABLE)], ["only privileged", "volume-mounts = true` in /etc/"]),
        (vec![file(TOOLKIT, "\nmode = cdi")], ["broken configuration", "config.toml:2: "]),
        (
            vec![file(OPERATORS, MODE_CDI), file(CONTAINERD, RUNC_ONLY)],
            ["config.toml has no handler for NVIDIA's runtime", "nvidia-ctk runtime configure"],
        ),
    ];
    for (files, words) in rows {
        let machine = host("", &files);
        assert_says(&choice(&machine), &["none: ", words[0], words[1]]);
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
        let shared = kubelet.plugin(SHARED);
        assert_eq!((shared.ids().len(), shared.healthy().len()), (20, 0));
        assert_says(&shared.allocate(&["GPU-a::1"]).unwrap_err(), &words);
        assert_eq!(kubelet.plugin("amd.com/gpu.shared").healthy().len(), 10);

        let (path, spec) = management_spec();
        machine.write(path, spec);
        await_true("the devices", || shared.healthy().len() == 20);
    }
    // An administrator may know better.
    assert_eq!(choice(&host("devices: [{allocation: env}]", &[])), "env: configured");
}

#[test]
fn cdi_counts_as_on_only_where_the_container_runtime_applies_it() {
    let (on, off) = (format!("{CRI}enable_cdi = true"), format!("{CRI}enable_cdi = false"));
    let imports = format!("imports = ['conf.d/*.toml', 'config.toml']\n{on}");
    let k3s = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml";
    let cases = [
        ("cri-o://1.31.2", vec![file(CONTAINERD, &off)], "cdi: "),
        ("docker://27.1.1", vec![], "env: docker://27.1.1 drops CDI requests"),
        ("containerd://1.6.28", vec![file(CONTAINERD, &on)], "env: containerd://1.6.28 has no CDI"),
        ("containerd://1.7.24", vec![], "env: containerd://1.7.24 has CDI off"),
        ("containerd://1.7.24", vec![file(CONTAINERD, &on)], "cdi: "),
        // Version 1 lets an import replace the whole section, and version 2 merges the two.
        ("containerd://1.7.24", vec![file(CONTAINERD, &imports), file(DROP_IN, CRI)], "env: "),
        ("containerd://2.1.4", vec![file(CONTAINERD, &imports), file(DROP_IN, CRI)], "cdi: "),
        ("containerd://2.1.4", vec![], "cdi: "),
        (
            "containerd://2.1.4",
            vec![file(CONTAINERD, &off)],
            "env: /etc/containerd/config.toml turns CDI off",
        ),
        ("containerd://2.2.0", vec![file(CONTAINERD, &off), file(DROP_IN, &on)], "env: "),
        ("containerd://2.2.0", vec![file(CONTAINERD, &imports), file(DROP_IN, &off)], "env: "),
        ("containerd://1.7.27-k3s1", vec![file(k3s, &on), file(CONTAINERD, &off)], "cdi: "),
        ("containerd://2.1.4", vec![file(k3s, &on), file(CONTAINERD, &off)], "env: "),
        ("containerd://2.1.4", vec![file(CONTAINERD, "[")], "cdi: "),
    ];
    for (runtime, mut files, expected) in cases {
        files.extend([vendors_spec(), file(TOOLKIT, "")]);
        let machine = host("", &files);
        machine.write("/state/memory.json", json!({"node": {"runtime": runtime}}).to_string());
        let choice = choice(&machine);
        assert!(choice.starts_with(expected), "{runtime} {files:?}: {choice}");
    }
}

#[test]
fn only_the_spec_directories_that_containerd_reads_count() {
    let reading = |directories: &str| {
        file(CONTAINERD, &format!("{CRI}enable_cdi = true\ncdi_spec_dirs = {directories}"))
    };
    let elsewhere = ("/opt/cdi/nvidia.yaml", vendors_spec().1);
    let operators = ("/opt/cdi/management.yaml", management_spec().1);
    let cases = [
        ("['/etc/cdi']", vendors_spec(), "env: no CDI spec"),
        ("['/opt/cdi']", elsewhere.clone(), "cdi: /opt/cdi/nvidia.yaml"),
        ("['/opt/cdi']", operators.clone(), "env: "),
        ("['/opt/cdi', '/var/run/cdi/']", operators, "cdi: our spec"),
    ];
    for (directories, spec, expected) in cases {
        let machine = host("", &[reading(directories), spec, file(TOOLKIT, "")]);
        fs::create_dir_all(machine.path("/var")).unwrap();
        std::os::unix::fs::symlink("/run", machine.path("/var/run")).unwrap();
        let choice = choice(&machine);
        assert!(choice.starts_with(expected), "{directories}: {choice}");
    }

    for rule in ["mode: dynamic", "allocation: cdi"] {
        let machine =
            host(&format!("devices: [{{{rule}}}]"), &[reading("['/etc/cdi']"), file(TOOLKIT, "")]);
        let device = machine.devices()[0].to_string();
        assert_says(
            &device,
            &["`cdi_spec_dirs` in /etc/containerd/config.toml leaves out /run/cdi"],
        );
    }

    let sliced = "slices: {half: {memory: 50%}}
devices: [{match: {vendor: nvidia}, mode: sliced, slices: [half], enforcer: {required: false}}]";
    let machine = host(sliced, &[reading("['/opt/cdi']"), elsewhere]);
    let mut devices = inventory();
    devices[0]["memory"] = json!(8192);
    machine.set_inventory(&devices);
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
    let slices = kubelet.plugin("nvidia.com/gpu.sliced.half");
    let given = summary(slices.allocate(&slices.ids()[..1]));
    assert!(given.contains("cdi:nvidia.com/gpu=") && !given.contains("cdi:shardgate"), "{given}");
}

#[test]
fn other_programs_files_are_read_as_strictly_as_they_read_them() {
    let utf16 = |text: &str| {
        Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes))
    };
    let (path, spec) = vendors_spec();
    let with_key = |key: &str| {
        spec.replace(r#""path":"/dev/nvidia3""#, &format!(r#""path":"/dev/nvidia3","{key}":0"#))
    };
    let cases = [
        (path, format!("// comment\n{spec}").into_bytes(), "env: "),
        (path, format!("\x1b[2J{spec}").into_bytes(), "env: "),
        (path, format!("# \x1b[1mgenerated\n{spec}").into_bytes(), "env: "),
        (path, spec.replace(r#""cdiVersion":"0.5.0","#, "").into_bytes(), "env: "),
        (path, with_key("owner").into_bytes(), "env: "),
        (path, with_key("UID").into_bytes(), "cdi: "),
        (path, with_key("owner").replace("0.5.0", "1.9.0").into_bytes(), "cdi: "),
        (path, format!("# comment\n{spec}").into_bytes(), "cdi: "),
        (path, utf16(&spec), "cdi: "),
        (TOOLKIT, utf16(MODE_CDI), "none: "),
        (TOOLKIT, format!("\x1b[2J{MODE_CDI}").into_bytes(), "none: "),
        (TOOLKIT, format!("\u{feff}{MODE_CDI}").into_bytes(), "env: "),
    ];
    for (path, bytes, expected) in cases {
        let machine = host("", &[file(TOOLKIT, "")]);
        machine.write(path, &bytes);
        let choice = choice(&machine);
        assert!(choice.starts_with(expected), "{}: {choice}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn the_toolkit_that_counts_is_the_one_that_containerd_runs() {
    let handler = |program| {
        let table = "plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.nvidia.options";
        file(CONTAINERD, &format!("[{table}]\nBinaryName = '{program}'"))
    };
    let cases = [
        ("/usr/bin/nvidia-container-runtime", "mode auto (/etc/"),
        ("/usr/bin/nvidia-container-runtime.cdi", "mode cdi (/etc/"),
        ("/usr/local/nvidia/toolkit/nvidia-container-runtime", "mode cdi (/usr/local/nvidia/"),
    ];
    for (program, reason) in cases {
        let machine = host("", &[handler(program), file(OPERATORS, MODE_CDI), file(TOOLKIT, "")]);
        assert_says(&choice(&machine), &[reason]);
    }
}

#[test]
fn a_spec_that_goes_stale_is_left_until_it_is_fresh_again() {
    for (spec, lost) in
        [(vendors_spec(), LIBRARY), (vendors_spec(), HOOK), (management_spec(), LIBRARY)]
    {
        let machine = host("", &[spec.clone(), file(TOOLKIT, "")]);
        let (kubelet, plugin) = (machine.kubelet(), machine.serve());
        let shared = kubelet.plugin(SHARED);
        let by_cdi = || !shared.allocate(&["GPU-a::1"]).unwrap().cdi_devices.is_empty();
        assert!(by_cdi());

        fs::rename(machine.path(lost), machine.path("/renamed")).unwrap();
        await_true("the variable", || !by_cdi() && !machine.path(DERIVED).exists());
        let stale = format!("{} is stale (the host has no {lost})", spec.0);
        await_true("the warning", || plugin.status()["warnings"].to_string().contains(&stale));
        assert_eq!(shared.healthy().len(), 20);

        machine.add_nodes(lost);
        await_true("the spec", by_cdi);
    }
    // These two have no other way to the libraries.
    for allocation in ["cdi", "opaque"] {
        let machine = host(&format!("devices: [{{allocation: {allocation}}}]"), &[vendors_spec()]);
        fs::remove_file(machine.path(LIBRARY)).unwrap();
        assert_says(
            &choice(&machine),
            &["none: /run/cdi/nvidia.yaml is stale", "nvidia-ctk cdi generate"],
        );
    }
}

#[test]
fn the_derived_spec_has_the_drivers_files_and_one_device_to_a_name() {
    let machine = host("", &[management_spec()]);
    let start = || {
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
        kubelet.plugin(SHARED);
        machine.json(DERIVED)
    };
    let node = |path: &str| json!({"path": path, "permissions": "rw"});
    let device =
        |name, path| json!({"name": name, "containerEdits": {"deviceNodes": [node(path)]}});
    let mut common = driver_edits();
    common["deviceNodes"] = json!([node("/dev/nvidia-uvm"), node("/dev/nvidiactl")]);
    let expected = json!({
        "cdiVersion": "0.5.0", "kind": "shardgate.dev/nvidia-toolkit", "containerEdits": common,
        "devices": [device("GPU-a", "/dev/nvidia3"), device("GPU-b", "/dev/nvidia2")],
    });
    assert_eq!(start(), expected);

    // After a reboot the kubelet replays its names, whatever is chosen by then.
    machine.write("/config.yaml", "devices: [{allocation: env}]");
    fs::remove_file(machine.path(DERIVED)).unwrap();
    assert_eq!(start(), expected);
}

#[test]
fn devices_wait_for_the_uvm_node_unless_the_runtime_may_make_it() {
    let cases = [
        (vec![management_spec()], 0),
        (vec![file("/home/kubernetes/bin/nvidia/lib64/x", "")], 0),
        (vec![file(TOOLKIT, MODE_CDI)], 0),
        (vec![file(TOOLKIT, "nvidia-container-runtime.mode = 'jit-cdi'")], 0),
        (vec![file(TOOLKIT, "")], 20),
    ];
    for (files, healthy) in cases {
        let machine = host("", &files);
        fs::remove_file(machine.path("/dev/nvidia-uvm")).unwrap();
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
        let shared = kubelet.plugin(SHARED);
        assert_eq!(shared.healthy().len(), healthy, "{files:?}");
        if let Err(refusal) = shared.allocate(&["GPU-a::1"]) {
            assert_says(&refusal, &["/dev/nvidia-uvm", "nvidia-ctk system create-device-nodes"]);
        }
        machine.add_nodes("/dev/nvidia-uvm");
        await_true("the node", || shared.healthy().len() == 20);
    }
}

#[test]
fn what_may_leave_a_container_short_draws_a_warning() {
    let cases = [
        (vec![file(TOOLKIT, ""), file(CONTAINERD, "version = 2")], "has no handler for NVIDIA's"),
        (vec![vendors_spec()], "its CDI spec lacks /dev/nvidia-uvm"),
        (vec![file(TOOLKIT, ""), file(CONTAINERD, "[")], "containerd's defaults are assumed"),
        (vec![file(TOOLKIT, ""), file("/dev/dxg", "")], "sees every GPU"),
    ];
    for (files, warning) in cases {
        assert_says(&host("", &files).run("devices", &[]).1, &[warning]);
    }
    let machine = host("", &[file(TOOLKIT, "")]);
    assert_eq!(machine.run("devices", &[]).1, "");
    fs::remove_file(machine.path("/dev/nvidia-uvm")).unwrap();
    assert_says(&machine.run("devices", &[]).1, &["the host has no /dev/nvidia-uvm"]);
}

#[test]
fn the_node_tells_the_webhook_how_it_injects() {
    let (api, machine) =
        (ApiServer::start(), host("", &[file(OPERATORS, MODE_CDI), management_spec()]));
    let runtime = |name| json!({"status": {"nodeInfo": {"containerRuntimeVersion": name}}});
    let reports = |resources: &[&str]| {
        let report = json!([resources, resources, "qualified"]);
        await_true(&report.to_string(), || {
            let node = api.node();
            let text = node["metadata"]["annotations"]["shardgate.dev/injection"].as_str();
            let now = shardgate_tests::yaml(text.unwrap_or("{}"));
            json!([now["byRuntime"], now["byVariable"], now["nvidiaNames"]]) == report
        });
    };
    api.patch_node(runtime("containerd://1.7.24"));
    let _plugin = machine.serve_in(&api.kubeconfig());
    reports(&[SHARED]);
    api.patch_node(runtime("containerd://2.1.4"));
    reports(&[]);
}
