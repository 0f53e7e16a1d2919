//! A container that requests no device gets none.

use super::*;
use crate::stored::{Lapses, Unguarded, lapses};

const OFF: &str = "NVIDIA_VISIBLE_DEVICES=void";

/// A cluster without RuntimeClasses, whose one node offers these resources.
fn offering(resources: &str) -> Cluster {
    Cluster { runtime_classes: known(&[]), ..with_nodes(&[resources]) }
}

fn plain(spec: Value) -> Value {
    let mut pod = asking("cpu=1");
    json_patch::merge(&mut pod["spec"], &spec);
    pod
}

fn asking_for_all(name: &str) -> Value {
    json!({"name": name, "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]})
}

#[test]
fn an_ordinary_pod_gets_one_variable_and_nothing_else() {
    for limits in ["cpu=1", "nvidia.com/gpu=0"] {
        let config = "admission: {gracePeriod: {default: 9}, memoryQuota: true}";
        let admitted = admit_in(&offering("nvidia.com/gpu"), config, asking(limits)).unwrap();
        let mut expected = asking(limits);
        expected["spec"]["containers"][0]["env"] =
            json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]);
        assert_eq!((admitted.pod, admitted.warnings.as_str()), (expected, ""));
    }
    let config = "admission: {visibilityGuard: acceleratorPods}";
    assert_eq!(admit(config, asking("cpu=1")).pod, asking("cpu=1"));
}

#[test]
fn only_vendors_that_were_seen_or_are_configured_are_guarded() {
    let nothing = || offering("example.com/nic");
    let cases = [
        (nothing(), String::new(), ""),
        (offering("amd.com/gpu.shared"), String::new(), "AMD_VISIBLE_DEVICES=void"),
        (remembering("listed"), String::new(), OFF),
        (Cluster { runtime_classes: known(&["nvidia"]), ..nothing() }, String::new(), OFF),
        (nothing(), "devices: [{match: {vendor: nvidia}}]".to_owned(), OFF),
        (nothing(), "preset: shared".to_owned(), OFF),
    ];
    for (cluster, config, expected) in cases {
        let admitted = admit_in(&cluster, &config, asking("cpu=1")).unwrap();
        assert_eq!(admitted.env(0, ""), expected, "{config}");
    }
    let unknown = Cluster::new(known(&[]), Nodes::Forbidden);
    let admitted = admit_in(&unknown, "", asking("cpu=1")).unwrap();
    assert_eq!(admitted.env(0, "").split(' ').count(), 7, "unknown is not none");
}

#[test]
fn an_agent_is_known_by_the_kubelets_sockets() {
    let cases = [
        ("/var/lib/kubelet/pod-resources", true),
        ("/var/lib/kubelet/pod-resources/kubelet.sock", true),
        ("/var/lib/kubelet/device-plugins/", true),
        ("/var/lib/k0s/kubelet", true),
        ("/var/lib/kubelet/pods", false),
        ("/data/var/lib/kubelet/pod-resources", false),
        ("/var/lib/kubelet/pod-resources-of-mine", false),
    ];
    for (path, is_agent) in cases {
        let mut agent = asking_for_all("dcgm-exporter");
        agent["volumeMounts"] =
            json!([{"name": "v", "mountPath": "/var/lib/kubelet/pod-resources"}]);
        let volumes = json!([{"name": "v", "hostPath": {"path": path}}]);
        let containers = json!([agent, asking_for_all("neighbour")]);
        let admitted = admit("", plain(json!({"containers": containers, "volumes": volumes})));
        assert_eq!(admitted.env(0, "NVIDIA_VISIBLE") != OFF, is_agent, "{path}");
        assert_eq!(admitted.env(1, "NVIDIA_VISIBLE"), OFF, "{path}");
    }
}

