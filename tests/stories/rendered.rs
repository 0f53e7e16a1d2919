//! The chart as `helm template | kubectl apply` installs it. Other tests run these stories.

use serde_json::Value;
use shardgate_tests::{Cluster, Setup, await_true};

use super::OURS;

/// Starts a cluster, and installs the chart there without a release.
pub(super) fn apply_with_kubectl(values: &Value) -> Cluster {
    let cluster = Cluster::for_story(Setup::DEFAULT);
    cluster.simulate_cards();
    cluster.run("kubectl create namespace shardgate-system");
    apply(&cluster, values, "");
    assert_eq!(hooks(&cluster, "serviceaccounts,roles,clusterroles,jobs,pods"), "");
    cluster
}

/// Returns what kubectl printed.
pub(super) fn apply(cluster: &Cluster, values: &Value, flags: &str) -> String {
    let helm = format!("helm template shardgate manifests/chart -n shardgate-system -f - {flags}");
    let said = cluster.try_run(&format!("{helm} | kubectl apply -f -"), &values.to_string());
    cluster.await_shardgate();
    said.unwrap()
}

/// With `--dry-run=server`, the chart cannot tell that Helm will not run its hooks.
pub(super) fn applied_hooks_remove_themselves(cluster: &Cluster, values: &Value) {
    let plugin = || {
        cluster.run(&format!("{OURS} get daemonset shardgate-plugin -o jsonpath={{.metadata.uid}}"))
    };
    let before = plugin();
    let said = apply(cluster, values, "--dry-run=server --take-ownership");
    for hook in ["job.batch/shardgate-pre-uninstall", "pod/shardgate-smoke-test"] {
        assert!(said.contains(&format!("{hook} created")), "{said}");
    }
    await_true("the hooks and their permissions to go", || {
        hooks(cluster, "rolebindings,clusterrolebindings,jobs,pods").is_empty()
    });
    assert_eq!(plugin(), before);
}

fn hooks(cluster: &Cluster, kinds: &str) -> String {
    let all = cluster.run(&format!("kubectl get {kinds} -A -o name"));
    let is_hook = |name: &&str| name.contains("pre-uninstall") || name.contains("smoke-test");
    Vec::from_iter(all.lines().filter(is_hook)).join(" ")
}
