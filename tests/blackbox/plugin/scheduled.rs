//! The vNPU protocol, when the other side does not keep to it.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shardgate_tests::{ApiServer, Machine, Registered, await_true};

use super::summary;
use crate::assert_says;

const LOCK: &str = "vnpu/mutex.lock";
const NUMBER: &str = "huawei.com/vnpu-number";

fn chips(second: &str) -> Value {
    let chip = |id: u32, status| {
        let appendix = json!({"physical_id": id, "numa": "1"});
        json!({"manufacturer": "ascend", "index": id, "uuid": format!("D{id}"), "name": "310P3", "memory": 24576, "memory_status": status, "appendix": appendix})
    };
    json!([chip(4, "healthy"), chip(6, second)])
}

fn node(slicing: &str) -> (ApiServer, Machine) {
    let api = ApiServer::start();
    api.patch_node(json!({}));
    let machine = Machine::new(&format!(
        "devices: [{{mode: scheduled, shards: 3, scheduler: {{slicing: {slicing}}}}}]"
    ));
    machine.set_inventory(&chips("healthy"));
    machine.add_nodes("/opt/xpu/lib/libvruntime.so");
    (api, machine)
}

/// Its container may have half the cores and 8 GiB, unless it asks for several chips.
fn pod(name: &str, count: usize, assignment: &str) -> Value {
    let mut limits = json!({NUMBER: count.to_string()});
    if count == 1 {
        json_patch::merge(
            &mut limits,
            &json!({"huawei.com/vnpu-cores": "50", "huawei.com/vnpu-memory.1Gi": "8"}),
        );
    }
    let annotations = json!({"huawei.com/vnpu-devices-to-allocate": assignment, "huawei.com/bind-phase": "allocating"});
    let spec = json!({"nodeName": "node-1", "containers": [{"name": "c", "resources": {"limits": limits}}]});
    json!({"metadata": {"name": name, "uid": name, "annotations": annotations}, "spec": spec})
}

/// Plays the scheduler and the kubelet for one pod. The lock must be gone after either outcome.
fn place(api: &ApiServer, plugin: &Registered, pod: Value, count: usize) -> Result<String, String> {
    api.put_pod(pod);
    api.patch_node(json!({"metadata": {"annotations": {LOCK: "2026-01-01T00:00:00Z,default,p"}}}));
    let answer = plugin.allocate(&plugin.ids()[..count]);
    let phase = if answer.is_ok() { "success" } else { "failed" };
    assert_eq!(api.pod("p")["metadata"]["annotations"]["huawei.com/bind-phase"], phase);
    assert_eq!(api.node()["metadata"]["annotations"].get(LOCK), None);
    answer.map(|answer| summary(Ok(answer)))
}

#[test]
fn refuses_assignments_that_the_chip_or_the_limits_do_not_bear_out() {
    let soft: &[_] = &[
        (1, "9,D9,NPU,1024,10,0,:", Err("no chip 9")),
        (1, "4,D6,NPU,1024,10,0,:", Err("does not have the die")),
        (1, "4,D4,NPU,99999,10,0,:", Err("beyond ascend device 4")),
        (1, "4,D4,NPU,0,10,0,:", Err("more than 0 MiB")),
        (1, "4,D4,NPU,1024,0,0,:", Err("0% cores")),
        (1, "4,D4,NPU,1,1,0,:;6,D6,NPU,1,1,0,:", Err("one group for each")),
        (1, "4,D4,NPU,8193,10,0,:", Err("own limits")),
        (1, "4,D4,NPU,1024,51,0,:", Err("own limits")),
        (1, "4,D4,NPU,1024,10,0\naicore-quota=100,:", Err("is not physicalId")),
        (1, ";", Err("nothing left")),
        (2, "4,D4,NPU,24576,100,0,:", Err("asks for 2 chips, and was assigned 1")),
        (2, "4,D4,NPU,24576,100,0,:4,D4,NPU,24576,100,1,:", Err("twice")),
        (2, "4,D4,NPU,24576,100,0,:6,D6,NPU,1024,100,0,:", Err("each of them whole")),
        (
            2,
            "6,D6,NPU,24576,100,0,:4,D4,NPU,24576,100,0,:",
            Ok("ASCEND_VISIBLE_DEVICES=6,4 rw:/dev/shm"),
        ),
    ];
    let hard: &[_] = &[
        (1, "4,D4,NPU,0,0,0,vir04_3c:", Ok("ASCEND_VISIBLE_DEVICES=4 ASCEND_VNPU_SPECS=vir04_3c")),
        (1, "4,D4,NPU,0,0,0,full:", Err("own limits")),
        (1, "4,D4,NPU,8192,50,0,vir16:", Err("has no template")),
        (2, "4,D4,NPU,24576,100,0,full:6,D6,NPU,24576,100,0,vir01:", Err("each of them whole")),
    ];
    for (slicing, cases) in [("soft", soft), ("hard", hard)] {
        let (api, machine) = node(slicing);
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
        let plugin = kubelet.plugin(NUMBER);
        for (count, assignment, expected) in cases {
            match (place(&api, &plugin, pod("p", *count, assignment), *count), expected) {
                (Err(message), Err(cause)) => assert_says(&message, &[cause]),
                (outcome, _) => {
                    assert_eq!(outcome.as_deref().map_err(|it| &**it), *expected, "{assignment}")
                }
            }
        }
        let mut escaping = pod("p", 1, "4,D4,NPU,1024,10,0,vir01:");
        escaping["metadata"]["uid"] = json!("../up");
        assert_says(&place(&api, &plugin, escaping, 1).unwrap_err(), &["cannot name a directory"]);
    }
}

