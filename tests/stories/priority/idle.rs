//! `reclaimIdle`, with usage from a stand-in library that reports the pods' real process IDs.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Hardware, assert_says, await_true, yaml};

use super::{HALF, assert_waits, events, leaders_metrics, of_class, on, run_all, with_classes};
use crate::guards::{create_namespaces, in_namespace};
use crate::reservations::{self, DEVICE_MIB, VALUES, whole};
use crate::{OURS, slice};

#[test]
#[ignore = "needs a cluster"]
fn only_a_holder_that_is_known_to_be_idle_is_reclaimed_and_only_for_a_waiting_pod() {
    let cluster = &with_classes(reservations::cluster([1, 1, 1], VALUES));
    let mut values = yaml(VALUES);
    let consent = json!({"namespaces": ["notebooks"], "reclaimIdle": "30s"});
    values["config"]["admission"] = json!({"overrides": [consent]});
    it_is_refused_without_usage(cluster, &values);
    // Its library never answers a question about processes.
    cluster.node(3).install_cards("nvidia", &format!("30 a0 30 {DEVICE_MIB} stuck\n"));
    values["plugin"] = json!({"usage": true});
    cluster.install(&values.to_string());

    create_namespaces(cluster, &["notebooks"]);
    let notebook = |node, pod| in_namespace("notebooks", of_class("production", on(node, pod)));
    let mut busy = notebook("node-1", slice("busy", HALF));
    busy["spec"]["containers"][0]["image"] = json!("debian:13-slim");
    busy["spec"]["containers"][0]["command"] = json!(["sleep", "7777"]);
    // What a tenant writes counts for nothing.
    busy["metadata"]["annotations"] = json!({"shardgate.dev/idle": "99h"});
    let idle = [notebook("node-1", slice("idle", HALF)), notebook("node-2", whole("idle-whole"))];
    run_all(
        cluster,
        idle.into_iter().chain([busy, notebook("node-3", slice("unknown", DEVICE_MIB))]),
    );
    let processes = format!("{}.processes", Hardware::of("nvidia").library.0);
    cluster
        .node(1)
        .run(&format!("echo 0 $(pgrep --full --exact 'sleep 7777') 1000 50 >{processes}"));

    let idle_seconds = || {
        let rows =
            yaml(&cluster.try_run("kubectl shardgate top -A -o json", "").unwrap_or_default());
        let row = rows.as_array()?.iter().find(|row| row["pod"] == "idle")?;
        row["idleSeconds"].as_u64()
    };
    await_true("the limit to pass", || idle_seconds() > Some(40));
    let warned = events(cluster, "Idle");
    for name in ["idle", "idle-whole"] {
        assert!(warned.iter().any(|(pod, said)| pod == name && said.contains("Once that is 30s")));
    }
    assert!(warned.iter().all(|(pod, _)| pod != "unknown"));
    assert_eq!(events(cluster, "Reclaimed"), [], "nobody waits");

    let before = idle_seconds();
    cluster.run(&format!("{OURS} rollout restart daemonset/shardgate-plugin"));
    cluster.await_shardgate();
    await_true("a figure", || idle_seconds().is_some());
    assert!(idle_seconds() > before, "an upgrade of the plugin has reset the idle time");

    assert_waits(cluster, &of_class("polite", slice("polite", HALF)), "`preemptionPolicy: Never`");
    cluster.run("kubectl delete pod polite");
    run_all(cluster, [on("node-1", slice("batch", HALF)), whole("batch-whole")]);
    assert_waits(cluster, &slice("more", HALF), "");
    assert_says(&leaders_metrics(cluster), &["_reclaims_total 2\n", "_waiting_slices 1\n"]);
    let mut reclaimed = events(cluster, "Reclaimed");
    reclaimed.sort();
    assert_eq!(Vec::from_iter(reclaimed.iter().map(|it| &it.0)), ["idle", "idle-whole"]);
    assert_says(&reclaimed[0].1, &["a pod of another namespace", "left its devices idle"]);
    assert_eq!(cluster.run("kubectl -n notebooks get pods -o name"), "pod/busy\npod/unknown");
}

fn it_is_refused_without_usage(cluster: &Cluster, values: &Value) {
    let helm = "helm upgrade shardgate manifests/chart -n shardgate-system -f -";
    assert_says(&cluster.try_run(helm, &values.to_string()).unwrap_err(), &["set plugin.usage"]);
    let edit = json!({"data": {"config.yaml": values["config"].to_string()}});
    let patch = format!("{OURS} patch configmap shardgate --patch-file /dev/stdin");
    assert_says(&cluster.try_run(&patch, &edit.to_string()).unwrap_err(), &["`plugin.usage`"]);
}
