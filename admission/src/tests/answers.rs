//! What an author is told of a pod that cannot run, or of words that would have no effect.

use shardgate_core::dra::Selector;
use shardgate_core::node::INJECTION;
use shardgate_core::reservation::{DYNAMIC_DEVICES, DynamicDevice};

use super::claims::{DYNAMIC, annotated, outcome};
use super::*;

/// The vendor, model and MiB of each device. Device N has the UUID `GPU-N`.
const MIXED: [(&str, &str, u64); 5] = [
    ("nvidia", "Tesla T4", 16384),
    ("nvidia", "NVIDIA A100-SXM4-40GB", 40960),
    ("amd", "AMD Instinct MI210", 65536),
    ("amd", "AMD Instinct MI300X", 196_608),
    ("ascend", "Ascend910B3", 65536),
];
const ONE_L40S: [(&str, &str, u64); 1] = [("nvidia", "NVIDIA L40S", 46068)];

fn devices(listed: &[(&str, &str, u64)]) -> Value {
    let device = |(index, (vendor, model, mib)): (usize, &(&str, &str, u64))| {
        json!({"name": format!("d{index}"), "resource": format!("{vendor}.com/gpu"), "vendor": vendor,
            "model": model, "uuid": format!("GPU-{index}"), "index": index, "memoryMib": mib,
            "slices": {"memoryMib": mib, "holders": 20}, "usable": true, "state": "whole"})
    };
    listed.iter().enumerate().map(device).collect()
}

/// One node, all of whose devices are taken. That must not matter to admission.
fn cluster(listed: &[(&str, &str, u64)], spec: Value) -> Cluster {
    let sizes = |vendor| Value::from_iter(listed.iter().filter(|it| it.0 == vendor).map(|it| it.2));
    let report =
        json!({"dynamicMib": Value::from_iter(listed.iter().map(|it| (it.0, sizes(it.0))))});
    let annotations =
        json!({INJECTION: report.to_string(), DYNAMIC_DEVICES: devices(listed).to_string()});
    let allocatable = json!({"cpu": "8", "memory": "64Gi", "pods": "110", "nvidia.com/gpu": "1", "amd.com/gpu": "2", "huawei.com/npu": "1", "ascend.com/gpu": "1"});
    let node = json!({"metadata": {"name": "n", "annotations": annotations}, "spec": spec, "status": {"allocatable": allocatable}});
    Cluster {
        runtime_classes: known(CLASSES),
        ..listing(vec![serde_json::from_value(node).unwrap()])
    }
}

/// The warnings, or the refusal.
fn told(listed: &[(&str, &str, u64)], pod: Value) -> String {
    match admit_in(&cluster(listed, json!({})), DYNAMIC, pod) {
        Ok(admitted) => admitted.warnings,
        Err(refusal) => format!("refused: {refusal}"),
    }
}

fn slices(list: &str, sizes: &[u64], mut pod: Value) -> Value {
    let container = |mib| json!({"name": format!("c{mib}"), "resources": {"limits": {"nvidia.com/gpumem": mib}}});
    pod["spec"][list] = sizes.iter().map(container).collect();
    pod
}

#[test]
fn containers_that_no_node_can_hold_together_are_told_so_at_creation() {
    assert_eq!(told(&ONE_L40S, slices("containers", &[32768, 10240], json!({}))), "");
    assert_eq!(
        told(&ONE_L40S, slices("containers", &[32768, 10240, 6144], json!({}))),
        "Pending for now: the pod's containers need 32768 MiB + 10240 MiB + 6144 MiB at once; the \
         devices of n have 46068 MiB, and cannot hold them all; ask for less, or move a container \
         into a pod of its own"
    );
}

#[test]
fn a_larger_init_container_shares_one_claim() {
    let pod = slices("initContainers", &[30000], slices("containers", &[20000, 1000], json!({})));
    let admitted = admit_in(&cluster(&ONE_L40S, json!({})), DYNAMIC, pod.clone()).unwrap();
    assert_eq!(
        admitted.warnings,
        r#"container "c20000" gets 30000 MiB memory, since it shares a claim with init container "c30000""#
    );
    let spec = &admitted.pod["spec"];
    assert_eq!(spec["resourceClaims"].as_array().unwrap().len(), 2);
    assert_eq!(
        spec["initContainers"][0]["resources"]["claims"],
        spec["containers"][0]["resources"]["claims"]
    );
    assert!(outcome(Ok(admitted)).starts_with("1xmemory=30000Mi"));

    let mut throttled = pod;
    throttled["spec"]["initContainers"][0]["resources"]["limits"]["nvidia.com/gpucores"] =
        json!(10);
    assert!(
        told(&ONE_L40S, throttled)
            .contains("need 30000 MiB with 10% cores + 20000 MiB + 1000 MiB at once")
    );
}

