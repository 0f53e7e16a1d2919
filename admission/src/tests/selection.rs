use super::*;

const PER_DEVICE: &str = "devices: [{match: {vendor: nvidia}, naming: perDevice}]";
const ENV: &str = "admission: {deviceSelection: env}";
const AUTO: &str = "admission: {deviceSelection: auto}";
const TWO_DEVICES: &str = "nvidia.com/gpu0 nvidia.com/gpu1";

/// A privileged container, and one without anything.
fn picking(annotations: Value) -> Value {
    let containers =
        json!([{"name": "main", "securityContext": {"privileged": true}}, {"name": "side"}]);
    json!({"metadata": {"annotations": annotations}, "spec": {"containers": containers}})
}

fn limits(admitted: &Admitted, container: usize) -> String {
    let resources = &admitted.container(container)["resources"];
    assert_eq!(resources["limits"], resources["requests"]);
    Vec::from_iter(resources["limits"].as_object().into_iter().flatten().map(|it| it.0.as_str()))
        .join(" ")
}

#[test]
fn indexes_become_requests_and_privilege_goes() {
    for annotations in [
        json!({"nvidia.com/devices": " 1, 0,1"}),
        json!({"nvidia.com/devices": "all"}),
        json!({"gpustack.ai/devices": "ALL"}),
    ] {
        let admitted = admit_in(
            &with_nodes(&[TWO_DEVICES, TWO_DEVICES, "a.io/nic"]),
            PER_DEVICE,
            picking(annotations),
        )
        .unwrap();
        assert_eq!(
            (limits(&admitted, 0).as_str(), admitted.class()),
            (TWO_DEVICES, Some("nvidia"))
        );
        assert_eq!(admitted.container(0)["securityContext"], json!({}));
        assert_eq!(
            [0, 1].map(|it| admitted.env(it, "NVIDIA_VISIBLE")),
            ["NVIDIA_VISIBLE_DEVICES=0,1", "NVIDIA_VISIBLE_DEVICES=void"]
        );
    }
    let named = picking(
        json!({"nvidia.com/devices": "0,1", "kubectl.kubernetes.io/default-container": "side"}),
    );
    let admitted = admit("devices: [{naming: both, allocation: cdi}]", named);
    assert_eq!(
        [limits(&admitted, 0), limits(&admitted, 1), admitted.env(1, "NVIDIA_VISIBLE")],
        ["", TWO_DEVICES, ""]
    );
}

#[test]
fn refuses_what_is_unclear_or_not_offered() {
    let cases = [
        (json!({"nvidia.com/devices": "first"}), "write indexes like"),
        (json!({"nvidia.com/devices": ""}), "write indexes like"),
        (json!({"amd.com/devices": "0"}), "no rule offers amd.com/gpu<index>"),
        (json!({"nvidia.com/devices": "all"}), "all is 0 on one node and 0,1 on another"),
        (json!({"gpustack.ai/devices": "0"}), "use nvidia.com/devices or amd.com/devices"),
        (
            json!({"nvidia.com/devices": "0", "kubectl.kubernetes.io/default-container": "x"}),
            "no container \"x\"",
        ),
    ];
    let cluster = with_nodes(&[TWO_DEVICES, "nvidia.com/gpu0", "amd.com/gpu"]);
    for (annotations, problem) in cases {
        let message = admit_in(&cluster, PER_DEVICE, picking(annotations)).unwrap_err();
        assert!(message.contains(problem), "{message}");
    }
    let mut both = gpu_pod();
    both["metadata"]["annotations"] = json!({"nvidia.com/devices": "0"});
    assert!(
        [PER_DEVICE, ENV]
            .iter()
            .all(|config| refusal(config, both.clone()).contains("also asks for"))
    );
}