#[test]
fn a_pod_from_elsewhere_gets_nobodys_chips_and_a_silent_api_server_stalls_nothing() {
    let (api, machine) = node("soft");
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
    let plugin = kubelet.plugin(NUMBER);
    assert_says(
        &plugin.allocate(&["4::1"]).unwrap_err(),
        &["did not come through the vNPU scheduler"],
    );

    let locked = pod("p", 1, "4,D4,NPU,1024,10,0,:");
    api.put_pod(locked.clone());
    api.put_pod(pod("stranger", 1, "4,D4,NPU,1024,10,0,:"));
    api.patch_node(json!({"metadata": {"annotations": {LOCK: "now,default,p"}}}));
    assert_says(&plugin.allocate(&["4::1"]).unwrap_err(), &["pod stranger did not come through"]);
    api.set_pod("stranger", json!({"phase": "Failed"}));
    assert!(plugin.allocate(&["4::1"]).is_ok(), "the assignment is still there for its pod");

    api.set_silent(true);
    let began = Instant::now();
    assert_says(&plugin.allocate(&["4::1"]).unwrap_err(), &["did not answer"]);
    assert!(began.elapsed() < Duration::from_secs(13));
}

#[test]
fn a_container_with_only_a_memory_limit_shifts_nothing() {
    let (api, machine) = node("soft");
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
    for assignment in ["6,D6,NPU,1024,0,0,:", ";6,D6,NPU,1024,0,0,:"] {
        let mut pod = pod("p", 1, assignment);
        pod["metadata"]["annotations"]["huawei.com/vnpu-soft-scheduler-policy"] =
            json!("best-effort");
        let first =
            json!({"name": "m", "resources": {"limits": {"huawei.com/vnpu-memory.1Gi": "1"}}});
        pod["spec"]["containers"].as_array_mut().unwrap().insert(0, first);
        assert_says(
            &place(&api, &kubelet.plugin(NUMBER), pod, 1).unwrap(),
            &["ASCEND_VISIBLE_DEVICES=6"],
        );
    }
}

#[test]
fn an_answer_that_was_lost_after_success_is_put_right() {
    let (api, machine) = node("soft");
    let mut pod = pod("p", 1, "");
    pod["metadata"]["annotations"]["huawei.com/bind-phase"] = json!("success");
    pod["status"] = json!({"phase": "Failed", "reason": "UnexpectedAdmissionError"});
    api.put_pod(pod);
    api.patch_node(json!({"metadata": {"annotations": {LOCK: "now,default,p"}}}));
    let _plugin = machine.serve_in(&api.kubeconfig());
    await_true("the lock to go", || api.node()["metadata"]["annotations"].get(LOCK).is_none());
    assert_eq!(api.pod("p")["metadata"]["annotations"]["huawei.com/bind-phase"], "failed");
}

#[test]
fn the_register_follows_health() {
    let (api, machine) = node("soft");
    machine
        .write("/config.yaml", "node: {quietPeriod: 0s}\ndevices: [{mode: scheduled, shards: 3}]");
    let _plugin = machine.serve_in(&api.kubeconfig());
    for (status, healthy) in [("healthy", true), ("failing", false), ("healthy", true)] {
        machine.set_inventory(&chips(status));
        let expected = format!(
            "4,D4,3,24576,NPU-ASCEND-310P3,true,1,soft,8:6,D6,3,24576,NPU-ASCEND-310P3,{healthy},1,soft,8:"
        );
        await_true(&expected, || {
            api.node()["metadata"]["annotations"]["huawei.com/node-vnpu-register"] == expected
        });
    }
    let handshake = api.node()["metadata"]["annotations"]["huawei.com/node-vnpu-handshake"].take();
    assert_eq!(
        handshake.as_str().unwrap().replace(char::is_numeric, "0"),
        "Reported_0000.00.00 00:00:00"
    );
}
