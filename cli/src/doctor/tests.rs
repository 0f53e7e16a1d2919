//! Runs the checks on states that are hard to produce in a real cluster.

use serde_json::{Value, from_value, json};
use shardgate_core::problem::Problem;
use shardgate_planner::{Snapshot, objects};

use super::dry_run::DryRun;
use super::validation::Validation;
use super::*;
use crate::install::ServerPod;

const SHARED: &str = "nvidia.com/gpu.shared";

fn pods<T: serde::de::DeserializeOwned>(status: Value) -> Vec<ServerPod<T>> {
    vec![ServerPod { name: "p".into(), node: "n".into(), status: Ok(from_value(status).unwrap()) }]
}

fn healthy() -> Survey {
    let amounts = |shared: &str| json!({SHARED: shared, "amd.com/gpu": "1"});
    let node = json!({"metadata": {"name": "n"}, "status": {"capacity": amounts("20"), "allocatable": amounts("10")}});
    let other = json!({"status": {"capacity": {"hygon.com/dcu": "1"}, "allocatable": {"hygon.com/dcu": "1"}}});
    let holders = json!([{"resource": SHARED, "ids": ["1", "2", "3", "4", "5", "6", "7", "8"]}]);
    let device = json!({"vendor": "nvidia", "healthy": true, "allocation": "env", "resources": {SHARED: 10}, "holders": holders, "usage": {}});
    Survey {
        namespace: Some("ours".into()),
        dry_run: Some(DryRun::Answered),
        webhook: pods(json!({"certificateExpires": "1970-03-01T00:00:00Z", "runtimeClasses": []})),
        plugins_wanted: Some(1),
        plugin: pods(json!({"devices": [device], "resources": {SHARED: {}}})),
        classes: ["nvidia".into(), "amd".into()].into(),
        nodes: from_value(json!([node, other])).unwrap(),
        ..Survey::default()
    }
}

#[track_caller]
fn check(expected: &str, spoil: impl FnOnce(&mut Survey)) {
    let mut survey = healthy();
    spoil(&mut survey);
    let problems = run_checks(&survey).into_iter().filter(|it| it.level == Severity::Problem);
    let problems =
        Vec::from_iter(problems.map(|it| format!("{} -> {}", it.message, it.remedy.unwrap())));
    assert!(matches!(&problems[..], [only] if only.contains(expected)), "{problems:#?}");
}

#[test]
fn a_healthy_cluster_has_no_findings() {
    assert!(run_checks(&healthy()).iter().all(|it| it.level == Severity::Ok));
}

#[test]
fn names_each_fault_once_with_its_remedy() {
    check("expires at 1970-03-01", |it| it.now = "1970-02-27T00:00:00Z".parse().unwrap());
    check("expired at", |it| it.now = "1971-01-01T00:00:00Z".parse().unwrap());
    check("cannot reach it: timeout", |it| it.dry_run = Some(DryRun::Failed("timeout".into())));
    check("is missing, so no pod is refused", |it| it.validation = Validation::Missing);
    check("another caBundle", |it| it.validation = Validation::Different);
    check("are refused: x509", |it| it.validation = Validation::Failing("x509".into()));
    check("on a node without the plugin", |it| it.stranded = vec!["team/pod".into()]);
    check("got past it", |it| it.dry_run = Some(DryRun::Bypassed));
    check("MutatingWebhookConfiguration is missing", |it| it.dry_run = None);
    check("on 1 of 3 nodes", |it| it.plugins_wanted = Some(3));
    check("serves nvidia.com/gpu.shared ->", |it| {
        it.plugin[0].status.as_mut().unwrap().resources.clear()
    });
    check("the RuntimeClass nvidia does not exist", |it| _ = it.classes.remove("nvidia"));
    check("line 2", |it| (it.config_error, it.classes) = (Some("line 2".into()), [].into()));
    check("no plugin has found a device", |it| it.plugin = pods(json!({})));
    check("the kubelet runs", |it| {
        it.plugin[0].status.as_mut().unwrap().waiting_for = Some("x".into())
    });
}

#[test]
fn what_may_be_intended_or_is_not_ours_is_a_note() {
    let note = |expected: &str, spoil: fn(&mut Survey)| {
        let mut survey = healthy();
        spoil(&mut survey);
        let found =
            Vec::from_iter(run_checks(&survey).into_iter().filter(|it| it.level != Severity::Ok));
        let is_it = |it: &Finding| it.level == Severity::Note && it.message.contains(expected);
        assert!(matches!(&found[..], [only] if is_it(only)), "{found:#?}");
    };
    note("the node is not ready", |it| {
        it.plugin[0].status = Err(Problem::new((), "timeout", ""));
        let unknown = json!([{"type": "Ready", "status": "Unknown"}]);
        it.nodes[0].status.as_mut().unwrap().conditions = from_value(unknown).unwrap();
    });
    note("the RuntimeClass nvidia does not exist", |it| {
        it.classes.remove("nvidia");
        it.plugin[0].status.as_mut().unwrap().devices[0].allocation = Some("cdi".into());
    });
    note("the scheduling gate queue", |it| {
        let container = json!({"name": "c", "resources": {"limits": {"mthreads.com/gpu": "1"}}});
        let spec = json!({"schedulingGates": [{"name": "queue"}], "containers": [container]});
        it.unscheduled = from_value(json!([{"spec": spec}])).unwrap();
    });
}