#[test]
fn under_env_they_become_variables_and_privilege_stays() {
    let cases = [
        (
            "nvidia.com/devices",
            "1,2",
            "main",
            "NVIDIA_VISIBLE_DEVICES=all",
            "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1,2",
        ),
        ("nvidia.com/devices", "2", "side", "NVIDIA_VISIBLE_DEVICES=2", ""),
        (
            "nvidia.com/devices",
            "all",
            "side",
            "NVIDIA_VISIBLE_DEVICES=all",
            "CUDA_DEVICE_ORDER=PCI_BUS_ID",
        ),
        ("iluvatar.ai/devices", "3", "main", "IX_VISIBLE_DEVICES=all", "CUDA_VISIBLE_DEVICES=3"),
    ];
    for (key, value, container, runtime, backend) in cases {
        let admitted = admit(
            ENV,
            picking(json!({key: value, "kubectl.kubernetes.io/default-container": container})),
        );
        let index = usize::from(container == "side");
        assert_eq!(
            [
                admitted.env(index, runtime.split("DEVICES").next().unwrap()),
                admitted.env(index, "CUDA"),
                limits(&admitted, index)
            ],
            [runtime, backend, ""]
        );
        assert_eq!(
            [0, 1].map(|it| admitted.container(it)["securityContext"]["privileged"] == true),
            [true, false]
        );
        assert_eq!(admitted.class().is_some(), key.starts_with("nvidia"));
    }
    assert!(
        refusal(ENV, picking(json!({"huawei.com/devices": "all"}))).contains("list the indexes")
    );
}

#[test]
fn auto_is_decided_by_the_cluster_alone() {
    let by_plugin = |cluster: &Cluster, config: &str, value: &str| {
        let outcome = admit_in(cluster, config, picking(json!({"nvidia.com/devices": value})));
        outcome.map_or(true, |admitted| !limits(&admitted, 0).is_empty())
    };
    assert!(!by_plugin(&with_nodes(&["nvidia.com/gpu.shared amd.com/gpu0"]), AUTO, "0"));
    assert!(by_plugin(&with_nodes(&["nvidia.com/gpu0"]), AUTO, "7"), "an index that no node has");
    assert!(by_plugin(&with_nodes(&[]), &format!("{AUTO}\n{PER_DEVICE}"), "0"));
    assert!(by_plugin(&Cluster { nodes: Nodes::Forbidden, ..with_nodes(&[]) }, AUTO, "0"));
}

#[test]
fn a_preferred_index_pins_a_shared_request_or_draws_a_warning() {
    for (config, value, pinned) in [
        (PER_DEVICE, "3", true),
        (PER_DEVICE, "0,1", false),
        (PER_DEVICE, "x", false),
        ("", "3", false),
    ] {
        let mut pod = gpu_pod();
        pod["metadata"]["annotations"] =
            json!({"device.gpustack.ai/accelerator.preferred-index": value});
        let admitted = admit(config, pod);
        let resource = if pinned { "nvidia.com/gpu3" } else { "nvidia.com/gpu.shared" };
        assert_eq!(admitted.container(0)["resources"]["limits"], json!({resource: "1"}));
        assert_eq!(admitted.warnings.contains("cannot be honoured"), !pinned);
    }
}

#[test]
fn another_vendors_key_is_no_way_to_nvidias_variable() {
    let message = refusal(
        &format!("{AUTO}\n{PER_DEVICE}"),
        picking(json!({"alibabacloud.com/devices": "all"})),
    );
    assert!(message.contains("no rule offers alibabacloud.com/ppu"), "{message}");
}

#[test]
fn the_devices_stay_with_their_container_when_another_is_put_before_it() {
    for config in [PER_DEVICE, ENV] {
        let mut pod = admit(config, picking(json!({"nvidia.com/devices": "0"}))).pod;
        let main = pod["spec"]["containers"][0].clone();
        pod["spec"]["containers"].as_array_mut().unwrap().insert(0, json!({"name": "proxy"}));
        let again = admit(config, pod);
        assert_eq!(
            [limits(&again, 0), again.env(0, "NVIDIA_VISIBLE")],
            ["", "NVIDIA_VISIBLE_DEVICES=void"]
        );
        assert_eq!(*again.container(1), main);
    }
}

#[test]
fn under_scope_pod_only_the_picker_keeps_its_privilege() {
    let pod = picking(
        json!({"nvidia.com/devices": "0", "kubectl.kubernetes.io/default-container": "side"}),
    );
    let config = "admission: {deviceSelection: env, privilege: {scope: pod}}";
    assert_eq!(admit(config, pod).container(0)["securityContext"], json!({}));
    let picker = admit(config, picking(json!({"nvidia.com/devices": "0"})));
    assert_eq!(picker.container(0)["securityContext"]["privileged"], true);
}

#[test]
fn indexes_are_joined_only_where_the_plugin_would_use_the_variable() {
    let config = "devices: [{naming: both}]";
    assert_eq!(admit(config, picking(json!({"metax-tech.com/devices": "2,3"}))).env(0, "CUDA"), "");
}
