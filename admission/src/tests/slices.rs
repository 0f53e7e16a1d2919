use super::*;

const CONFIG: &str = "
admission: {gracePeriod: {default: 10, max: 30}, visibilityGuard: none}
slices:
  quarter: {memory: 25%, cores: 25%}
  half: {memory: 50%, cores: 50%}
  lean: {memory: 50%, cores: 20%}
  also-lean: {memory: 50%, cores: 20%}
  small: {memory: 4Gi, cores: 10%}
  unused: {memory: 10%}
devices:
  - {match: {vendor: nvidia, index: 0}, mode: sliced, slices: [half, quarter, small]}
  - {match: {vendor: nvidia, index: 1}, mode: sliced, slices: [lean, also-lean]}
  - {match: {vendor: ascend}, mode: partitioned, partitions: [vir02]}
";

#[test]
fn a_need_becomes_the_smallest_size_that_covers_it() {
    let cases = [
        (".sliced.memory-percentage=25", "quarter", false),
        (".sliced.memory-percentage=5", "quarter", true),
        (".sliced.memory-percentage=25 .sliced.cores-percentage=30", "half", true),
        (".sliced.memory-percentage=50", "also-lean", false),
        (
            ".sliced.memory-percentage=50 .sliced.cores-percentage=50 .sliced.units=800k",
            "half",
            false,
        ),
        (".sliced.memory-mib=4Ki", "small", false),
        (".sliced.memory-mib=1k", "small", true),
    ];
    for (need, size, rounded) in cases {
        let admitted = admit(CONFIG, asking(&format!("cpu=1 .sliced=1 {need}")));
        let expected = asking(&format!("cpu=1 .sliced.{size}=1"));
        assert_eq!(admitted.pod["spec"]["containers"], expected["spec"]["containers"], "{need}");
        assert_eq!(admitted.warnings.contains("rounded up"), rounded, "{need}");
    }
}

#[test]
fn the_need_is_recorded_beside_other_annotations() {
    let mut pod = asking(".sliced=1 .sliced.memory-mib=1k");
    pod["spec"]["terminationGracePeriodSeconds"] = json!(99);
    pod["spec"]["containers"][0]["resources"]["requests"] = json!(null);
    let need =
        json!({"main": {"nvidia.com/gpu.sliced": 1, "nvidia.com/gpu.sliced.memory-mib": 1000}});
    let annotations = &admit(CONFIG, pod).pod["metadata"]["annotations"];
    assert_eq!(annotations[GRACE], "30");
    assert_eq!(annotations["shardgate.dev/requested-slices"], need.to_string());
}

#[test]
fn only_what_no_node_offers_is_dropped() {
    let cases = [
        (".partitioned=1 .partitioned.mig-1g.20gb=1", ".partitioned.mig-1g.20gb=1"),
        (
            "huawei.com/npu.partitioned=1 huawei.com/npu.partitioned.vir02=1",
            "huawei.com/npu.partitioned.vir02=1",
        ),
        (".sliced.half=1 amd.com/gpu=1", ".sliced.half=1 amd.com/gpu=1"),
        ("nvidia.com/gpu0=1 nvidia.com/gpu1=1", "nvidia.com/gpu0=1 nvidia.com/gpu1=1"),
        ("nvidia.com/mig-1g.5gb=2", "nvidia.com/mig-1g.5gb=2"),
        ("amd.com/gpu=1 amd.com/gpu.sliced=7", "amd.com/gpu=1 amd.com/gpu.sliced=7"),
    ];
    for (asked, kept) in cases {
        assert_eq!(
            admit(CONFIG, asking(asked)).container(0)["resources"],
            asking(kept)["spec"]["containers"][0]["resources"]
        );
    }
}