/// Returns the findings other than `ok`, for a plugin that reports this device and this warning.
fn report(mut device: Value, warning: Option<(&str, &str)>) -> Vec<String> {
    (device["vendor"], device["usage"]) = (json!("nvidia"), json!({}));
    let (codes, texts): (Vec<_>, Vec<_>) = warning.into_iter().unzip();
    let status = json!({"devices": [device], "resources": {SHARED: {}}, "warnings": texts, "warningCodes": codes});
    let findings = run_checks(&Survey { plugin: pods(status), ..healthy() });
    let line = |Finding { level, check, message, remedy, .. }| {
        format!("{level:?} {check}: {message} -> {}", remedy.unwrap_or_default())
    };
    findings.into_iter().filter(|it| it.level != Severity::Ok).map(line).collect()
}

#[test]
fn held_by_other_plugin_is_a_note_in_any_words() {
    assert_eq!(
        report(json!({"fault": "new words", "faultCode": "held-by-other-plugin"}), None),
        [
            "Note devices: nvidia 0 is not offered yet: new words -> wait for those pods to end, or delete them"
        ]
    );
}

#[test]
fn a_withheld_device_has_the_plugins_remedy_in_any_words() {
    assert_eq!(
        report(
            json!({"withheld": "new words", "withheldCode": "enforcer-missing", "withheldRemedy": "do this"}),
            None
        ),
        ["Problem devices: nvidia 0 is not offered: new words -> do this"]
    );
}

#[test]
fn a_sound_device_with_an_unusable_spec_needs_no_repair() {
    let text = "CDI is off; so it is";
    assert_eq!(
        report(
            json!({"fault": text, "faultCode": "spec-unusable", "faultRemedy": "turn it on"}),
            None
        ),
        ["Problem devices: nvidia 0 is unhealthy: CDI is off; so it is -> turn it on"]
    );
}

#[test]
fn driver_missing_is_a_problem_in_any_words() {
    assert_eq!(
        report(json!({}), Some(("driver-missing", "new words"))),
        [
            "Problem devices: new words -> install or load the vendor's driver; the plugin then finds the devices"
        ]
    );
}

#[test]
fn not_offered_is_reported_once_in_any_words() {
    let device = json!({"withheld": "new words", "withheldCode": "mig-off", "withheldRemedy": "change its rule"});
    assert_eq!(
        report(device, Some(("not-offered", "other words"))),
        ["Problem devices: nvidia 0 is not offered: new words -> change its rule"]
    );
}

#[test]
fn injection_unavailable_is_reported_once_in_any_words() {
    let device = json!({"fault": "other words", "faultCode": "injection-unavailable", "allocationReason": "new words", "allocationRemedy": "do this"});
    assert_eq!(
        report(device, None),
        ["Problem injection: nvidia cannot be injected: new words -> do this"]
    );
}

#[test]
fn familiar_words_under_an_unknown_code_get_no_special_treatment() {
    let device =
        json!({"withheld": "the enforcer is missing", "withheldCode": "from-a-later-release"});
    assert_eq!(
        report(device, Some(("from-a-later-release", "the driver is missing"))),
        [
            "Problem devices: nvidia 0 is not offered: the enforcer is missing -> change its rule",
            "Note devices: the driver is missing -> read the plugin's log",
        ]
    );
}

/// Adds a pod that the scheduler has refused with this message, beside one that holds `held`.
fn with_waiting(survey: &mut Survey, spec: Value, message: &str, held: Value) {
    let condition = json!({"type": "PodScheduled", "status": "False", "message": message});
    survey.unscheduled =
        from_value(json!([{"spec": spec, "status": {"conditions": [condition]}}])).unwrap();
    let holder = json!({"spec": {"nodeName": "n", "containers": [container(held)]}});
    let holder = Box::new(objects::Pod::new(from_value(holder).unwrap()));
    let mut nodes = survey.nodes.clone();
    for allocatable in
        nodes.iter_mut().flat_map(|it| &mut it.status).flat_map(|it| &mut it.allocatable)
    {
        allocatable.insert("pods".into(), from_value(json!("110")).unwrap());
    }
    let pods = [("holder".to_owned(), holder)].into_iter().collect();
    survey.snapshot =
        Some(Snapshot { nodes: crate::snapshot::of_nodes(nodes), pods, ..Snapshot::default() });
}