#[test]
fn a_pick_that_no_device_can_meet_gets_its_cause() {
    let picking = |key, value| told(&MIXED, annotated(asking("nvidia.com/gpu=2"), key, value));
    assert_eq!(
        picking("nvidia.com/use-gpuuuid", "GPU-0, GPU-0"),
        "refused: nvidia.com/use-gpuuuid is \"GPU-0, GPU-0\", and the pod needs 2 different devices, \
         and allows only 1; list more devices, exclude fewer, or ask for fewer"
    );
    assert_eq!(
        picking("nvidia.com/use-gputype", "H200"),
        "Pending for now: nvidia.com/use-gputype is \"H200\", and no device's model contains \
         \"h200\" (of 2 devices: 2 not picked); change or remove the pick (the models are NVIDIA \
         A100-SXM4-40GB, Tesla T4)"
    );
    for key in ["nvidia.com/use-gputype", "nvidia.com/nouse-gputype", "shardgate.dev/models"] {
        assert_eq!(
            picking(key, "A100;V100"),
            format!(
                "refused: the annotation {key} cannot be honoured: it is \"A100;V100\", which is no \
                 plain list; put only commas between the entries, as in \"A100,V100\""
            )
        );
    }
    let mut both = annotated(asking("nvidia.com/gpu=1"), "nvidia.com/use-gputype", "Tesla T4");
    both["metadata"]["annotations"]["nvidia.com/nouse-gputype"] = json!("t4");
    assert!(told(&MIXED, both).contains("and the pod excludes all that it picks"));
}

#[test]
fn node_constraints_count_and_passing_taints_do_not() {
    let with_taint = |key: &str, pod: &Value| {
        let spec = json!({"taints": [{"key": key, "effect": "NoSchedule"}]});
        admit_in(&cluster(&ONE_L40S, spec), DYNAMIC, pod.clone()).unwrap().warnings
    };
    let mut pod = asking("nvidia.com/gpumem=100");
    for key in ["nvidia.com/gpu", "node.kubernetes.io/not-ready", "shardgate.dev/relayout"] {
        assert_eq!(with_taint(key, &pod), "", "{key}");
    }
    assert!(
        with_taint("dedicated", &pod).contains("n would suit the pod, but has the taint dedicated")
    );
    pod["spec"]["schedulingGates"] = json!([{"name": "queue"}]);
    assert_eq!(with_taint("dedicated", &pod), "");
    pod["spec"]["nodeSelector"] = json!({"pool": "none"});
    assert!(told(&ONE_L40S, pod).contains("allow no node that has its devices"));
    let greedy = asking("nvidia.com/gpu=1 cpu=9");
    assert!(
        told(&ONE_L40S, greedy)
            .contains("needs 9 of cpu; the nodes with its devices have at most 8")
    );
}

#[test]
fn a_pod_whose_devices_are_all_unhealthy_is_told_so() {
    let mut devices = devices(&ONE_L40S);
    devices[0]["usable"] = json!(false);
    let metadata = json!({"name": "n", "annotations": {DYNAMIC_DEVICES: devices.to_string()}});
    let node = json!({"metadata": metadata, "status": {"allocatable": {"pods": "110"}}});
    let cluster = listing(vec![serde_json::from_value(node).unwrap()]);
    let admitted = admit_in(&cluster, DYNAMIC, asking("nvidia.com/gpumem=1")).unwrap();
    admitted.warns(&["the devices that would suit the pod, as on n, are unhealthy or cordoned"]);
}

#[test]
fn hamis_scheduler_without_hami_is_named() {
    let mut pod = asking("nvidia.com/gpu=1 nvidia.com/gpumem=100");
    pod["spec"]["schedulerName"] = json!("hami-scheduler");
    assert_eq!(
        told(&MIXED, pod),
        "Pending for now: the pod is for the scheduler \"hami-scheduler\", and no node runs HAMi; \
         remove `schedulerName`"
    );
}

#[test]
fn a_misspelt_resource_gets_the_right_name_and_can_be_mapped() {
    for (written, meant) in [
        ("nvidia.com/gpumemory", "nvidia.com/gpumem"),
        ("nvidia.com/gpucore", "nvidia.com/gpucores"),
        ("nvidia.com/vgpu", "nvidia.com/gpu"),
        ("nvidia.com/GPU", "nvidia.com/gpu"),
        ("nvida.com/gpu", "nvidia.com/gpu"),
        ("amd.com/gpu-mem", "amd.com/gpumem"),
    ] {
        assert_eq!(
            told(&MIXED, asking(&format!("nvidia.com/gpu=1 {written}=10"))),
            format!(
                "Pending for now: container \"main\" asks for \"{written}\", which no node offers; \
                 did you mean {meant}? An administrator can map it in `admission.rewrite`"
            )
        );
    }
    for other in ["nvidia.com/hostdev", "nvidia.com/roce", "rdma/hca"] {
        assert_eq!(told(&MIXED, asking(&format!("nvidia.com/gpu=1 {other}=1"))), "");
    }
    let mapped = "{admission: {dialects: [hami], rewrite: {nvidia.com/gpumemory: nvidia.com/gpumem}}, devices: [{mode: dynamic}]}";
    let pod = asking("nvidia.com/gpu=1 nvidia.com/gpumemory=3000");
    assert_eq!(outcome(admit_in(&cluster(&MIXED, json!({})), mapped, pod)), "1xmemory=3000Mi");
}

