//! Which requests become claims, and what those claims ask for.

use shardgate_core::node::INJECTION;
use shardgate_core::problem::{Code, Problem};

use super::*;

pub(super) const DYNAMIC: &str =
    "{admission: {dialects: [hami], memoryQuota: true}, devices: [{mode: dynamic}]}";
pub(super) const MIXED: &str = "
admission: {dialects: [hami]}
slices: {big: {memory: 60Gi, cores: 50%}}
devices:
  - {match: {index: 0}, mode: dynamic}
  - {match: {index: 1}, mode: sliced, slices: [big]}
  - {mode: whole}
";

/// A node that lists these resources, and has dynamic devices of these sizes of these vendors.
pub(super) fn node(resources: &[&str], vendors: &[&str], sizes: &[u64]) -> Cluster {
    let of_each = |value: Value| Value::from_iter(vendors.iter().map(|it| (*it, value.clone())));
    let report = json!({"dynamicMib": of_each(json!(sizes)), "deviceMib": of_each(json!(40960))});
    let listed = Value::from_iter(resources.iter().map(|name| (*name, "1")));
    let metadata = json!({"name": "n", "annotations": {INJECTION: report.to_string()}});
    let node = json!({"metadata": metadata, "status": {"allocatable": listed}});
    listing(vec![serde_json::from_value(node).unwrap()])
}

pub(super) fn usual() -> Cluster {
    node(&[], &["nvidia", "ascend", "iluvatar"], &[16384, 40960])
}

pub(super) fn annotated(mut pod: Value, key: &str, value: &str) -> Value {
    pod["metadata"] = json!({"annotations": {key: value}});
    pod
}

/// The first container's claim, such as `2x memory=3000Mi`, and then its resources.
pub(super) fn outcome(admitted: Result<Admitted, String>) -> String {
    let admitted = match admitted {
        Ok(admitted) => admitted,
        Err(refusal) => return refusal,
    };
    let pairs = |map: &Value| {
        let all = map.as_object().into_iter().flatten();
        Vec::from_iter(all.map(|(key, it)| {
            format!("{}={}", key.rsplit('/').next().unwrap(), it.as_str().unwrap())
        }))
    };
    let mut words = Vec::new();
    if let Some(requests) = admitted.claim(0)["requests"].as_array() {
        let exactly = [requests[0]["exactly"].clone()];
        let choices = requests[0]["firstAvailable"].as_array().map_or(&exactly[..], |it| it);
        let sizes =
            Vec::from_iter(choices.iter().map(|it| pairs(&it["capacity"]["requests"]).join(",")));
        words.push(format!("{}x{}", requests.len(), sizes.join("|")));
    }
    words.extend(pairs(&admitted.container(0)["resources"]["limits"]));
    words.retain(|word| word != "gpu.claimed=0");
    words.join(" ").replace("gpu-memory-mib", "charge")
}

impl Admitted {
    pub(super) fn claim(&self, index: usize) -> Value {
        let text = self.pod["metadata"]["annotations"]["shardgate.dev/claims"].as_str();
        let all: Value = serde_json::from_str(text.unwrap_or("{}")).unwrap();
        let template =
            self.pod["spec"]["resourceClaims"][index]["resourceClaimTemplateName"].as_str();
        all[template.unwrap_or_default()].clone()
    }
}

#[test]
fn no_claim_asks_for_what_the_driver_reserves() {
    let node = |reserved: u64| {
        let report = json!({"dynamicMib": {"nvidia": [16384, 40960]}, "reservedMib": {"nvidia": {"40960": reserved}}});
        let metadata =
            json!({"name": format!("n{reserved}"), "annotations": {INJECTION: report.to_string()}});
        serde_json::from_value(json!({"metadata": metadata})).unwrap()
    };
    let cases = [
        ("memory-percentage=50", "1xmemory=8192Mi|memory=20180Mi"),
        ("memory-mib=40960", "1xmemory=40960Mi|memory=40360Mi"),
        ("memory-mib=40000", "1xmemory=40000Mi"),
        ("memory-mib=16384", "1xmemory=16384Mi"),
        ("memory-mib=40961", "1xmemory=40961Mi"),
    ];
    for (amount, claim) in cases {
        let cluster = listing(vec![node(500), node(600)]);
        let pod = asking(&format!(".sliced=1 .sliced.{amount}"));
        let admitted = admit_in(&cluster, "devices: [{mode: dynamic}]", pod).unwrap();
        assert_eq!(admitted.warnings.contains("gets 40360"), claim.ends_with("40360Mi"));
        assert_eq!(outcome(Ok(admitted)), claim);
    }
}

