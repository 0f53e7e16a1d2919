//! A request means the same by whichever names it comes, and whatever else is configured.

use super::claims::{DYNAMIC, MIXED, annotated, node, outcome, usual};
use super::*;
use crate::quota::{self, Fate};

const REPLICAS: &str = "devices: [{match: {index: 0}, mode: dynamic}, {resource: nvidia.com/gpu}]";

fn hami_with(rewrite: &str, mode: &str) -> String {
    format!(
        "{{admission: {{dialects: [hami], rewrite: {{{rewrite}}}}}, devices: [{{mode: {mode}}}]}}"
    )
}

#[test]
fn asking_for_all_of_a_device_never_gets_a_replica() {
    let rewrite = "nvidia.com/gpu: nvidia.com/gpu.shared";
    let by_rule = |rules: &str| format!("admission: {{dialects: [hami]}}\n{rules}");
    let all = "nvidia.com/gpu=1 nvidia.com/gpucores=100";
    let cases = [
        (hami_with(rewrite, "dynamic"), "nvidia.com/gpu=1 nvidia.com/gpucores=99", "1xcores=99"),
        (hami_with(rewrite, "dynamic"), all, "1x"),
        (hami_with(rewrite, "dynamic"), "nvidia.com/gpu=1", "gpu.shared=1"),
        (by_rule(REPLICAS), all, "1x"),
        (
            hami_with(rewrite, "shared"),
            all,
            "is not a whole one; ask for less, or for nvidia.com/gpu alone",
        ),
        (by_rule("devices: [{resource: nvidia.com/gpu}]"), all, "nvidia.com/gpu alone"),
    ];
    for (config, limits, expected) in cases {
        let cluster = node(&["nvidia.com/gpu"], &["nvidia"], &[16384]);
        let said = outcome(admit_in(&cluster, &config, asking(limits)));
        assert!(said.ends_with(expected), "{config} {limits}: {said}");
    }
}

#[test]
fn a_replica_never_becomes_a_whole_device() {
    let picking = annotated(asking("nvidia.com/gpu=1"), "shardgate.dev/models", "A100");
    let mut beside_a_claim = asking("nvidia.com/gpu=1");
    beside_a_claim["spec"]["initContainers"] =
        asking(".sliced=1 .sliced.memory-mib=1")["spec"]["containers"].take();
    for cluster in [node(&["nvidia.com/gpu"], &["nvidia"], &[16384]), usual()] {
        for pod in [&picking, &beside_a_claim] {
            let admitted = admit_in(&cluster, REPLICAS, pod.clone()).unwrap();
            assert_eq!(admitted.container(0)["resources"].get("claims"), None);
            assert_eq!(admitted.container(0)["resources"]["limits"]["nvidia.com/gpu"], "1");
        }
        admit_in(&cluster, REPLICAS, picking.clone()).unwrap().warns(&["models does not pick"]);
    }
}

#[test]
fn volcanos_names_can_be_rewritten_to_hamis() {
    let rewrite =
        "volcano.sh/vgpu-number: nvidia.com/gpu, volcano.sh/vgpu-memory: nvidia.com/gpumem";
    let said = |memory: &str| {
        let pod = asking(&format!("volcano.sh/vgpu-number=2 volcano.sh/vgpu-memory={memory}"));
        outcome(admit_in(&usual(), &hami_with(rewrite, "dynamic"), pod))
    };
    assert_eq!(said("3000"), "2xmemory=3000Mi");
    assert!(said("4Gi").contains("for \"volcano.sh/vgpu-memory\""), "in the author's spelling");
}

#[test]
fn only_hamis_own_scheduler_keeps_a_request_from_becoming_a_claim() {
    for (scheduler, is_hamis) in
        [("hami-scheduler", true), ("prod-hami-scheduler", true), ("hamilton-scheduler", false)]
    {
        let mut pod = asking("nvidia.com/gpumem=3000");
        pod["spec"]["schedulerName"] = json!(scheduler);
        let said = outcome(admit_in(&usual(), DYNAMIC, pod));
        assert_eq!(said == "gpumem=3000", is_hamis, "{scheduler}: {said}");
    }
}

#[test]
fn a_quota_is_judged_by_the_route_of_its_name() {
    let offering = node(&["nvidia.com/gpu"], &["nvidia"], &[16384]);
    let whole = hami_with("", "whole");
    let volcano = hami_with("volcano.sh/vgpu-memory: nvidia.com/gpumem", "dynamic");
    let cases = [
        (DYNAMIC, &usual(), "nvidia.com/gpu", Some(Fate::Kept)),
        (DYNAMIC, &usual(), "nvidia.com/gpucores", Some(Fate::Claim)),
        (DYNAMIC, &usual(), "nvidia.com/gpu.sliced", Some(Fate::Claim)),
        (DYNAMIC, &usual(), "nvidia.com/gpu.shared", Some(Fate::Kept)),
        (DYNAMIC, &usual(), "example.com/nic", None),
        (MIXED, &offering, "nvidia.com/gpu", Some(Fate::Kept)),
        (MIXED, &listing(Vec::new()), "nvidia.com/gpu.sliced.cores-percentage", Some(Fate::Size)),
        (REPLICAS, &offering, "nvidia.com/gpu", Some(Fate::Kept)),
        (&whole, &offering, "huawei.com/Ascend910B3", Some(Fate::Renamed("huawei.com/npu".into()))),
        (&volcano, &usual(), "volcano.sh/vgpu-memory", Some(Fate::Claim)),
    ];
    for (config, cluster, name, fate) in cases {
        let config = Config::parse(config.as_bytes()).unwrap();
        assert_eq!(quota::fate(&config, cluster, Namespace::named("a"), name), fate, "{name}");
    }
}

#[test]
fn a_chip_that_is_turned_off_picks_nothing() {
    let off = "huawei.com/Ascend310P=0 huawei.com/Ascend310P-memory=9";
    let pod = asking(&format!("{off} huawei.com/Ascend910B3=1 huawei.com/Ascend910B3-memory=9"));
    let stored = admit_in(&usual(), DYNAMIC, pod).unwrap().pod;
    let claims = stored["metadata"]["annotations"]["shardgate.dev/claims"].to_string();
    assert!(claims.contains("910b3") && !claims.contains("310p"), "{claims}");
}
