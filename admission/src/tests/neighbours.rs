//! What `dynamic` devices mean for the programs that read a pod's requests.

use shardgate_core::node::INJECTION;

use super::claims::{DYNAMIC, MIXED, annotated, node, outcome, usual};
use super::*;
use crate::cluster::Quotas;

const PRESET: &str = "preset: dynamic";
const BUDGET: &str = "requests.shardgate.dev/gpu-memory-mib";

fn slice() -> Value {
    asking("nvidia.com/gpumem=3000")
}

/// Each quota is its namespace, its key, and perhaps a scope.
fn with_quotas(quotas: &[(&str, &str, Option<&str>)]) -> Cluster {
    let quota = |(number, (namespace, key, scope)): (usize, &(&str, &str, Option<&str>))| {
        let metadata = json!({"name": format!("q{number}"), "namespace": namespace});
        let spec = json!({"hard": {*key: "1"}, "scopes": scope.map(|scope| [scope])});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    };
    Cluster { quotas: Quotas::of(quotas.iter().enumerate().map(quota).collect()), ..usual() }
}

#[test]
fn a_request_for_whole_devices_stays_as_it_was_written() {
    let changes = [
        json!({}),
        json!({"schedulerName": "volcano"}),
        json!({"nodeName": "n"}),
        json!({"initContainers": slice()["spec"]["containers"]}),
    ];
    for cluster in [usual(), listing(Vec::new()), node(&["nvidia.com/gpu"], &["nvidia"], &[1])] {
        for change in &changes {
            let mut pod = asking("nvidia.com/gpu=16");
            json_patch::merge(&mut pod["spec"], change);
            let admitted = admit_in(&cluster, PRESET, pod).unwrap();
            let resources = &admitted.container(0)["resources"];
            assert_eq!(resources["requests"]["nvidia.com/gpu"], "16", "{change}");
            assert_eq!(resources.get("claims"), None, "{change}");
        }
    }
}

#[test]
fn a_picked_device_is_whole_and_costs_what_any_does() {
    let report = json!({
        "dynamicMib": {"nvidia": [40960]}, "deviceMib": {"nvidia": 40960},
        "shardMib": {"nvidia.com/gpu": 40960},
    });
    let metadata = json!({"name": "n", "annotations": {INJECTION: report.to_string()}});
    let node = json!({"metadata": metadata, "status": {"allocatable": {"nvidia.com/gpu": "2"}}});
    let cluster = listing(vec![serde_json::from_value(node).unwrap()]);
    let plain = || asking("nvidia.com/gpu=2");
    assert_eq!(outcome(admit_in(&cluster, DYNAMIC, plain())), "gpu=2 charge=81920");
    for key in ["shardgate.dev/models", "shardgate.dev/uuids", "nvidia.com/devices"] {
        let picking = annotated(plain(), key, "0,1");
        assert_eq!(outcome(admit_in(&cluster, DYNAMIC, picking)), "2x charge=81920", "{key}");
    }
}

