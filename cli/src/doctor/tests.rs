//! The checks, over clusters that are hard to bring about for real.

use serde_json::{Value, from_value, json};

use super::probe::Probe;
use super::*;
use crate::install::{Replica, Silence};

const SHARED: &str = "nvidia.com/gpu.shared";

fn replica<T: serde::de::DeserializeOwned>(status: Value) -> Vec<Replica<T>> {
    vec![Replica { pod: "p".into(), node: "n".into(), status: Ok(from_value(status).unwrap()) }]
}

fn sound() -> Survey {
    let amounts = |shared: &str| json!({SHARED: shared, "amd.com/gpu": "1"});
    let node = json!({"metadata": {"name": "n"}, "status": {"capacity": amounts("20"), "allocatable": amounts("10")}});
    let other = json!({"status": {"capacity": {"hygon.com/dcu": "1"}, "allocatable": {"hygon.com/dcu": "1"}}});
    let holders = json!([{"resource": SHARED, "ids": ["1", "2", "3", "4", "5", "6", "7", "8"]}]);
    let card = json!({"vendor": "nvidia", "healthy": true, "allocation": "env", "resources": {SHARED: 10}, "holders": holders});
    Survey {
        namespace: Some("ours".into()),
        probe: Some(Probe::Answered),
        webhook: replica(
            json!({"certificateExpires": "1970-03-01T00:00:00Z", "runtimeClasses": []}),
        ),
        plugins_wanted: Some(1),
        plugin: replica(json!({"devices": [card], "resources": {SHARED: {}}})),
        classes: ["nvidia".into(), "amd".into()].into(),
        nodes: from_value(json!([node, other])).unwrap(),
        ..Survey::default()
    }
}

#[track_caller]
fn check(expected: &str, spoil: impl FnOnce(&mut Survey)) {
    let mut survey = sound();
    spoil(&mut survey);
    let problems = examine(&survey).into_iter().filter(|it| it.level == Level::Problem);
    let problems =
        Vec::from_iter(problems.map(|it| format!("{} -> {}", it.message, it.remedy.unwrap())));
    assert!(matches!(&problems[..], [only] if only.contains(expected)), "{problems:#?}");
}

#[test]
fn a_sound_cluster_has_no_findings() {
    assert!(examine(&sound()).iter().all(|it| it.level == Level::Ok));
}

#[test]
fn names_each_fault_once_with_its_remedy() {
    check("expires at 1970-03-01", |it| it.now = "1970-02-27T00:00:00Z".parse().unwrap());
    check("expired at", |it| it.now = "1971-01-01T00:00:00Z".parse().unwrap());
    check("cannot reach it: timeout", |it| it.probe = Some(Probe::Failed("timeout".into())));
    check("got past it", |it| it.probe = Some(Probe::Bypassed));
    check("MutatingWebhookConfiguration is missing", |it| it.probe = None);
    check("on 1 of 3 nodes", |it| it.plugins_wanted = Some(3));
    check("serves nvidia.com/gpu.shared ->", |it| {
        it.plugin[0].status.as_mut().unwrap().resources.clear()
    });
    check("the RuntimeClass nvidia does not exist", |it| _ = it.classes.remove("nvidia"));
    check("line 2", |it| (it.config_error, it.classes) = (Some("line 2".into()), [].into()));
    check("no plugin has found a device", |it| it.plugin = replica(json!({})));
    check("the kubelet runs", |it| {
        it.plugin[0].status.as_mut().unwrap().waiting_for = Some("x".into())
    });
}

#[test]
fn what_may_be_intended_or_is_not_ours_is_a_note() {
    let note = |expected: &str, spoil: fn(&mut Survey)| {
        let mut survey = sound();
        spoil(&mut survey);
        let found = Vec::from_iter(examine(&survey).into_iter().filter(|it| it.level != Level::Ok));
        let is_it = |it: &Finding| it.level == Level::Note && it.message.contains(expected);
        assert!(matches!(&found[..], [only] if is_it(only)), "{found:#?}");
    };
    note("the node is not ready", |it| {
        it.plugin[0].status = Err(Silence::Unreachable("timeout".into()));
        let unknown = json!([{"type": "Ready", "status": "Unknown"}]);
        it.nodes[0].status.as_mut().unwrap().conditions = from_value(unknown).unwrap();
    });
    note("the RuntimeClass nvidia does not exist", |it| {
        it.classes.remove("nvidia");
        it.plugin[0].status.as_mut().unwrap().devices[0].allocation = Some("cdi".into());
    });
    note("a scheduling gate", |it| {
        let container = json!({"name": "c", "resources": {"limits": {"mthreads.com/gpu": "1"}}});
        let spec = json!({"schedulingGates": [{"name": "queue"}], "containers": [container]});
        it.unscheduled = from_value(json!([{"spec": spec}])).unwrap();
    });
}

#[test]
fn says_why_a_pod_fits_nowhere() {
    let container = |limits: Value| json!({"name": "c", "resources": {"limits": limits}});
    let sidecar =
        json!({"name": "s", "restartPolicy": "Always", "resources": {"limits": {SHARED: "15"}}});
    let cases = [
        (
            json!({"nvidia.com/gpu": "1"}),
            json!([]),
            "",
            "no node offers nvidia.com/gpu -> ask for nvidia.com/gpu.shared",
        ),
        (
            json!({SHARED: "6"}),
            json!([sidecar]),
            "",
            "needs 21 of nvidia.com/gpu.shared, and no node has more than 20",
        ),
        (json!({SHARED: "6"}), json!([container(json!({SHARED: "15"}))]), "", "are unhealthy"),
        (json!({SHARED: "1", "hygon.com/dcu": "1"}), json!([]), "", "no one node"),
        (
            json!({SHARED: "3"}),
            json!([]),
            "0/2 nodes are available: 1 Insufficient nvidia.com/gpu.shared, 1 had a taint. preemption: no",
            "too little",
        ),
        (
            json!({SHARED: "1"}),
            json!([]),
            "2 Insufficient nvidia.com/gpu.shared. preemption: no",
            "too little",
        ),
        (
            json!({SHARED: "1"}),
            json!([]),
            "0/2 nodes are available: 1 Insufficient nvidia.com/gpu.shared, 1 had a taint. preemption: no",
            "the cards exist",
        ),
        (
            json!({SHARED: "1"}),
            json!([]),
            "1 had a taint. preemption: no",
            "says: 1 had a taint. ->",
        ),
    ];
    for (limits, early, message, expected) in cases {
        let verdict = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
        let spec = json!({"containers": [container(limits)], "initContainers": early});
        let pod = json!({"spec": spec, "status": {"conditions": [verdict]}});
        let bystander = json!({"spec": {"containers": [container(json!({"cpu": "900"}))]}});
        check(expected, |it| it.unscheduled = from_value(json!([pod, bystander])).unwrap());
    }
}
