//! A story must not be troubled by the one that had its control plane before.

use serde_json::Value;
use shardgate_tests::{Cluster, Setup};

const PODS: &str = "/api/v1/namespaces/default/pods";

#[test]
#[ignore = "needs a cluster"]
fn a_watch_that_breaks_during_a_reset_misses_no_deletion() {
    let cluster = Cluster::for_story(Setup { nodes: 0, ..Setup::DEFAULT });
    cluster.run_on_control_plane("for name in a b c; do kubectl run $name --image=none; done");
    let list = cluster.run_on_control_plane(&format!("kubectl get --raw {PODS}"));
    cluster.reset();

    let deleted = deleted_since(&cluster, &serde_json::from_str(&list).unwrap());
    assert_eq!(deleted.len(), 3);
    assert_eq!(deleted_since(&cluster, &deleted[0]), deleted[1..]);
}

/// The pods that a watch reports as deleted, when it resumes after having seen `last`.
fn deleted_since(cluster: &Cluster, last: &Value) -> Vec<Value> {
    let version = last["metadata"]["resourceVersion"].as_str().unwrap();
    let watch = format!("{PODS}?watch=true&timeoutSeconds=3&resourceVersion={version}");
    let lines = cluster.run_on_control_plane(&format!("kubectl get --raw '{watch}'"));
    let events = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let deletions = events.filter(|event| event["type"] == "DELETED");
    Vec::from_iter(deletions.map(|mut event| event["object"].take()))
}