#[test]
fn an_unhealthy_device_shapes_a_claim_but_attracts_none() {
    let report = json!({"dynamicMib": {"nvidia": [16384, 40960]}, "publishedMib": {}});
    let metadata = json!({"name": "n", "annotations": {INJECTION: report.to_string()}});
    let cluster = listing(vec![serde_json::from_value(json!({"metadata": metadata})).unwrap()]);
    let half = asking(".sliced=1 .sliced.memory-percentage=50");
    let admitted = admit_in(&cluster, "devices: [{mode: dynamic}]", half).unwrap();
    assert_eq!(outcome(Ok(admitted)), "1xmemory=8192Mi|memory=20480Mi");
    let small = asking(".sliced=1 .sliced.memory-mib=3000");
    assert_eq!(outcome(admit_in(&cluster, MIXED, small)), "gpu.sliced.big=1");
}

#[test]
fn each_way_of_asking_becomes_its_claim() {
    let cases = [
        ("nvidia.com/gpu=2", "gpu=2 charge=81920"),
        (".sliced=1 .sliced.memory-mib=3000", "1xmemory=3000Mi charge=3000"),
        (
            ".sliced=2 .sliced.memory-mib=3k .sliced.cores-percentage=30",
            "2xcores=30,memory=3000Mi charge=24576",
        ),
        (".sliced=1 .sliced.memory-percentage=33", "1xmemory=5406Mi|memory=13516Mi charge=13516"),
        ("nvidia.com/gpumem=3000 nvidia.com/gpumem-percentage=50", "1xmemory=3000Mi charge=3000"),
        (
            "nvidia.com/gpu=1 nvidia.com/gpumem=0 nvidia.com/gpucores=30",
            "1xcores=30 gpumem=0 charge=40960",
        ),
        ("nvidia.com/gpu=2 nvidia.com/gpumem-percentage=100", "gpu=2 charge=81920"),
        (
            "nvidia.com/gpumem=10 nvidia.com/gpucores=150",
            "1xcores=100,memory=10Mi,shares=1000000 charge=40960",
        ),
        ("nvidia.com/gpumem=10 nvidia.com/priority=1", "1xmemory=10Mi charge=10"),
        (
            "huawei.com/Ascend910B3=1 huawei.com/Ascend910B3-memory=2000",
            "1xmemory=2000Mi charge=2000",
        ),
        ("huawei.com/Ascend310P=2", "2x charge=81920"),
        (
            "iluvatar.ai/BI-V150.vMem=4 iluvatar.ai/BI-V150.vCore=50",
            "1xcores=50,memory=1024Mi charge=20480",
        ),
        ("nvidia.com/gpu=0 nvidia.com/gpumem=3000", "gpu=0"),
        (".shared=1", "gpu.shared=1 charge=4096"),
    ];
    for (limits, expected) in cases {
        assert_eq!(outcome(admit_in(&usual(), DYNAMIC, asking(limits))), expected, "{limits}");
    }
}

#[test]
fn refuses_what_no_claim_could_honour() {
    let cases = [
        (asking("nvidia.com/gpumem=4Gi"), "write MiB without a suffix, like 4096"),
        (asking("nvidia.com/gpumem=-5"), "needs a whole number"),
        (asking("nvidia.com/gpumem=lots"), "needs a whole number"),
        (asking("nvidia.com/gpumem-percentage=101"), "from 1 to 100"),
        (asking("nvidia.com/gpu=9 nvidia.com/gpumem=10"), "from 1 to 8"),
        (asking("nvidia.com/gpumem=10 .shared=1"), "keep one of the two"),
        (
            asking("huawei.com/Ascend910B3=2 huawei.com/Ascend910B3-memory=9"),
            "vCANN-RT limits only one",
        ),
        (asking("amd.com/gpumem-percentage=10"), "ask in MiB"),
        (
            annotated(asking("nvidia.com/gpumem=8000"), "nvidia.com/vgpu-mode", "mig"),
            "no MIG instances on demand",
        ),
        (
            annotated(asking("nvidia.com/gpu=1"), "shardgate.dev/uuids", &"a,".repeat(101)),
            "too long",
        ),
        (annotated(asking("nvidia.com/gpu=1"), "nvidia.com/devices", "all"), "list the indexes"),
    ];
    for (pod, words) in cases {
        let said = outcome(admit_in(&usual(), DYNAMIC, pod));
        assert!(said.contains(words), "{words}: {said}");
    }
}

