use super::*;

const NVIDIA: &str = "NVIDIA_VISIBLE_DEVICES";

#[test]
fn privilege_follows_action_and_scope() {
    let cases = [
        ("{}", [false, true], "stays privileged"),
        ("{scope: pod}", [false, false], "removed"),
        ("{action: keep, scope: pod}", [true, true], ""),
    ];
    for (policy, privileged, warning) in cases {
        let admitted =
            admit(&format!("admission: {{privilege: {policy}}}"), pod(&["nvidia.com/gpu", "cpu"]));
        assert_eq!(
            [0, 1].map(|it| admitted.container(it)["securityContext"]["privileged"] == true),
            privileged
        );
        admitted.warns(&[warning]);
    }
    let mut neighbour_only = pod(&["nvidia.com/gpu", "cpu"]);
    neighbour_only["spec"]["containers"][0]["securityContext"] = json!({});
    admit("admission: {privilege: {action: deny}}", neighbour_only.clone())
        .warns(&["stays privileged"]);
    assert!(
        refusal("admission: {privilege: {action: deny, scope: pod}}", neighbour_only)
            .contains("may not be")
    );
    assert!(refusal("admission: {privilege: {action: deny}}", gpu_pod()).contains("may not be"));
    assert_eq!(
        admit("admission: {privilege: {action: deny, scope: pod}}", pod(&["cpu"])).pod,
        pod(&["cpu"])
    );
}

#[test]
fn capabilities_take_the_place_of_privilege() {
    let cases = [
        (json!(null), json!({"add": ["IPC_LOCK"]})),
        (json!({"drop": ["ALL"]}), json!({"add": ["IPC_LOCK"], "drop": ["ALL"]})),
        (json!({"add": ["NET_RAW"]}), json!({"add": ["NET_RAW", "IPC_LOCK"]})),
        (json!({"add": ["IPC_LOCK"]}), json!({"add": ["IPC_LOCK"]})),
    ];
    for (before, after) in cases {
        let mut pod = gpu_pod();
        pod["spec"]["containers"][0]["securityContext"]["capabilities"] = before;
        let admitted = admit("admission: {privilege: {capabilities: [cap_ipc_lock]}}", pod);
        assert_eq!(admitted.container(0)["securityContext"]["capabilities"], after);
    }
}

#[test]
fn no_container_sets_a_runtimes_variable() {
    let env = json!([
        {"name": NVIDIA, "value": "all"},
        {"name": "CUDA_VISIBLE_DEVICES", "value": "3"},
        {"name": NVIDIA, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": NVIDIA, "value": "void"},
        {"name": "AMD_VISIBLE_DEVICES", "value": "all"},
    ]);
    let mut pod = pod(&["nvidia.com/gpu", "cpu", "alibabacloud.com/ppu", "memory"]);
    (0..3).for_each(|it| pod["spec"]["containers"][it]["env"] = env.clone());
    let admitted = admit("", pod.clone());
    assert_eq!(
        [0, 1, 2, 3].map(|it| admitted.env(it, "NVIDIA_VISIBLE")),
        ["", "NVIDIA_VISIBLE_DEVICES=void", "", "NVIDIA_VISIBLE_DEVICES=void"]
    );
    assert_eq!(admitted.env(0, "A"), "AMD_VISIBLE_DEVICES=void ASCEND_VISIBLE_DEVICES=void");
    assert_eq!([admitted.env(0, "CUDA"), admitted.env(3, "CUDA")], ["CUDA_VISIBLE_DEVICES=3", ""]);
    admitted.warns(&["overruled NVIDIA_VISIBLE_DEVICES"]);
    assert_eq!(admit("admission: {visibilityGuard: none}", pod).container(1)["env"], env);
}

#[test]
fn nor_one_that_a_runtime_reads_in_its_place() {
    let env = json!([
        {"name": "DOCKER_RESOURCE_GPU", "value": "all"},
        {"name": "DOCKER_HOST", "value": "unix:///d"},
        {"name": "DOCKER_RESOURCE_", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
    ]);
    let mut pod = pod(&["amd.com/gpu", "cpu"]);
    (0..2).for_each(|it| pod["spec"]["containers"][it]["env"] = env.clone());
    let admitted = admit("", pod);
    assert_eq!([0, 1].map(|it| admitted.env(it, "DOCKER")), ["DOCKER_HOST=unix:///d"; 2]);
    admitted.warns(&["removed \"DOCKER_RESOURCE_GPU\""]);
}

#[test]
fn a_request_that_the_named_node_would_ignore_holds_nothing() {
    let cluster = with_nodes(&["nvidia.com/gpu.shared", "nvidia.com/gpu0 nvidia.com/gpu1"]);
    for (node, value) in [("n0", "void"), ("n1", "0,1"), ("not-yet", "void")] {
        let mut pod = pod(&["nvidia.com/gpu0"]);
        pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu1"] = json!("1");
        pod["spec"]["nodeName"] = json!(node);
        assert_eq!(
            admit_in(&cluster, "", pod).unwrap().env(0, "NVIDIA_VISIBLE"),
            format!("{NVIDIA}={value}")
        );
    }
}

#[test]
fn a_class_that_clashes_with_the_pod_is_not_set() {
    let class = ClassConstraints {
        tolerations: Vec::new(),
        node_selector: [("pool".into(), "gpu".into())].into(),
        overhead: [("cpu".into(), "250m".into())].into(),
    };
    let cases = [
        (json!({"nodeSelector": {"pool": "gpu", "zone": "a"}, "overhead": {"cpu": 0.25}}), None),
        (json!({"nodeSelector": {"pool": "cpu"}}), Some("another value of \"pool\"")),
        (json!({"overhead": {"cpu": "1"}}), Some("overhead")),
    ];
    for (spec, warning) in cases {
        let mut pod = gpu_pod();
        json_patch::merge(&mut pod["spec"], &spec);
        let admitted =
            admit_with(View::from_iter([("nvidia".into(), class.clone())]), "", pod).unwrap();
        assert_eq!(admitted.class().is_some(), warning.is_none());
        admitted.warns(&[warning.unwrap_or_default()]);
    }
}

#[test]
fn names_the_nearest_resource_that_is_offered() {
    let cluster = with_nodes(&["nvidia.com/gpu.shared amd.com/gpu example.com/nic"]);
    let warnings = |resource| admit_in(&cluster, "", pod(&[resource])).unwrap().warnings;
    assert!(warnings("nvidia.com/gpu").contains("Pending for now: no node offers \"nvidia.com/gpu\"; the nearest on offer is nvidia.com/gpu.shared"));
    assert!(!warnings("amd.com/gpu").contains("no node"));
}