#[test]
fn a_claim_is_no_way_round_a_quota() {
    let plain = ("default", "requests.nvidia.com/gpu", None);
    let cases = [
        (DYNAMIC, vec![plain], false),
        (DYNAMIC, vec![("default", "limits.nvidia.com/gpumem", None)], false),
        (DYNAMIC, vec![("default", "requests.nvidia.com/gpu.sliced.memory-mib", None)], false),
        (DYNAMIC, vec![plain, ("other", BUDGET, None)], false),
        (DYNAMIC, vec![plain, ("default", BUDGET, Some("Terminating"))], false),
        (PRESET, vec![plain, ("default", BUDGET, None)], false),
        (DYNAMIC, vec![plain, ("default", BUDGET, None)], true),
        (DYNAMIC, vec![("default", plain.1, Some("BestEffort")), ("default", BUDGET, None)], true),
        (PRESET, vec![("default-2", plain.1, None), ("default", "requests.cpu", None)], true),
        (PRESET, vec![("default", "requests.amd.com/gpu", None)], true),
    ];
    let picking = annotated(asking("nvidia.com/gpu=1"), "shardgate.dev/models", "a100");
    for (config, quotas, is_admitted) in cases {
        let cluster = with_quotas(&quotas);
        admit_in(&cluster, config, asking("nvidia.com/gpu=1")).unwrap();
        for pod in [slice(), picking.clone()] {
            let refusal = admit_in(&cluster, config, pod.clone()).err();
            assert_eq!(refusal.is_none(), is_admitted, "{quotas:?}");
            assert!(
                refusal.is_none_or(|it| it.contains("ResourceQuota q0") && it.contains(BUDGET))
            );
            // A copy of an admitted pod has its claim already.
            let copy = admit_in(&usual(), config, pod).unwrap().pod;
            assert_eq!(validated(&cluster, config, &copy).is_ok(), is_admitted, "{quotas:?}");
        }
    }
    let blind = Cluster { quotas: Quotas(View::Forbidden), ..usual() };
    assert!(outcome(admit_in(&blind, PRESET, slice())).contains("cannot list the ResourceQuotas"));
    assert_eq!(outcome(admit_in(&with_quotas(&[plain]), MIXED, slice())), "gpu.sliced.big=1");
}

#[test]
fn a_slice_gets_a_pre_cut_size_or_a_warning_where_a_claim_may_not_work() {
    let cases = [
        (json!({"spec": {"schedulerName": "jupyter"}}), "scheduler \"jupyter\" has DRA"),
        (
            json!({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}}}),
            "deviceClassMappings",
        ),
        (json!({"metadata": {"labels": {"vcluster.loft.sh/managed-by": "v"}}}), "virtual cluster"),
    ];
    for (change, warning) in cases {
        let mut pod = slice();
        json_patch::merge(&mut pod, &change);
        admit_in(&usual(), PRESET, pod.clone()).unwrap().warns(&[warning]);
        assert_eq!(outcome(admit_in(&usual(), MIXED, pod)), "gpu.sliced.big=1");
    }
    assert!(!admit_in(&usual(), PRESET, slice()).unwrap().warnings.contains("gets a claim"));
}

#[test]
fn the_gpu_operator_finds_a_pod_with_a_claim_by_its_first_container() {
    let mut in_init = json!({"spec": {"containers": [{"name": "plain"}]}});
    in_init["spec"]["initContainers"] = slice()["spec"]["containers"].take();
    let of_ascend = asking("huawei.com/Ascend910B3-memory=9");
    for (pod, is_marked) in [(slice(), true), (in_init, true), (of_ascend, false)] {
        let admitted = admit_in(&usual(), PRESET, pod).unwrap();
        let mark = &admitted.container(0)["resources"]["limits"]["nvidia.com/gpu.claimed"];
        assert_eq!(*mark == "0", is_marked, "{}", admitted.pod);
    }
}

#[test]
fn a_percentage_is_taken_of_the_sizes_that_nodes_once_had() {
    let report =
        json!({"dynamicMib": {"nvidia": [1000, 4000]}, "reservedMib": {"nvidia": {"4000": 200}}});
    let metadata = json!({"name": "n", "annotations": {INJECTION: report.to_string()}});
    let before = listing(vec![serde_json::from_value(json!({"metadata": metadata})).unwrap()]);
    let seen = &before.nodes.summary().unwrap().vendors;
    let record = ConfigMap { data: Some(seen.beyond(&Default::default())), ..Default::default() };
    let after = Cluster { earlier_vendors: record.into(), ..listing(Vec::new()) };
    assert!(seen.beyond(&after.earlier_vendors).is_empty());
    let half = asking("nvidia.com/gpumem-percentage=50");
    assert_eq!(outcome(admit_in(&after, PRESET, half)), "1xmemory=500Mi|memory=1900Mi");
}
