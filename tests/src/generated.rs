//! Pods of every shape that admission cares about, from a fixed seed.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::strategy::ValueTree as _;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

/// Every feature is on, in one namespace or another.
pub const CONFIG: &str = "
admission:
  exemptNamespaces: [exempt]
  memoryQuota: true
  gracePeriod: {default: 10, min: 5, max: 30}
  privilege: {capabilities: [IPC_LOCK, CAP_SYS_ADMIN]}
  rewrite: {nvidia.com/gpu: nvidia.com/gpu.shared}
  overrides:
    - {namespaces: [strict], privilege: {scope: pod}, visibilityGuard: allPods}
    - {namespaces: [direct], deviceSelection: env, gracePeriod: {default: 30, min: 0}}
slices: {half: {memory: 50%}}
devices:
  - {match: {index: 2}, mode: sliced, slices: [half], enforcer: {required: false}}
  - {naming: both}
";
const NAMESPACES: [&str; 3] = ["default", "strict", "direct"];

pub fn pods(count: usize) -> Vec<Value> {
    pods_with(count, &json!({}))
}

/// `more` has further fragments for `limits`, `container`, `annotations` and `spec`.
pub fn pods_with(count: usize, more: &Value) -> Vec<Value> {
    let strategy = pod(more);
    let mut runner = TestRunner::deterministic();
    let named = |n| {
        let mut pod = strategy.new_tree(&mut runner).unwrap().current();
        pod["metadata"]["name"] = json!(format!("p{n}"));
        pod
    };
    (0..count).map(named).collect()
}

/// An object with up to `most` of these fragments merged into it.
fn mix(fragments: Value, more: &Value, most: usize) -> impl Strategy<Value = Value> + use<> {
    let all = [&fragments, more].into_iter().filter_map(Value::as_array).flatten();
    subsequence(Vec::from_iter(all.cloned()), 0..=most).prop_map(|chosen| {
        let mut all = json!({});
        chosen.iter().for_each(|fragment| json_patch::merge(&mut all, fragment));
        all
    })
}

fn container(more: &Value) -> impl Strategy<Value = Value> + use<> {
    let limits = json!([
        {"cpu": "1"}, {"nvidia.com/gpu": "1"}, {"nvidia.com/gpu": "0"}, {"nvidia.com/gpu.shared": "1"},
        {"nvidia.com/gpu0": "1", "nvidia.com/gpu1": "1"}, {"amd.com/gpu": "2"}, {"hygon.com/dcu": "500m"},
        {"amd.com/gpu.sliced": "1", "amd.com/gpu.sliced.memory-percentage": "20"},
    ]);
    let variable =
        |name| json!([{"name": "A", "value": "1"}, {"name": name, "value": "all"}, {"name": name}]);
    let fields = json!([
        {"securityContext": {"privileged": true}},
        {"securityContext": {"privileged": true, "capabilities": {"drop": ["ALL"]}}},
        {"securityContext": {"allowPrivilegeEscalation": false}},
        {"securityContext": {"privileged": true}, "volumeMounts": [{"name": "v", "mountPath": "/v", "mountPropagation": "Bidirectional"}]},
        {"volumeMounts": [{"name": "v", "mountPath": "/v"}]},
        {"env": variable("NVIDIA_VISIBLE_DEVICES")},
        {"env": variable("HSA_CU_MASK")},
        {"env": [{"name": "AMD_VISIBLE_DEVICES", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]},
        {"envFrom": [{"configMapRef": {"name": "m"}}]},
        {"lifecycle": {"preStop": {"sleep": {"seconds": 20}}}},
        {"lifecycle": {"postStart": {"sleep": {"seconds": 25}}}},
    ]);
    (mix(limits, &more["limits"], 2), mix(fields, &more["container"], 2)).prop_map(
        |(limits, mut container)| {
            container["image"] = json!("i");
            if limits != json!({}) {
                container["resources"]["limits"] = limits;
            }
            container
        },
    )
}

fn pod(more: &Value) -> impl Strategy<Value = Value> + use<> {
    let annotations = json!([
        {"nvidia.com/devices": "0,1"}, {"amd.com/devices": "0"}, {"a/b~c": "kept"}, {"example.com/x": "kept"},
        {"device.gpustack.ai/accelerator.preferred-index": "1"}, {"shardgate.dev/grace-period-seconds": "7"},
        {"shardgate.dev/changes": "[{}]"}, {"kubectl.kubernetes.io/default-container": "c0"},
    ]);
    let spec = json!([
        {"terminationGracePeriodSeconds": 0}, {"terminationGracePeriodSeconds": 600}, {"runtimeClassName": "amd"},
        {"nodeSelector": {"pool": "cpu"}}, {"nodeSelector": {"pool": "gpu"}}, {"nodeName": "node-1"},
    ]);
    let containers = (
        prop::collection::vec(container(more), 1..3),
        prop::option::weighted(0.3, container(more)),
    );
    (
        select(&NAMESPACES[..]),
        mix(annotations, &more["annotations"], 1),
        mix(spec, &more["spec"], 2),
        containers,
    )
        .prop_map(|(namespace, annotations, mut spec, (mut containers, sidecar))| {
            containers
                .iter_mut()
                .enumerate()
                .for_each(|(n, it)| it["name"] = json!(format!("c{n}")));
            json_patch::merge(
                &mut spec,
                &json!({"containers": containers, "volumes": [{"name": "v", "emptyDir": {}}]}),
            );
            if let Some(mut sidecar) = sidecar {
                json_patch::merge(
                    &mut sidecar,
                    &json!({"name": "side", "restartPolicy": "Always"}),
                );
                spec["initContainers"] = json!([sidecar]);
            }
            let mut metadata = json!({"namespace": namespace});
            if annotations != json!({}) {
                metadata["annotations"] = annotations;
            }
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        })
}