/// The indexes of the devices that the pod's claim may get.
fn allowed(limits: &str, key: &str, value: &str) -> Vec<u32> {
    let pod = annotated(asking(limits), key, value);
    let admitted = admit_in(&cluster(&MIXED, json!({})), DYNAMIC, pod).unwrap();
    let selectors = admitted.claim(0)["requests"][0]["exactly"]["selectors"].take();
    let cel =
        selectors.as_array().unwrap().iter().map(|it| it["cel"]["expression"].as_str().unwrap());
    let selectors = Vec::from_iter(cel.filter_map(Selector::parse));
    let all: Vec<DynamicDevice> = serde_json::from_value(devices(&MIXED)).unwrap();
    all.iter()
        .filter(|device| selectors.iter().all(|it| it.matches(device)))
        .map(|it| it.index)
        .collect()
}

#[test]
fn each_of_hamis_picks_is_honoured_in_each_spelling() {
    let cases: [(&str, &str, &str, &[u32]); 13] = [
        ("nvidia.com/gpu=1", "nvidia.com/nouse-gputype", "NVIDIA-Tesla T4", &[1]),
        ("nvidia.com/gpu=1", "nvidia.com/use-gputype", "NVIDIA-Tesla T4", &[0]),
        ("nvidia.com/gpu=1", "nvidia.com/use-gputype", "NVIDIA-NVIDIA A100", &[1]),
        ("nvidia.com/gpu=1", "nvidia.com/use-gputype", "NVIDIA", &[0, 1]),
        ("nvidia.com/gpu=1", "nvidia.com/nouse-gputype", "Tesla\u{a0}T4,\n", &[1]),
        ("nvidia.com/gpu=1", "nvidia.com/nouse-gpuuuid", "GPU-1", &[0]),
        ("amd.com/gpu=1", "amd.com/use-gputype", "MI210", &[2]),
        ("amd.com/gpu=1", "amd.com/nouse-gputype", "mi210", &[3]),
        ("amd.com/gpu=1", "amd.com/use-gpu-uuid", "GPU-3", &[3]),
        ("amd.com/gpu=1", "amd.com/nouse-gpu-uuid", "GPU-3", &[2]),
        ("huawei.com/Ascend910B3=1", "hami.io/use-Ascend910B3-uuid", "GPU-4", &[4]),
        ("huawei.com/Ascend910B3=1", "hami.io/no-use-Ascend910B3-uuid", "GPU-4", &[]),
        ("amd.com/gpumem=1", "hami.io/no-use-BI-V150-uuid", "GPU-2", &[2, 3]),
    ];
    for (limits, key, value, expected) in cases {
        assert_eq!(allowed(limits, key, value), expected, "{key}: {value}");
    }
}

#[test]
fn any_other_annotation_of_hamis_or_a_near_miss_is_named() {
    for (key, advice) in [
        ("hami.io/device-scoring-weights", "devices are filled in order"),
        ("huawei.com/vnpu-mode", "slices are soft ones"),
        ("hygon.com/use-dcutype", "list what may be used in shardgate.dev/models"),
        ("nvidia.com/use-gpu-uuid", "did you mean nvidia.com/use-gpuuuid?"),
        ("nvidia.com/no-use-gputype", "did you mean nvidia.com/nouse-gputype?"),
        ("amd.com/use-gpuuuid", "did you mean amd.com/use-gpu-uuid?"),
        ("shardgate.dev/model", "did you mean shardgate.dev/models?"),
        ("hami.io/nouse-Ascend910B3-uuid", "write it like hami.io/no-use-Ascend910B3-uuid"),
    ] {
        let warning = told(&MIXED, annotated(asking("nvidia.com/gpu=1"), key, "x"));
        assert!(
            warning.contains(key) && warning.contains(&format!("is ignored; {advice}")),
            "{warning}"
        );
    }
}

#[test]
fn a_refusal_has_the_authors_words_and_the_true_cause() {
    assert_eq!(
        told(&MIXED, asking("nvidia.com/gpumem=8Gi")),
        "refused: container \"main\" needs a whole number from 1 to 16777215 for \
         \"nvidia.com/gpumem\"; write MiB without a suffix, like 8192"
    );
    let padded = |bytes| annotated(asking("nvidia.com/gpumem=100"), "padding", &"x".repeat(bytes));
    assert_eq!(told(&MIXED, padded(261_000)), "");
    let refusal = told(&MIXED, padded(262_000));
    assert!(
        refusal.contains("annotations take 262007 of the 262144 bytes that Kubernetes allows"),
        "{refusal}"
    );

    let mut copy = admit_in(&cluster(&MIXED, json!({})), DYNAMIC, padded(0)).unwrap().pod;
    copy["metadata"] = json!({});
    assert!(
        told(&MIXED, copy).ends_with("as `kubectl debug --copy-to` does with --keep-annotations")
    );
    let of_class = told(&MIXED, asking("deviceclass.resource.kubernetes.io/gpu.shardgate.dev=1"));
    assert!(
        of_class.starts_with("refused") && of_class.ends_with("such as nvidia.com/gpu"),
        "{of_class}"
    );
}
