//! Every claim states its own pod's priority, whatever the pod's author wrote.

use shardgate_core::dra::HoldSelector;

use super::claims::{DYNAMIC, annotated, usual};
use super::*;

fn slice(priority: i32) -> Value {
    let mut pod = asking("nvidia.com/gpumem=3000");
    pod["spec"]["priority"] = json!(priority);
    pod
}

fn claim(pod: &Value) -> Value {
    let all: Value = serde_json::from_str(
        pod["metadata"]["annotations"]["shardgate.dev/claims"].as_str().unwrap(),
    )
    .unwrap();
    all[pod["spec"]["resourceClaims"][0]["resourceClaimTemplateName"].as_str().unwrap()].clone()
}

/// That of the pod once it is admitted. It has only one.
fn selector(config: &str, pod: Value) -> HoldSelector {
    let claim = claim(&admit_in(&usual(), config, pod).unwrap().pod);
    let all = claim["requests"][0]["exactly"]["selectors"].as_array().unwrap().iter();
    let all = all.filter_map(|it| HoldSelector::parse(it["cel"]["expression"].as_str()?));
    let [only] = Vec::from_iter(all).try_into().unwrap();
    only
}

#[test]
fn a_copy_of_a_production_pod_gets_neither_its_priority_nor_its_key() {
    let stored = admit_in(&usual(), DYNAMIC, slice(1000)).unwrap().pod;
    let original = selector(DYNAMIC, stored.clone());
    assert_eq!(original.priority, Some(1000));
    for (path, value, priority) in
        [("spec", json!({"priority": -5}), -5), ("metadata", json!({"namespace": "other"}), 1000)]
    {
        let mut copy = stored.clone();
        copy[path].as_object_mut().unwrap().extend(value.as_object().unwrap().clone());
        let refusal = validated(&usual(), DYNAMIC, &copy).unwrap_err();
        assert!(refusal.contains("namespace and priority"), "{refusal}");
        let own = selector(DYNAMIC, copy);
        assert_eq!(own.priority, Some(priority));
        assert_ne!(own.key, original.key);
    }
}

#[test]
fn each_replica_that_is_spread_has_a_key_of_its_own() {
    let spread = DYNAMIC.replace("memoryQuota: true", "spread: replicas");
    let replica = |key: &str, value: &str| {
        let mut pod = annotated(slice(0), key, value);
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "u", "controller": true});
        pod["metadata"]["ownerReferences"] = json!([owner]);
        pod
    };
    let [a, b] = ["a", "b"].map(|it| selector(&spread, replica("shardgate.dev/replica", it)));
    assert!(a.priority.is_none() && a.key != b.key);
    assert_eq!(selector(&spread, slice(0)).priority, Some(0), "it has no controller");
    assert_eq!(selector(&spread, replica("shardgate.dev/spread", "none")).priority, Some(0));
    assert_eq!(selector(DYNAMIC, replica("shardgate.dev/spread", " Replicas")).priority, None);
    let refusal =
        admit_in(&usual(), DYNAMIC, replica("shardgate.dev/spread", "replica")).unwrap_err();
    assert!(refusal.contains("did you mean `replicas`"), "{refusal}");
}

#[test]
fn a_percentage_of_several_devices_gets_devices_of_one_size() {
    let is_matched = |pod| {
        claim(&admit_in(&usual(), DYNAMIC, pod).unwrap().pod).to_string().contains("matchAttribute")
    };
    let percent = || asking("nvidia.com/gpu=2 nvidia.com/gpumem-percentage=30");
    assert!(is_matched(percent()));
    assert!(is_matched(asking("nvidia.com/gpu=2 nvidia.com/gpucores=30")));
    assert!(!is_matched(asking("nvidia.com/gpu=2 nvidia.com/gpumem=3000")));
    assert!(
        !is_matched(annotated(percent(), "shardgate.dev/uuids", "a, b")),
        "its author has chosen"
    );
}
