//! Measures the servers' memory as the chart runs them.

use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use shardgate_tests::{Cluster, await_true};

use crate::report::{IDLE_MIB, Target, heading, mib, resident, row};
use crate::{api, nodes, on_node, plugin};

const OURS: &str = "kubectl -n shardgate-system";
const SETTLE: Duration = Duration::from_secs(5);

pub(crate) fn as_installed(cluster: &Cluster) {
    heading("Resident memory as the chart installs them");
    cluster.run("kubectl delete mutatingwebhookconfigurations,mutatingadmissionpolicies --all");
    cluster.node(1).add_device_nodes(&plugin::device_nodes());
    let only_here = json!({"kubernetes.io/hostname": "node-1"});
    let plugin = json!({"inventory": plugin::inventory(), "nodeSelector": only_here});
    cluster.install(&json!({"plugin": plugin, "webhook": {"replicas": 1}}).to_string());
    sleep(SETTLE);
    let webhook = || cluster.usage("shardgate-webhook serve");
    resident(
        "The plugin, watching its Node and pods",
        cluster.usage("shardgate-plugin serve"),
        IDLE_MIB,
    );
    let all = cluster.node(1).usages("shardgate-plugin");
    let [supervisor, _, spare] = all[..] else { panic!("not three processes: {all:?}") };
    let added = mib(supervisor.anonymous_kib + spare.anonymous_kib);
    row("  and its spare and supervisor, which share its code", added, "MiB", Target::None);
    resident("The webhook, with its own certificates", webhook(), IDLE_MIB);

    // Otherwise the controllers would spend both cores on Nodes that never report.
    cluster.run_on_control_plane("pkill -STOP --full '^kube-controller-manager'");
    on_node(cluster, &format!("add-nodes {}", nodes::COUNT), "");
    let peak = |label: &str, news: &str| {
        await_news(cluster, news);
        row(label, mib(webhook().peak_kib), "MiB", Target::Under(48.0));
    };
    peak(&format!("The webhook's peak, as {} Nodes join", nodes::COUNT), "amd.com/gpu1");

    cluster.run("pkill --full '^shardgate-webhook serve'");
    let restarts = "{.items[0].status.containerStatuses[0].restartCount}";
    let restarts =
        format!("{OURS} get pods -l app.kubernetes.io/component=webhook -o jsonpath={restarts}");
    await_true("the webhook to start again", || cluster.run(&restarts) == "1");
    peak("  as it starts, and lists them", "amd.com/gpu2");

    cluster.restart("apiserver");
    peak("  as it lists them again, after an outage", "amd.com/gpu3");
}

/// Once the webhook knows of a resource that is new, it has read every Node.
fn await_news(cluster: &Cluster, resource: &str) {
    let offer = json!({"status": {"capacity": {resource: "1"}}});
    let offer = format!("kubectl patch node node-1 --subresource status -p '{offer}'");
    await_true("the API server", || cluster.try_run(&offer, "").is_ok());
    // Before its first list, it warns of nothing.
    await_true("a list", || warns_of(cluster, "amd.com/gpu99") == Some(true));
    await_true(resource, || warns_of(cluster, resource) == Some(false));
}

fn warns_of(cluster: &Cluster, resource: &str) -> Option<bool> {
    let pod = api::pod("p", &json!({resource: "1"}));
    let said = cluster.try_run("kubectl create --dry-run=server -f -", &pod.to_string());
    said.ok().map(|it| it.contains("no node offers"))
}
