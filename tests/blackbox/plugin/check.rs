//! `shardgate-plugin check`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use shardgate_tests::{Machine, piped};

use super::{column, first_is, installed};
use crate::assert_says;

/// The exit code, and what `check -o json` prints.
pub(super) fn report(machine: &Machine, flags: &[&str]) -> (i32, Value) {
    let (code, text, complaints) =
        piped(machine.command("check").args(["-o", "json"]).args(flags), "");
    (code, serde_json::from_str(&text).expect(&complaints))
}

#[test]
fn a_good_node_passes_and_stays_as_it_was() {
    let machine = installed("", "nvidia");
    let files = || {
        let mut find = Command::new("find");
        find.arg(machine.path("/")).args(["-printf", "%p %T@\n"]).output().unwrap().stdout
    };
    let before = files();
    let text = machine.run("check", &["--container-runtime", "containerd://1.7.27"]).0;
    let expected = [
        "nvidia driver      580.1\n",
        "nvidia library     /usr/lib64/libnvidia-ml.so.1\n",
        "in mode auto (/usr/bin/nvidia-container-runtime)\n",
        "container runtime  containerd://1.7.27\n",
        "CDI spec           none\n",
        "nvidia 1   GPU-55667788-0000-4000-8000-00000000cafe   Stand-in   24576 MiB",
        "nvidia is injected by env: ",
        "ok    this node can serve pods",
    ];
    assert_says(&text, &expected);
    let (code, report) = report(&machine, &[]);
    assert_eq!(
        (code, &report["devices"], &report["problems"]),
        (0, &json!(machine.devices()), &json!([]))
    );
    assert_eq!(files(), before);
}

#[test]
fn a_dynamic_device_is_shown_with_its_id_and_its_slices() {
    let rules = "devices:
        - {match: {index: 0}, mode: dynamic, enforcer: {required: false}}
        - {mode: dynamic}";
    let text = installed(rules, "nvidia").run("check", &[]).0;
    assert_says(&text, &["dynamic   nvidia.com/gpu x1", "or up to 10 slices"]);
    assert_eq!(text.matches("or up to").count(), 1, "{text}");
    assert!(!text.contains("gpu.shardgate.dev") && !text.contains("spread"), "{text}");
}

#[test]
fn each_problem_fails_it_with_a_remedy() {
    type Damage = fn(&Machine);
    let cases: [(Damage, &str, &str); 6] = [
        (|it| it.set_cards("nvidia", &first_is("recovery1")), "reset-needed", "asks for a reset"),
        (|it| it.plug_in("metax", "c0 c1 0 1024 ok"), "driver-missing", "libmxsml.so"),
        (
            |it| it.write("/config.yaml", "\ndevices: [{mode: hole}]"),
            "invalid-rule",
            "config.yaml:2",
        ),
        (|it| it.write("/config.yaml", "devices: [{mode: partitioned}]"), "mig-off", "MIG"),
        (
            |it| fs::remove_file(it.path("/usr/bin/nvidia-container-runtime")).unwrap(),
            "injection-unavailable",
            "nvidia cannot be injected",
        ),
        (
            |it| fs::remove_dir_all(it.path("/usr/lib64")).unwrap(),
            "driver-missing",
            "libnvidia-ml.so.1",
        ),
    ];
    for (damage, expected, words) in cases {
        let machine = installed("", "nvidia");
        damage(&machine);
        let (code, report) = report(&machine, &[]);
        let problem = &report["problems"][0];
        assert_eq!((code, &problem["code"]), (1, &json!(expected)), "{}", report["problems"]);
        let [message, remedy] = ["message", "remedy"].map(|key| problem[key].as_str().unwrap());
        assert_says(message, &[words]);
        let text = piped(&mut machine.command("check"), "").1;
        assert_says(&text, &[&format!("FAIL  {message}\n      -> {remedy}\n")]);
    }
    assert_eq!(report(&Machine::new(""), &[]).0, 1, "a node without devices");
}

#[test]
fn specs_that_cannot_be_used_are_noted() {
    let machine = installed("", "nvidia");
    let edits =
        json!({"mounts": [{"hostPath": "/usr/lib64/libcuda.so.570", "containerPath": "/l"}]});
    let device = |name| json!({"name": name, "containerEdits": edits});
    let spec = json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [device("0"), device("1")]});
    machine.write("/etc/cdi/nvidia.json", spec.to_string());
    machine.write("/etc/cdi/half.json", "{");
    let (code, report) = report(&machine, &[]);
    let listed = &report["cdiSpecs"]["/etc/cdi/nvidia.json"];
    assert_eq!((code, &listed["devices"]), (0, &json!(["0", "1"])));
    assert_says(listed["stale"].as_str().unwrap(), &["the host has no /usr/lib64/libcuda.so.570"]);
    let notes = column(report["problems"].as_array().unwrap(), "/message").to_string();
    assert_says(&notes, &["half.json", "nvidia.json is stale"]);
}