#[test]
fn a_privileged_container_keeps_its_annotation_and_its_neighbour_does_not() {
    let mut agent = asking_for_all("agent");
    agent["securityContext"] = json!({"privileged": true});
    let metadata = json!({"annotations": {
        "nvidia.cdi.k8s.io/container.agent": "a/b=all",
        "nvidia.cdi.k8s.io/container.other": "a/b=all",
        "nvidia.cdi.k8s.io/pod": "a/b=all",
    }});
    let annotated = |containers| json!({"metadata": metadata, "spec": {"containers": containers}});
    let alone = annotated(json!([agent]));
    assert_eq!(admit("", alone.clone()).pod, alone);

    let admitted = admit("", annotated(json!([agent, {"name": "other"}])));
    let keys = admitted.pod["metadata"]["annotations"].as_object().unwrap().keys();
    let kept = Vec::from_iter(keys.filter(|key| key.contains("cdi")));
    assert_eq!(kept, ["nvidia.cdi.k8s.io/container.agent"]);
}

#[test]
fn amds_class_is_taken_from_a_pod_that_needs_no_device() {
    let classed = |class| plain(json!({"runtimeClassName": class, "overhead": {"cpu": "1"}}));
    let admitted = admit("", classed("amd"));
    assert_eq!((admitted.class(), &admitted.pod["spec"]["overhead"]), (None, &Value::Null));
    admitted.warns(&["removed the RuntimeClass amd"]);
    assert_eq!(admit("", classed("nvidia")).class(), Some("nvidia"));
}

#[test]
fn another_plugins_name_holds_devices_once_it_is_mapped_to_the_vendors_class() {
    let env = |config| admit(config, asking("example.com/vgpu=1")).env(0, "NVIDIA_VISIBLE");
    assert_eq!(env(""), OFF);
    assert_eq!(env("admission: {runtimeClass: {map: {example.com/vgpu: nvidia}}}"), "");
}

#[test]
fn a_count_holds_devices_and_an_amount_does_not() {
    let env = |limits| admit("", asking(limits)).env(0, "NVIDIA_VISIBLE");
    assert_eq!(env("volcano.sh/vgpu-number=1 volcano.sh/vgpu-memory=9"), "");
    assert_eq!(env("volcano.sh/vgpu-memory=9"), OFF);
    assert_eq!(env(".sliced.units=1"), OFF);
    let cores = admit("", asking("huawei.com/vnpu-cores=1"));
    assert_eq!(cores.env(0, "ASCEND"), "ASCEND_VISIBLE_DEVICES=void");
}

#[test]
fn a_stored_pod_shows_what_admission_has_missed() {
    const CHARGING: &str = "admission: {memoryQuota: true}";
    let cluster = offering("nvidia.com/gpu.shared");
    let judge = |config: &str, mut pod: Value| {
        pod["spec"]["nodeName"] = json!("n0");
        let config = Config::parse(config.as_bytes()).unwrap();
        lapses(&config, &cluster, Namespace::named("a"), &serde_json::from_value(pod).unwrap())
    };
    let admitted = |config, pod| admit_in(&cluster, config, pod).unwrap().pod;
    let greedy = plain(json!({"containers": [asking_for_all("main")]}));
    let classed = plain(json!({"runtimeClassName": "nvidia"}));

    assert_eq!(judge("", asking("cpu=1")).guard, Some(Unguarded::Passive));
    assert_eq!(judge("", greedy.clone()).guard, Some(Unguarded::Reaching));
    assert_eq!(judge("", classed).guard, Some(Unguarded::Reaching));
    let mut unreadable = greedy.clone();
    unreadable["metadata"] = json!({"annotations": {"shardgate.dev/models": "a,".repeat(101)}});
    assert_eq!(judge("", unreadable).guard, Some(Unguarded::Reaching));
    let two = asking("nvidia.com/mig-1g.10gb=1 nvidia.com/mig-2g.20gb=1");
    assert_eq!(judge("", admitted("devices: [{allocation: cdi}]", two)), Lapses::default());
    let mut importing = admitted("", asking("huawei.com/npu=1"));
    importing["spec"]["containers"][0]["envFrom"] = json!([{}]);
    assert_eq!(judge("", importing).guard, Some(Unguarded::Reaching), "it would now be refused");
    assert_eq!(judge("admission: {mode: audit}", greedy.clone()), Lapses::default());
    assert_eq!(judge(CHARGING, admitted("", greedy)), Lapses::default());
    assert_eq!(judge(CHARGING, admitted(CHARGING, gpu_pod())), Lapses::default());
    assert_eq!(
        judge(CHARGING, admitted("", gpu_pod())),
        Lapses { guard: None, is_uncharged: true }
    );
}
