use shardgate_core::pod::ListedChange;

use super::*;

const CHANGES: &str = "shardgate.dev/changes";
const CONFIG: &str = "
admission:
  exemptNamespaces: [team-exempt]
  gracePeriod: {default: 100, max: 200}
  rewrite: {nvidia.com/gpu: nvidia.com/gpu.shared}
  overrides:
    - {namespaces: [team-a], gracePeriod: {default: 999}, rewrite: {nvidia.com/gpu: nvidia.com/gpu}}
    - {namespaces: [team-*, x], privilege: {action: deny}, mode: audit}
";

fn pod_in(namespace: &str) -> Value {
    let mut pod = pod(&["nvidia.com/gpu"]);
    pod["metadata"]["namespace"] = json!(namespace);
    pod
}

#[test]
fn the_first_override_that_matches_is_merged_over_the_rest() {
    for (namespace, grace, resource) in
        [("other", 100, "nvidia.com/gpu.shared"), ("team-a", 200, "nvidia.com/gpu")]
    {
        let admitted = admit(CONFIG, pod_in(namespace));
        assert_eq!(
            (admitted.grace(), &admitted.container(0)["resources"]["limits"]),
            (grace, &json!({resource: "1"}))
        );
    }
}

#[test]
fn a_rewrite_adds_to_a_request_that_is_there_already() {
    let mut pod = pod_in("other");
    pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu.shared"] = json!(2);
    let both = json!({"nvidia.com/gpu.shared": "3"});
    assert_eq!(
        admit(CONFIG, pod).container(0)["resources"],
        json!({"limits": both, "requests": both})
    );
}

#[test]
fn exempt_namespaces_and_mirror_pods_are_skipped() {
    let mut mirror = pod_in("other");
    mirror["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "hash"});
    for pod in [pod_in("team-exempt"), mirror] {
        let admitted = admit(CONFIG, pod.clone());
        assert_eq!((admitted.pod, admitted.warnings.as_str()), (pod, ""));
    }
}

#[test]
fn audit_mode_only_reports() {
    let mut unprivileged = pod_in("team-b");
    unprivileged["spec"]["containers"][0]["securityContext"] = json!({});
    for (pod, report) in [
        (pod_in("team-b"), "would refuse: container"),
        (unprivileged, "would change /spec/runtimeClassName"),
    ] {
        let admitted = admit(CONFIG, pod.clone());
        assert_eq!(admitted.pod, pod);
        admitted.warns(&[report]);
    }
    let admitted = admit_with(known(&[]), "admission: {mode: audit}", gpu_pod()).unwrap();
    admitted.warns(&["does not exist"]);
    assert!(!admitted.warnings.lines().any(|line| line.starts_with("removed")));
}

#[test]
fn every_change_stands_in_the_annotation_with_its_reason() {
    let paths = |pod: &Value| {
        let changes: Vec<ListedChange> =
            serde_json::from_str(pod["metadata"]["annotations"][CHANGES].as_str().unwrap())
                .unwrap();
        assert!(changes.iter().all(|change| !change.reason.is_empty()));
        Vec::from_iter(changes.iter().map(|change| change.path.replace("/spec/", ""))).join(" ")
    };
    let first = "containers/0/resources runtimeClassName tolerations \
                 containers/0/securityContext/privileged terminationGracePeriodSeconds containers/0/env";
    let mut pod = pod_in("other");
    pod["metadata"]["annotations"] = json!({CHANGES: "forged"});
    let mut pod = admit(CONFIG, pod).pod;
    assert_eq!(paths(&pod), first);

    // Another webhook injects a sidecar, and we are called again.
    pod["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": "proxy"}));
    assert_eq!(paths(&admit(CONFIG, pod).pod), format!("{first} containers/1/env"));
}

#[test]
fn the_annotation_is_left_out_where_it_would_not_fit() {
    let mut pod = gpu_pod();
    pod["metadata"]["annotations"] = json!({"big": "x".repeat((256 << 10) - 3)});
    let admitted = admit("", pod.clone());
    assert!(admitted.class().is_some() && admitted.pod["metadata"] == pod["metadata"]);
}
