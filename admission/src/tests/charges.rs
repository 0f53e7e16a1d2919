use shardgate_core::resource::MEMORY_COUNTER;

use super::*;

const CONFIG: &str = "
admission: {memoryQuota: true, dialects: [hami]}
slices: {half: {memory: 50%}, small: {memory: 3000Mi, cores: 10%}}
devices:
  - {match: {index: 0, vendor: nvidia}, mode: sliced, slices: [half, small]}
  - {match: {index: 1}, shards: 4}
  - {match: {vendor: ascend}, mode: scheduled}";

/// Each node has one NVIDIA device of this size, which it offers whole and in halves.
fn nodes(sizes: &[Option<u64>]) -> Cluster {
    let node = |(number, mib): (usize, &Option<u64>)| {
        let report = mib.map(|mib| {
            let shards = json!({"nvidia.com/gpu": mib, "nvidia.com/gpu.sliced.half": mib / 2});
            json!({"shardMib": shards, "deviceMib": {"nvidia": mib}}).to_string()
        });
        let annotations = report.map(|report| json!({"shardgate.dev/injection": report}));
        let offered = json!({"nvidia.com/gpu": "2", "nvidia.com/gpu.sliced.half": "2"});
        let metadata = json!({"name": number.to_string(), "annotations": annotations});
        serde_json::from_value(json!({"metadata": metadata, "status": {"allocatable": offered}}))
            .unwrap()
    };
    listing(sizes.iter().enumerate().map(node).collect())
}

fn charge(cluster: &Cluster, pod: Value) -> String {
    let resources = admit_in(cluster, CONFIG, pod).unwrap().container(0)["resources"].clone();
    assert_eq!(resources["limits"][MEMORY_COUNTER], resources["requests"][MEMORY_COUNTER]);
    resources["limits"][MEMORY_COUNTER].as_str().unwrap_or("nothing").to_owned()
}

#[test]
fn a_request_costs_the_most_that_it_could_get() {
    let (known, none) = (nodes(&[Some(16000), Some(40000)]), nodes(&[]));
    let cases = [
        (&known, "nvidia.com/gpu=2", "80000"),
        (&known, ".sliced.half=1", "20000"),
        (&known, ".sliced=1 .sliced.memory-mib=2500", "4000"),
        (&nodes(&[Some(16000)]), ".sliced.small=1", "3000"),
        (&known, ".shared=1", "10000"),
        (&known, "nvidia.com/gpu=1 amd.com/gpu=1", "121920"),
        (&nodes(&[Some(16000), None]), "nvidia.com/gpu=1", "81920"),
        (&none, ".sliced.half=1", "40960"),
        (&none, "nvidia.com/mig-1g.10gb=2", "20480"),
        (&none, "huawei.com/npu.partitioned.vir10_3c_32g=1", "32768"),
        (
            &none,
            "huawei.com/vnpu-number=1 huawei.com/vnpu-memory.1Gi=8 huawei.com/vnpu-cores=9",
            "8192",
        ),
        (
            &none,
            "huawei.com/vnpu-number=1 huawei.com/vnpu-memory.1Gi=1 huawei.com/vnpu-cores=50",
            "40960",
        ),
        (&none, "huawei.com/vnpu-number=2 huawei.com/vnpu-memory.1Gi=1", "163840"),
        (&none, "example.com/fpga=1", "nothing"),
    ];
    for (cluster, limits, expected) in cases {
        assert_eq!(charge(cluster, asking(limits)), expected, "{limits}");
    }
}

#[test]
fn an_init_container_is_free_only_if_its_shard_is_reused() {
    for (init, expected) in [(".sliced.small=1", "8192"), (".sliced.half=1", "49152")] {
        let mut pod = asking(".sliced.small=1");
        pod["spec"]["initContainers"] = asking(init)["spec"]["containers"].take();
        assert_eq!(charge(&nodes(&[]), pod), expected);
    }
}

#[test]
fn a_tenant_cannot_choose_the_charge() {
    for own in ["0", "1", "-5", "999999", "junk"] {
        let pod = asking(&format!(".sliced.small=1 {MEMORY_COUNTER}={own}"));
        assert_eq!(charge(&nodes(&[]), pod), "8192");
    }
    let mut picker = asking("cpu=1");
    picker["metadata"] = json!({"annotations": {"nvidia.com/devices": "0,1"}});
    let config = "admission: {memoryQuota: true, deviceSelection: env}";
    let admitted = admit_in(&nodes(&[Some(16000)]), config, picker).unwrap();
    assert_eq!(admitted.container(0)["resources"]["limits"][MEMORY_COUNTER], "32000");
}

#[test]
fn hamis_names_become_a_slice_or_draw_a_warning_that_names_the_setting() {
    let limits = |limits| admit(CONFIG, asking(limits)).container(0)["resources"]["limits"].clone();
    let small = json!({"nvidia.com/gpu.sliced.small": "1", MEMORY_COUNTER: "8192"});
    assert_eq!(limits("nvidia.com/gpu=1 nvidia.com/gpumem=3000"), small);
    assert_eq!(
        limits("nvidia.com/gpumem=3000 nvidia.com/gpucores=0")["nvidia.com/gpu.sliced.small"],
        "1"
    );
    assert_eq!(limits("nvidia.com/gpumem=100 nvidia.com/gpumem-percentage=50"), small);
    assert_eq!(limits("nvidia.com/gpumem-percentage=40")["nvidia.com/gpu.sliced.half"], "1");

    let mut pod = asking("nvidia.com/gpu=1 nvidia.com/gpumem=3000");
    pod["metadata"] = json!({"annotations": {"nvidia.com/use-gputype": "A100"}});
    let warnings = admit("", pod.clone()).warnings;
    assert_eq!(warnings.matches("`admission.dialects").count(), 2, "{warnings}");
    pod["spec"]["schedulerName"] = json!("hami-scheduler");
    assert_eq!(admit("", pod).warnings, "");
}

#[test]
fn a_suggestion_is_on_offer_and_close_in_meaning() {
    let status = json!({
        "capacity": {"nvidia.com/gpu": "8", "nvidia.com/gpu.shared": "9", "nvidia.com/mig-2g.20gb": "1", "nvidia.com/gpu.partitioned.mig-1g.10gb": "1", "amd.com/gpu": "1"},
        "allocatable": {"nvidia.com/gpu": "0", "nvidia.com/gpu.shared": "9", "nvidia.com/mig-2g.20gb": "1", "nvidia.com/gpu.partitioned.mig-1g.10gb": "1", "amd.com/gpu": "1"},
    });
    let cluster = listing(vec![serde_json::from_value(json!({"status": status})).unwrap()]);
    for (limits, advice) in [
        ("nvidia.com/mig-1g.10gb=1", "on offer is nvidia.com/gpu.partitioned.mig-1g.10gb"),
        ("nvidia.com/mig-3g.40gb=1", "on offer is nvidia.com/mig-2g.20gb"),
        ("nvidia.com/gpu7=1", "on offer is nvidia.com/gpu.shared"),
        ("amd.com/gpu.shared=1", "on offer is amd.com/gpu"),
        ("amd.com/gpu=2", "ask for 1 or fewer, or spread the work over several pods"),
    ] {
        let admitted = admit_in(&cluster, "", asking(limits)).unwrap();
        let shortage =
            admitted.pod["metadata"]["annotations"]["shardgate.dev/shortage"].as_str().unwrap();
        assert!(shortage.ends_with(advice) && admitted.warnings.contains(shortage), "{shortage}");
    }
}