#[test]
fn refuses_with_what_is_on_offer() {
    let cases = [
        (".sliced=1 .sliced.memory-percentage=51", "no size covers"),
        (".sliced=1 .sliced.memory-mib=4097", "no size covers"),
        (".sliced=1 .sliced.memory-percentage=101", "from 1 to 100"),
        (".sliced=1 .sliced.memory-percentage=0", "from 1 to 100"),
        (".sliced=1 .sliced.memory-percentage=10 .sliced.cores-percentage=101", "from 1 to 100"),
        (".sliced=1 .sliced.memory-mib=1Ti", "from 1 to"),
        (".sliced=1", "must name a size"),
        (".sliced.memory-mib=1", "must name a size"),
        (".sliced=1 .sliced.memory-mib=1 .sliced.memory-percentage=1", "either"),
        (".sliced=2 .sliced.memory-mib=1", "exactly one"),
        (".sliced.half=2", "exactly one"),
        (".sliced.half=1 .sliced.quarter=1", "exactly one"),
        (".sliced.half=1 .sliced.memory-mib=1", "exactly one"),
        (".partitioned.mig-1g.5gb=2", "exactly one"),
        (".sliced.unused=1", "no rule offers"),
        (".partitioned=1", "names no profile"),
        (".sliced.half=1 .shared=1", "mixes shared and sliced"),
        ("nvidia.com/gpu=1 .shared=1", "mixes whole and shared"),
    ];
    for (asked, problem) in cases {
        let message = refusal(CONFIG, asking(asked));
        let on_offer = "nvidia.com/gpu.sliced.small (4096 MiB memory, 10% cores)";
        assert!(message.contains(problem) && message.contains(on_offer), "{asked}: {message}");
    }
    for amount in ["-1", "500m"] {
        let message = refusal(CONFIG, asking(&format!(".sliced=1 .sliced.memory-mib={amount}")));
        assert!(message.contains("needs a whole number"), "{message}");
    }
    let message = refusal(CONFIG, asking("huawei.com/npu.partitioned.vir04=1"));
    assert!(message.ends_with("On offer: huawei.com/npu.partitioned.vir02"), "{message}");
}

#[test]
fn a_slice_cannot_set_its_own_quota() {
    let names = [
        "CUDA_DEVICE_MEMORY_LIMIT_0",
        "KEEP",
        "CUDA_DEVICE_SM_LIMIT",
        "CUDA_DEVICE_SM_LIMIT",
        "HSA_CU_MASK",
    ];
    let env = |names: &[&str]| {
        Value::from_iter(names.iter().map(|name| json!({"name": name, "valueFrom": {}})))
    };
    for (asked, kept) in [(".sliced.half=1", &["KEEP", "HSA_CU_MASK"][..]), (".shared=1", &names)] {
        let mut pod = asking(asked);
        pod["spec"]["containers"][0]["env"] = env(&names);
        assert_eq!(admit(CONFIG, pod).pod["spec"]["containers"][0]["env"], env(kept));
    }
}

#[test]
fn vnpu_pods_go_to_the_configured_scheduler_unless_they_name_one() {
    const SCHEDULED: &str = "devices: [{mode: scheduled, scheduler: {name: vc}}]";
    let cases = [
        (SCHEDULED, "huawei.com/vnpu-number=1", "default-scheduler", "vc"),
        (SCHEDULED, "huawei.com/vnpu-number=1", "mine", "mine"),
        (SCHEDULED, "huawei.com/npu=1", "default-scheduler", "default-scheduler"),
        ("", "huawei.com/vnpu-number=1", "default-scheduler", "default-scheduler"),
    ];
    for (config, asked, named, expected) in cases {
        let mut pod = asking(asked);
        pod["spec"]["schedulerName"] = json!(named);
        assert_eq!(admit(config, pod).pod["spec"]["schedulerName"], expected);
    }
    let early = json!({"spec": {"initContainers": [container("huawei.com/vnpu-number", "1")]}});
    assert!(refusal(SCHEDULED, early).contains("only to ordinary containers"));
}