#[test]
fn a_mixed_cluster_has_one_place_for_each_request() {
    let both = || node(&["nvidia.com/gpu"], &["nvidia"], &[16384]);
    let gate_off = || {
        let problem = Problem::new(Code::DraUnavailable, "the gate is off", "turn it on");
        Cluster { dra_problem: Some(problem), ..both() }
    };
    let picking = || annotated(asking("nvidia.com/gpu=1"), "nvidia.com/use-gputype", "A100");
    let cases = [
        (both(), MIXED, asking("nvidia.com/gpumem=3000"), "1xmemory=3000Mi"),
        (both(), MIXED, asking("nvidia.com/gpumem=50000"), "gpu.sliced.big=1"),
        (both(), MIXED, asking("nvidia.com/gpu=1"), "gpu=1"),
        (both(), MIXED, picking(), "1x"),
        (usual(), MIXED, asking("nvidia.com/gpu=1"), "gpu=1"),
        (gate_off(), DYNAMIC, asking("nvidia.com/gpu=1"), "gpu=1 charge=81920"),
        (node(&[], &[], &[]), DYNAMIC, picking(), "1x charge=81920"),
        (node(&[], &[], &[]), MIXED, asking("nvidia.com/gpu=1"), "gpu=1"),
        (node(&[], &[], &[]), DYNAMIC, asking("nvidia.com/gpumem=1"), "1xmemory=1Mi charge=1"),
        (gate_off(), MIXED, asking("nvidia.com/gpumem=3000"), "gpu.sliced.big=1"),
        (
            gate_off(),
            DYNAMIC,
            asking("nvidia.com/gpumem=3000"),
            "container \"main\" needs a claim, as a slice or a pick does, but the gate is off; \
             turn it on",
        ),
    ];
    for (cluster, config, pod, expected) in cases {
        assert_eq!(outcome(admit_in(&cluster, config, pod.clone())), expected, "{pod}");
    }
    admit_in(&gate_off(), MIXED, picking()).unwrap().warns(&["use-gputype does not pick"]);
    assert!(outcome(admit_in(&gate_off(), DYNAMIC, picking())).contains("the gate is off"));
}

#[test]
fn a_percentage_is_not_refused_for_want_of_a_cluster() {
    let admitted = admit_with(known(CLASSES), DYNAMIC, asking("nvidia.com/gpumem-percentage=50"));
    assert_eq!(outcome(admitted), "1xmemory=40960Mi charge=40960");
}

