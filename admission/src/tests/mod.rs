mod access;
mod answers;
mod charges;
mod claims;
mod codes;
mod guards;
mod holds;
mod injection;
mod namespaces;
mod neighbours;
mod renames;
mod selection;
mod slices;
mod spellings;
mod unrequested;
mod validation;

use k8s_openapi::api::core::v1::{ConfigMap, Node};
use proptest::prelude::*;
use serde_json::{Value, json};
use shardgate_core::config::{Config, Namespace};
use shardgate_core::view::View;

use super::*;
use crate::cluster::{ClassConstraints, Cluster, Nodes};

const CLASSES: &[&str] = &["nvidia", "amd", "ascend", "fpga", "generic"];
const GRACE: &str = "shardgate.dev/grace-period-seconds";

#[derive(Debug)]
struct Admitted {
    pod: Value,
    warnings: String,
}

fn known(classes: &[&str]) -> View<ClassConstraints> {
    classes.iter().map(|class| (class.to_string(), ClassConstraints::default())).collect()
}

/// A cluster without RuntimeClasses.
fn listing(nodes: Vec<Node>) -> Cluster {
    Cluster::of(Vec::new(), &nodes)
}

/// Each node is its resources, apart by spaces. They are called `n0`, `n1` and so on.
fn with_nodes(nodes: &[&str]) -> Cluster {
    let node = |(n, resources): (usize, &&str)| {
        let allocatable = Value::from_iter(resources.split(' ').map(|name| (name, "99")));
        let node =
            json!({"metadata": {"name": format!("n{n}")}, "status": {"allocatable": allocatable}});
        serde_json::from_value(node).unwrap()
    };
    let nodes = nodes.iter().enumerate().map(node).collect();
    Cluster { runtime_classes: known(CLASSES), ..listing(nodes) }
}

/// A cluster with no node left, which remembers NVIDIA's devices as `listed` or `served`.
fn remembering(sighting: &str) -> Cluster {
    let record: ConfigMap = serde_json::from_value(json!({"data": {"nvidia": sighting}})).unwrap();
    Cluster { earlier_vendors: record.into(), ..listing(Vec::new()) }
}

