//! What must hold for every generated pod.

use serde_json::{Value, json};
use shardgate_core::vendor::DeviceAccess;
use shardgate_tests::generated::{CONFIG, pods};
use shardgate_tests::{ApiServer, Webhook, await_true, review};

/// What is left of a pod without the paths that we own.
fn without_our_paths(mut pod: Value) -> Value {
    let keep = |object: &mut Value, keep: &dyn Fn(&str) -> bool| {
        *object = object
            .as_object()
            .into_iter()
            .flatten()
            .filter(|it| keep(it.0))
            .map(|(k, v)| (k.clone(), v.clone()))
            .collect();
    };
    keep(&mut pod["metadata"]["annotations"], &|key| !key.starts_with("shardgate.dev/"));
    keep(&mut pod["spec"], &|key| {
        !["runtimeClassName", "terminationGracePeriodSeconds", "tolerations"].contains(&key)
    });
    for list in ["containers", "initContainers"] {
        for container in pod["spec"][list].as_array_mut().into_iter().flatten() {
            keep(&mut container["securityContext"]["capabilities"], &|key| key != "add");
            keep(&mut container["securityContext"], &|key| key != "privileged");
            for map in ["limits", "requests"] {
                keep(&mut container["resources"][map], &|name| !name.contains('/'));
            }
            let is_ours = |name: &str| {
                ["_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HSA_CU_MASK"]
                    .iter()
                    .any(|it| name.ends_with(it))
                    || DeviceAccess::features().any(|it| it == name)
            };
            let variables = container["env"].as_array().into_iter().flatten();
            container["env"] =
                variables.filter(|it| !is_ours(it["name"].as_str().unwrap())).cloned().collect();
        }
    }
    pod
}

#[test]
fn a_patch_applies_touches_only_our_paths_and_leaves_nothing_for_a_second_pass() {
    let api = ApiServer::start();
    api.add_class("nvidia");
    api.patch_node(
        json!({"status": {"capacity": {"nvidia.com/gpu0": "5", "nvidia.com/gpu.shared": "5"}}}),
    );
    let webhook = Webhook::start(CONFIG, Some(&api), &["--log-level=debug"]);
    await_true("readiness", || webhook.is_ready());
    let mut patched = 0;
    for pod in pods(300) {
        if webhook.answer(&review(&pod))["allowed"] == true {
            let stored = webhook.admit(&pod).0;
            assert_eq!(without_our_paths(stored.clone()), without_our_paths(pod.clone()));
            assert_eq!(webhook.admit(&stored).0, stored, "{pod}");
            assert_eq!(webhook.validate(&review(&stored))["allowed"], true, "{stored}");
            patched += usize::from(stored != pod);
        }
    }
    assert!(patched > 150, "only {patched} were patched");
}