#[test]
fn a_pod_has_a_limited_number_of_claims() {
    for (count, words) in [(32, "1xmemory=1Mi"), (33, "over 32 claims")] {
        let container = asking("nvidia.com/gpumem=1")["spec"]["containers"][0].take();
        let said = outcome(admit_in(
            &usual(),
            DYNAMIC,
            json!({"spec": {"containers": vec![container; count]}}),
        ));
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn an_init_container_borrows_only_a_claim_that_is_idle() {
    let container = |mib: u32, policy: Value| json!({"name": format!("c{mib}"), "restartPolicy": policy, "resources": {"limits": {"nvidia.com/gpumem": mib}}});
    let init = [
        container(9000, json!("Always")),
        container(500, json!(null)),
        container(2000, json!(null)),
    ];
    let pod =
        json!({"spec": {"initContainers": init, "containers": [container(1000, json!(null))]}});
    let admitted = admit_in(&usual(), DYNAMIC, pod).unwrap();
    let init = admitted.pod["spec"]["initContainers"].as_array().unwrap();
    let names = init.iter().map(|it| it["resources"]["claims"][0]["name"].as_str().unwrap());
    assert_eq!(Vec::from_iter(names), ["shardgate-1", "shardgate-0", "shardgate-0"]);
    // The sidecar pays for its own.
    assert_eq!(outcome(Ok(admitted)), "1xmemory=2000Mi charge=2000");
}

#[test]
fn an_index_annotation_asks_for_those_devices() {
    let container = json!({"name": "main", "resources": {"claims": [{"name": "nic"}]}});
    let pod = json!({"spec": {"containers": [container], "resourceClaims": [{"name": "nic"}]}});
    let admitted =
        admit_in(&usual(), DYNAMIC, annotated(pod, "nvidia.com/devices", "3, 1")).unwrap();
    let claim = admitted.claim(1).to_string();
    assert!(claim.contains(".index in [1,3]") && claim.contains("distinctAttribute"), "{claim}");
    assert_eq!(outcome(Ok(admitted)), "charge=81920");
}

#[test]
fn a_forged_description_gains_nothing() {
    let pod = admit_in(&usual(), DYNAMIC, asking("nvidia.com/gpumem=9000")).unwrap().pod;
    let forged = |from, to| {
        let pod = serde_json::from_str(&pod.to_string().replace(from, to)).unwrap();
        outcome(admit_in(&usual(), DYNAMIC, pod))
    };
    assert!(forged("9000Mi", "1Mi").contains("whose name is reserved"));
    assert_eq!(forged("\"9000\"", "\"1\""), "1xmemory=9000Mi charge=9000");
    assert!(
        forged("\"claims\":[{\"name\":\"shardgate-0\"}]", "\"claims\":[]")
            .contains("must use all of the claim")
    );
}

#[test]
fn a_hand_written_template_is_copied_or_refused() {
    type Edit = fn(&mut Value);
    let admit = |request: Value, edit: Edit| {
        let mut exactly = json!({"deviceClassName": "gpu.shardgate.dev", "allocationMode": "ExactCount", "count": 1,
            "capacity": {"requests": {"memory": "3G"}}});
        json_patch::merge(&mut exactly, &request);
        let templates =
            [("own".to_owned(), json!({"requests": [{"name": "r", "exactly": exactly}]}))];
        let container = json!({"name": "main", "resources": {"claims": [{"name": "gpu"}]},
            "env": [{"name": "CUDA_DEVICE_MEMORY_LIMIT", "value": "9g"}]});
        let claims = json!([{"name": "gpu", "resourceClaimTemplateName": "own"}]);
        let mut spec = json!({"containers": [container], "resourceClaims": claims});
        edit(&mut spec);
        admit_naming(
            &templates.into(),
            &node(&[], &["nvidia"], &[16384]),
            DYNAMIC,
            json!({"spec": spec}),
        )
    };
    let admitted = admit(json!({}), |_| {}).unwrap();
    assert_eq!(admitted.env(0, "CUDA"), "");
    assert_eq!(outcome(Ok(admitted)), "1xmemory=3G charge=2862");
    assert_eq!(
        admit(json!({"deviceClassName": "other"}), |_| {}).unwrap().env(0, "CUDA"),
        "CUDA_DEVICE_MEMORY_LIMIT=9g"
    );

    let twin = |spec: &mut Value| {
        spec["containers"] = json!([spec["containers"][0], spec["containers"][0]])
    };
    let cases: [(Value, Edit, &str); 7] = [
        (json!({"count": 2}), |_| {}, "one request for each"),
        (json!({"allocationMode": "All", "count": null}), |_| {}, "one request for each"),
        (json!({"adminAccess": true}), |_| {}, "adminAccess"),
        (
            json!({"capacity": {"requests": {"gpu.shardgate.dev/memory": "9Gi"}}}),
            |_| {},
            "write memory or cores",
        ),
        (json!({}), twin, "give each a claim of its own"),
        (
            json!({}),
            |it| it["containers"][0]["resources"]["claims"][0]["request"] = json!("r"),
            "without `request`",
        ),
        (
            json!({}),
            |it| it["containers"][0]["resources"]["limits"] = json!({"nvidia.com/gpu.shared": 1}),
            "more than one way",
        ),
    ];
    for (request, edit, words) in cases {
        let said = outcome(admit(request, edit));
        assert!(said.contains(words), "{words}: {said}");
    }
}

#[test]
fn a_claims_holder_gets_no_device_if_its_cdi_names_are_dropped() {
    let admitted = admit_in(&usual(), DYNAMIC, asking("nvidia.com/gpumem=3000")).unwrap();
    assert_eq!(admitted.env(0, "NVIDIA_VISIBLE"), "NVIDIA_VISIBLE_DEVICES=void");
}