/// Returns `None` for a pod that admission leaves alone.
fn in_context<T>(
    cluster: &Cluster,
    config: &str,
    pod: &Value,
    step: impl FnOnce(&Context<'_>) -> T,
) -> Option<T> {
    let config = Config::parse(config.as_bytes()).unwrap();
    let namespace = Namespace::named(pod["metadata"]["namespace"].as_str().unwrap_or("default"));
    let pod = serde_json::from_value(pod.clone()).unwrap();
    Context::new(&config, cluster, namespace, &pod).map(|context| step(&context))
}

fn validated(cluster: &Cluster, config: &str, pod: &Value) -> Result<(), String> {
    let outcome = in_context(cluster, config, pod, |context| validate(context, Subject::NewPod));
    outcome.transpose().map(drop).map_err(|denial| denial.to_string())
}

/// Every test comes through here: the patch must apply, a second pass must be empty, and
/// validation must accept the result.
fn admit_naming(
    templates: &WrittenTemplates,
    cluster: &Cluster,
    config: &str,
    mut pod: Value,
) -> Result<Admitted, String> {
    let pass = |pod: &Value| {
        let outcome = in_context(cluster, config, pod, |it| mutate(it, Subject::NewPod, templates));
        outcome.unwrap_or(Ok(Mutation::default()))
    };
    let first = pass(&pod).map_err(|denial| denial.to_string())?;
    first.patch.apply(&mut pod).unwrap();
    let second = pass(&pod).unwrap();
    assert_eq!(second.patch, Patch::default(), "second pass over {pod}");
    // Audit mode reports the same changes again, since it made none.
    assert!(second.changes.is_empty() || first.patch.is_empty(), "{:?}", second.changes);
    assert_eq!(validated(cluster, config, &pod), Ok(()), "{pod}");
    Ok(Admitted { pod, warnings: first.warnings().join("\n") })
}

fn admit_in(cluster: &Cluster, config: &str, pod: Value) -> Result<Admitted, String> {
    admit_naming(&WrittenTemplates::new(), cluster, config, pod)
}

fn admit_with(
    classes: View<ClassConstraints>,
    config: &str,
    pod: Value,
) -> Result<Admitted, String> {
    admit_in(&Cluster::new(classes, Nodes::NoCluster), config, pod)
}

fn admit(config: &str, pod: Value) -> Admitted {
    admit_with(known(CLASSES), config, pod).unwrap()
}

fn refusal(config: &str, pod: Value) -> String {
    admit_with(known(CLASSES), config, pod).unwrap_err()
}

fn container(resource: &str, amount: impl Into<Value>) -> Value {
    json!({
        "name": "main",
        "securityContext": {"privileged": true, "runAsUser": 7},
        "resources": {"limits": {resource: amount.into()}},
    })
}

fn pod(resources: &[&str]) -> Value {
    let containers: Vec<_> = resources.iter().map(|resource| container(resource, "1")).collect();
    json!({"metadata": {"name": "p"}, "spec": {"containers": containers}})
}

/// Names that start with a dot are NVIDIA's.
fn asking(limits: &str) -> Value {
    let entry = |it: &str| {
        let (name, amount) = it.split_once('=').unwrap();
        let base = if name.starts_with('.') { "nvidia.com/gpu" } else { "" };
        (format!("{base}{name}"), json!(amount))
    };
    let limits = Value::from_iter(limits.split(' ').map(entry));
    json!({"spec": {"containers": [{"name": "main", "resources": {"limits": limits, "requests": limits}}]}})
}

fn gpu_pod() -> Value {
    pod(&["nvidia.com/gpu.shared"])
}

impl Admitted {
    fn class(&self) -> Option<&str> {
        self.pod["spec"]["runtimeClassName"].as_str()
    }

    fn container(&self, index: usize) -> &Value {
        &self.pod["spec"]["containers"][index]
    }

    /// The variables of a container that have this prefix, in order.
    fn env(&self, index: usize, prefix: &str) -> String {
        let all = self.container(index)["env"].as_array().into_iter().flatten();
        let all = all.map(|it| {
            format!("{}={}", it["name"].as_str().unwrap(), it["value"].as_str().unwrap_or("?"))
        });
        Vec::from_iter(all.filter(|it| it.starts_with(prefix))).join(" ")
    }

    fn grace(&self) -> i64 {
        self.pod["spec"]["terminationGracePeriodSeconds"].as_i64().unwrap_or(30)
    }

    #[track_caller]
    fn warns(&self, words: &[&str]) {
        assert!(words.iter().all(|word| self.warnings.contains(word)), "{}", self.warnings);
    }
}

#[test]
fn privileged_pods_without_a_request_are_left_alone() {
    let mut containers = vec![
        json!({"name": "bare", "securityContext": {"privileged": true}, "resources": null}),
        container("cpu", "2"),
        container("nvidia.com/gpu-alike", "1"),
    ];
    containers
        .extend([json!(0), json!("0"), json!("0m")].map(|it| container("nvidia.com/gpu", it)));
    let pod =
        json!({"metadata": {"annotations": {GRACE: "soon"}}, "spec": {"containers": containers}});
    let admitted = admit("admission: {gracePeriod: {default: 99}}", pod.clone());
    assert_eq!((admitted.pod, admitted.warnings.as_str()), (pod, ""));
}

#[test]
fn every_name_of_a_family_gets_its_class_and_loses_privilege() {
    let cases = [
        ("nvidia.com/gpu", Some("nvidia")),
        ("nvidia.com/gpu3", Some("nvidia")),
        ("nvidia.com/gpu.sliced.memory-percentage", Some("nvidia")),
        ("nvidia.com/gpu.partitioned.mig-1g.20gb", Some("nvidia")),
        ("nvidia.com/mig-1g.10gb", Some("nvidia")),
        ("amd.com/gpu.sliced", Some("amd")),
        ("huawei.com/vnpu-number", Some("ascend")),
        ("hygon.com/dcu", None),
    ];
    for (resource, class) in cases {
        let admitted = admit("", pod(&[resource]));
        assert_eq!(admitted.class(), class, "{resource}");
        let context = &admitted.pod["spec"]["containers"][0]["securityContext"];
        assert_eq!(*context, json!({"runAsUser": 7}), "{resource}");
        admitted.warns(&["\"main\"", "every device"]);
    }
}

#[test]
fn a_request_counts_wherever_it_stands() {
    let privileged = json!({"privileged": true});
    for map in ["limits", "requests"] {
        for restart in [json!(null), json!("Always")] {
            let init = json!({
                "name": "init", "restartPolicy": restart, "securityContext": privileged,
                "resources": {map: {"amd.com/gpu": 1}},
            });
            let neighbour = container("amd.com/gpu", "0");
            let pod = json!({"spec": {"containers": [neighbour], "initContainers": [init]}});
            let admitted = admit("admission: {gracePeriod: {default: 99}}", pod);
            assert_eq!((admitted.class(), admitted.grace()), (Some("amd"), 99));
            assert_eq!(admitted.pod["spec"]["initContainers"][0]["securityContext"], json!({}));
            assert_eq!(
                admitted.pod["spec"]["containers"][0]["securityContext"],
                neighbour["securityContext"]
            );
        }
    }
}

#[test]
fn the_pods_own_class_wins() {
    let mut pod = gpu_pod();
    pod["spec"]["runtimeClassName"] = json!("kata");
    assert_eq!(admit("", pod).class(), Some("kata"));
}

#[test]
fn the_first_vendor_wins_and_the_second_is_named() {
    let mut mixed = pod(&["huawei.com/npu", "nvidia.com/gpu"]);
    mixed["spec"]["initContainers"] = json!([container("amd.com/gpu", "1")]);
    let admitted = admit("", mixed);
    assert_eq!(admitted.class(), Some("ascend"));
    admitted.warns(&["over nvidia.com/gpu, which needs \"nvidia\"", "over amd.com/gpu"]);
    assert!(!admit("", pod(&["amd.com/gpu", "amd.com/gpu.shared"])).warnings.contains("chose"));
}

#[test]
fn the_fallback_is_only_for_vendors_without_a_class() {
    let config =
        "admission: {runtimeClass: {fallback: generic, map: {amd.com/gpu: '', a.io/fpga: fpga}}}";
    let class = |resources: &[&str]| admit(config, pod(resources)).class().map(str::to_owned);
    assert_eq!(class(&["hygon.com/dcu"]).unwrap(), "generic");
    assert_eq!(class(&["hygon.com/dcu", "nvidia.com/gpu"]).unwrap(), "nvidia");
    assert_eq!(class(&["a.io/fpga.big"]).unwrap(), "fpga");
    assert_eq!(class(&["amd.com/gpu"]), None);
    assert_eq!(class(&["cambricon.com/mlu"]), None, "its own class is missing");
    assert_eq!(class(&["cpu"]), None);
}

#[test]
fn a_class_that_may_not_exist_is_not_set() {
    let cases = [
        (known(&["amd"]), "does not exist"),
        (View::Forbidden, "permission"),
        (View::Pending, "reach"),
    ];
    for (classes, cause) in cases {
        let admitted = admit_with(classes, "", gpu_pod()).unwrap();
        assert_eq!(admitted.class(), None);
        admitted.warns(&["RuntimeClass \"nvidia\"", cause]);
    }
}

#[test]
fn refuses_to_break_a_bidirectional_mount() {
    let mounts = json!([{"name": "plain"}, {"name": "fuse", "mountPropagation": "Bidirectional"}]);
    let mut pod = pod(&["nvidia.com/gpu", "cpu"]);
    pod["spec"]["containers"][1]["volumeMounts"] = mounts.clone();
    assert_eq!(admit("", pod.clone()).class(), Some("nvidia"));
    pod["spec"]["containers"][0]["volumeMounts"] = mounts;
    assert!(refusal("", pod).contains("mount \"fuse\" needs privilege"));
}

fn grace_pod(seconds: Option<i64>, annotation: Option<&str>, sleep: Option<i64>) -> Value {
    let mut pod = pod(&["nvidia.com/gpu", "cpu"]);
    if let Some(seconds) = seconds {
        pod["spec"]["terminationGracePeriodSeconds"] = json!(seconds);
    }
    if let Some(annotation) = annotation {
        pod["metadata"]["annotations"] = json!({GRACE: annotation});
    }
    if let Some(seconds) = sleep {
        pod["spec"]["containers"][1]["lifecycle"] =
            json!({"preStop": {"sleep": {"seconds": seconds}}});
    }
    pod
}

#[test]
fn the_grace_period_is_defaulted_then_bounded() {
    let cases = [
        ("{default: 120}", None, None, None, 120),
        ("{default: 120}", Some(30), None, None, 120),
        ("{default: 120}", Some(0), None, None, 0),
        ("{default: 120}", Some(45), None, None, 45),
        ("{default: 120}", Some(45), Some("30"), None, 30),
        ("{min: 120, max: 600}", None, None, None, 120),
        ("{min: 120, max: 600}", Some(0), None, None, 120),
        ("{min: 120, max: 600}", Some(300), None, None, 300),
        ("{min: 120, max: 600}", Some(86400), None, None, 600),
        ("{min: 120, max: 600}", None, Some("9999"), None, 600),
        ("{default: 120, min: 30}", Some(5), None, None, 30),
        ("{default: 10, max: 30}", Some(500), None, None, 30),
        ("{default: 10}", None, None, Some(25), 25),
        ("{default: 10}", Some(60), Some("5"), Some(25), 25),
    ];
    for (policy, seconds, annotation, sleep, expected) in cases {
        let config = format!("admission: {{gracePeriod: {policy}}}");
        let admitted = admit(&config, grace_pod(seconds, annotation, sleep));
        assert_eq!(admitted.grace(), expected, "{policy} {seconds:?} {annotation:?} {sleep:?}");
    }
    let clamped = admit("admission: {gracePeriod: {max: 60}}", grace_pod(Some(90), None, None));
    clamped.warns(&["from 90 s to 60 s"]);
}

#[test]
fn refuses_a_grace_period_that_cannot_be_given() {
    for annotation in ["-1", "", "2m", "1.5", "99999999999999999999"] {
        assert!(refusal("", grace_pod(None, Some(annotation), None)).contains(GRACE));
    }
    let message =
        refusal("admission: {gracePeriod: {max: 60}}", grace_pod(Some(99), None, Some(61)));
    assert!(message.contains("sleeps 61 s in its preStop hook"), "{message}");
}

#[test]
fn warns_of_several_shards() {
    let renamed = "devices: [{resource: nvidia.com/gpu}]";
    let cases = [
        ("", "nvidia.com/gpu.shared", "2", true),
        ("", "nvidia.com/gpu0", "1k", true),
        (renamed, "nvidia.com/gpu", "2", true),
        ("", "nvidia.com/gpu", "2", false),
        ("", "nvidia.com/gpu.shared", "1", false),
    ];
    for (config, resource, amount, warns) in cases {
        let pod = json!({"spec": {"containers": [container(resource, amount)]}});
        assert_eq!(admit(config, pod).warnings.contains("shards of"), warns, "{resource} {amount}");
    }
}

proptest! {
    #[test]
    fn any_grace_period_ends_within_its_bounds(
        // Multiples of 15 hit 30, the value that means two things, often.
        (default, min, span) in (0..6i64, 0..4i64, 0..4i64),
        (seconds, annotation, sleep) in any::<(Option<u8>, Option<u8>, Option<u8>)>(),
    ) {
        let step = |it: u8| i64::from(it % 6) * 15;
        let (default, min, max) = (default * 15, min * 15, (min + span) * 15);
        let config = format!("admission: {{gracePeriod: {{default: {default}, min: {min}, max: {max}}}}}");
        let annotation = annotation.map(|it| step(it).to_string());
        let pod = grace_pod(seconds.map(step), annotation.as_deref(), sleep.map(step));
        let sleep = sleep.map_or(0, step);
        match admit_with(known(CLASSES), &config, pod) {
            Ok(admitted) => prop_assert!((min.max(sleep)..=max).contains(&admitted.grace())),
            Err(_) => prop_assert!(sleep > max),
        }
    }
}
