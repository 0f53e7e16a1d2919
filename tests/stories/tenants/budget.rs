//! One quota on memory, across vendors and modes.

use serde_json::json;
use shardgate_tests::{Cluster, assert_says, await_true};

use crate::guards::in_namespace;
use crate::operator::await_words;
use crate::{OURS, SHARED, pod};

const COUNTER: &str = "shardgate.dev/gpu-memory-mib";

pub(super) fn a_quota_admits_exactly_its_memory(cluster: &Cluster) {
    cluster.run(&format!("kubectl -n budget create quota memory --hard=requests.{COUNTER}=8192"));
    await_true("the quota", || cluster.get("-n budget quota memory")["status"]["used"].is_object());
    let create = |name, limits| cluster.create(&in_namespace("budget", pod(name, limits)));
    // The author of the replica claims that it costs 1 MiB.
    let pods = [
        ("replica", json!({SHARED: 1, COUNTER: 1}), "4096"),
        ("slice", json!({"nvidia.com/gpu.sliced.small": 1}), "1024"),
        ("hami", json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 2000}), "2048"),
        ("amd", json!({"amd.com/gpu.shared": 1}), "1024"),
    ];
    for (name, limits, charge) in pods {
        create(name, limits).unwrap();
        let running = cluster.await_running(&format!("{name} -n budget"));
        assert_eq!(running["spec"]["containers"][0]["resources"]["limits"][COUNTER], charge);
    }
    let refusal = create("next", json!({"nvidia.com/gpu.sliced.small": 1})).unwrap_err();
    assert_says(&refusal, &["exceeded quota", "mib=1024", "mib=8192"]);
    create("plain", json!({})).unwrap();

    let idle = "requests.nvidia.com/gpu.sliced.memory-mib";
    cluster.run(&format!("kubectl -n team create quota idle --hard={idle}=4000"));
    await_words(cluster, "doctor", &["quotas (team/idle)", idle, "counts nothing", COUNTER]);
    cluster.run("kubectl -n team delete quota idle");
}

pub(super) fn the_counter_returns_and_is_all_that_the_webhook_may_change(cluster: &Cluster) {
    let patch = |flags: &str, status| {
        let patch = json!({"status": status});
        cluster.try_run(
            &format!("kubectl {flags} patch node node-1 --subresource=status -p '{patch}'"),
            "",
        )
    };
    // The kubelet does this when it finds that its node has been made again.
    patch("", json!({"capacity": {COUNTER: "0"}, "allocatable": {COUNTER: "0"}})).unwrap();
    await_true("the counter", || {
        cluster.get("node node-1")["status"]["allocatable"][COUNTER] != "0"
    });

    let token = cluster.run(&format!("{OURS} create token shardgate-webhook"));
    // kubectl reads the status first, which the webhook may not do.
    cluster.run(
        "kubectl create clusterrole read --verb=get --resource=nodes,nodes/status
         kubectl create clusterrolebinding read --clusterrole=read --serviceaccount=shardgate-system:shardgate-webhook",
    );
    for status in [
        json!({"capacity": {"cpu": "99"}}),
        json!({"allocatable": {SHARED: null}}),
        json!({"phase": "Running"}),
    ] {
        await_true("a refusal", || {
            patch(&format!("--token={token}"), status.clone())
                .is_err_and(|it| it.contains("may change only the amount"))
        });
    }
}