fn container(amounts: Value) -> Value {
    json!({"name": "c", "resources": {"limits": amounts, "requests": amounts}})
}

#[test]
fn says_why_a_pod_fits_nowhere() {
    let mut sidecar = container(json!({SHARED: "15"}));
    let init = json!([sidecar]);
    sidecar["restartPolicy"] = json!("Always");
    let cases = [
        (
            json!({"nvidia.com/gpu": "1"}),
            json!([]),
            "\"nvidia.com/gpu\" -> the nearest on offer is nvidia.com/gpu.shared",
        ),
        (
            json!({SHARED: "6"}),
            json!([sidecar]),
            "needs 21 of nvidia.com/gpu.shared; no node that it may use has more than 20",
        ),
        (json!({SHARED: "6"}), init, "are unhealthy"),
        (json!({SHARED: "1", "hygon.com/dcu": "1"}), json!([]), "beside the pod's other requests"),
        (json!({SHARED: "3"}), json!([]), "the most that is free is 2, on n"),
        (json!({SHARED: "1"}), json!([]), "the scheduler says: 1 had no free port. ->"),
    ];
    for (limits, init, expected) in cases {
        let spec = json!({"containers": [container(limits)], "initContainers": init});
        let message = "1 had no free port. preemption: no";
        check(expected, |it| with_waiting(it, spec, message, json!({SHARED: "8"})));
    }
}

#[test]
fn names_the_pod_that_keeps_others_off_a_free_device() {
    check(
        "n has 1 of nvidia.com/gpu free, but the scheduler counts the pods on a withdrawn device against that -> move or delete team/stuck",
        |it| {
            let holder = json!({"resource": "nvidia.com/gpu", "ids": ["a"], "namespace": "team", "pod": "stuck"});
            let cordoned =
                json!({"vendor": "nvidia", "healthy": true, "cordoned": true, "holders": [holder]});
            let free =
                json!({"vendor": "nvidia", "healthy": true, "resources": {"nvidia.com/gpu": 1}});
            it.plugin =
                pods(json!({"devices": [cordoned, free], "resources": {"nvidia.com/gpu": {}}}));
            let status = json!({"capacity": {"nvidia.com/gpu": "2"}, "allocatable": {"nvidia.com/gpu": "1"}});
            it.nodes = from_value(json!([{"metadata": {"name": "n"}, "status": status}])).unwrap();
            let one = json!({"nvidia.com/gpu": "1"});
            with_waiting(it, json!({"containers": [container(one.clone())]}), "", one);
        },
    );
}

#[test]
fn names_each_quota_that_counts_nothing() {
    let config = "admission: {dialects: [hami], rewrite: {amd.com/gpu: amd.com/gpu.shared}}
slices: {half: {memory: 50%}}
devices: [{match: {vendor: nvidia}, mode: sliced, slices: [half]}]";
    for (key, remedy) in [
        ("requests.amd.com/gpu", "write requests.amd.com/gpu.shared"),
        ("requests.nvidia.com/gpu.sliced.memory-mib", "a quota for each size"),
        ("limits.nvidia.com/gpumem", "a quota for each size"),
        ("limits.nvidia.com/gpu.sliced.half", "write requests.nvidia.com/gpu.sliced.half"),
        ("requests.shardgate.dev/gpu-memory-mib", "set `admission.memoryQuota: true`"),
    ] {
        check(remedy, |it| {
            it.config = shardgate_core::config::Config::parse(config.as_bytes()).unwrap();
            let hard =
                json!({key: "1", "limits.cpu": "1", "requests.nvidia.com/gpu.sliced.half": "1"});
            it.quotas = vec![from_value(json!({"spec": {"hard": hard}})).unwrap()];
        });
    }
}

#[test]
fn the_webhooks_dra_error_has_a_remedy() {
    check("no DRA -> turn it on", |survey| {
        survey.config =
            shardgate_core::config::Config::parse(b"devices: [{mode: dynamic}]").unwrap();
        survey.webhook = pods(json!({
            "certificateExpires": "1970-03-01T00:00:00Z",
            "runtimeClasses": [],
            "draError": "no DRA",
            "draRemedy": "turn it on",
        }));
    });
}

#[test]
fn eviction_without_usage_is_a_problem() {
    check("does nothing -> set the chart's `plugin.usage", |survey| {
        survey.config = shardgate_core::config::Config::parse(b"node: {overrun: evict}").unwrap();
        survey.plugin[0].status.as_mut().unwrap().devices[0].usage = None;
    });
}
