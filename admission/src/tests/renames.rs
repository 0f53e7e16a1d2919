//! A pod runs under our names as it would have under the vendor's.
//!
//! `tests/blackbox/cluster/platforms.rs` has the cases that need the real LimitRanger.

use super::*;
use crate::cluster::LimitRanges;

const REWRITE: &str = "admission: {rewrite: {nvidia.com/gpu: nvidia.com/gpu.shared}}";

fn tolerated(config: &str, mut pod: Value, tolerations: Value) -> String {
    let own = tolerations.as_array().map_or(0, Vec::len);
    pod["spec"]["tolerations"] = tolerations;
    let all = admit(config, pod).pod["spec"]["tolerations"].take();
    let added = all.as_array().into_iter().flatten().skip(own).map(|toleration| {
        assert_eq!([&toleration["operator"], &toleration["effect"]], ["Exists", "NoSchedule"]);
        toleration["key"].as_str().unwrap()
    });
    Vec::from_iter(added).join(" ")
}

#[test]
fn a_pod_tolerates_the_taint_of_each_vendor_that_it_asks_for() {
    let both = pod(&["amd.com/gpu0", "nvidia.com/mig-1g.5gb", "amd.com/gpu"]);
    assert_eq!(tolerated("", both, Value::Null), "nvidia.com/gpu amd.com/gpu");
    assert_eq!(tolerated("", pod(&["cpu"]), json!([])), "");
    assert_eq!(tolerated("admission: {tolerateVendorTaints: false}", gpu_pod(), json!([])), "");
    let cases = [
        (json!({"operator": "Exists"}), ""),
        (json!({"key": "nvidia.com/gpu", "operator": "Exists", "effect": ""}), ""),
        (json!({"key": "nvidia.com/gpu", "value": "other"}), "nvidia.com/gpu"),
        (json!({"operator": "Exists", "effect": "NoExecute"}), "nvidia.com/gpu"),
        (json!({"key": "nvidia.com/gpu.shared", "operator": "Exists"}), "nvidia.com/gpu"),
    ];
    for (own, added) in cases {
        assert_eq!(tolerated("", gpu_pod(), json!([own])), added, "{own}");
    }
}

fn with_range(namespace: &str, item: Value) -> Cluster {
    let range =
        json!({"metadata": {"name": "r", "namespace": namespace}, "spec": {"limits": [item]}});
    let limit_ranges = LimitRanges::of(vec![serde_json::from_value(range).unwrap()]);
    Cluster { limit_ranges, ..with_nodes(&[]) }
}

#[test]
fn a_limit_range_bounds_only_its_own_namespace() {
    let item = json!({"type": "Container", "max": {"nvidia.com/gpu": "1"}});
    for (namespace, refuses) in [("default", true), ("default-2", false), ("defaul", false)] {
        let outcome =
            admit_in(&with_range(namespace, item.clone()), REWRITE, asking("nvidia.com/gpu=2"));
        assert_eq!(outcome.is_err(), refuses, "{namespace}");
    }
}

#[test]
fn a_pods_total_counts_sidecars_and_the_largest_init_container() {
    let cluster = with_range("default", json!({"type": "Pod", "max": {"nvidia.com/gpu": "3"}}));
    let init = |amount: u8, restart: Option<&str>| json!({"restartPolicy": restart, "resources": {"limits": {"nvidia.com/gpu": amount}}});
    let cases = [
        (vec![init(3, None), init(1, Some("Always"))], true),
        (vec![init(1, Some("Always")), init(3, None)], false),
        (vec![init(2, Some("Always"))], false),
    ];
    for (inits, fits) in cases {
        let mut pod = asking("nvidia.com/gpu=2");
        pod["spec"]["initContainers"] = json!(inits);
        match admit_in(&cluster, REWRITE, pod) {
            Ok(_) => assert!(fits, "{inits:?}"),
            Err(denial) => assert!(!fits && denial.contains("a pod 3 of nvidia.com/gpu, not 4")),
        }
    }
}

#[test]
fn a_default_is_not_added_twice_even_if_the_limit_ranges_cannot_be_listed() {
    let pod = with_default("nvidia.com/gpu=1", "nvidia.com/gpu");
    let cluster = Cluster { limit_ranges: LimitRanges(View::Forbidden), ..with_nodes(&[]) };
    let admitted = admit_in(&cluster, REWRITE, pod).unwrap();
    admitted.warns(&["not checked against LimitRanges"]);
    let limits = admitted.container(0)["resources"]["limits"].clone();
    assert_eq!(limits, json!({"nvidia.com/gpu": "0", "nvidia.com/gpu.shared": "1"}));
}

fn with_default(asked: &str, defaulted: &str) -> Value {
    let set = format!("LimitRanger plugin set: cpu, {defaulted} request for container main");
    let mut pod = asking(asked);
    pod["metadata"] = json!({"annotations": {"kubernetes.io/limit-ranger": set}});
    pod
}

#[test]
fn a_default_for_the_size_of_a_slice_is_no_rival_request() {
    let config = "{slices: {q: {memory: 25%}}, devices: [{mode: sliced, slices: [q]}]}";
    let need = "nvidia.com/gpu.sliced.memory-percentage";
    let admitted = admit(config, with_default(".sliced=1 .sliced.memory-percentage=25", need));
    let limits = &admitted.container(0)["resources"]["limits"];
    assert_eq!(*limits, json!({"nvidia.com/gpu.sliced.q": "1", need: "0"}));
}

#[test]
fn a_minimum_that_a_dropped_default_would_break_is_explained() {
    let cluster =
        with_range("default", json!({"type": "Container", "min": {"nvidia.com/gpu": "1"}}));
    let pod = with_default("nvidia.com/gpu=1 .shared=1", "nvidia.com/gpu");
    assert!(admit_in(&cluster, "", pod).unwrap_err().contains("has a minimum"));
}

#[test]
fn a_default_that_a_rewrite_asks_for_again_outlasts_a_second_pass() {
    let config = format!("{REWRITE}\ndevices: [{{allocation: cdi}}]");
    let pod = with_default("nvidia.com/gpu=1 nvidia.com/gpu0=1 .shared=1", "nvidia.com/gpu.shared");
    assert_eq!(
        admit(&config, pod).container(0)["resources"]["limits"]["nvidia.com/gpu.shared"],
        "1"
    );
}

#[test]
fn a_name_that_a_limit_range_keeps_at_zero_is_not_removed_again() {
    let cluster =
        with_range("default", json!({"type": "Container", "max": {"nvidia.com/priority": "1"}}));
    let admitted =
        admit_in(&cluster, "admission: {dialects: [hami]}", asking("nvidia.com/priority=1"));
    assert_eq!(
        admitted.unwrap().container(0)["resources"]["limits"],
        json!({"nvidia.com/priority": "0"})
    );
}
