//! One tenant, or one fault, does not stop the others.

mod floods;
mod leaving;
mod outages;
mod remedies;
mod soak;
mod stuck;

use serde_json::{Value, json};
use shardgate_tests::Cluster;

use crate::OURS;

fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)})
}

fn deployment(name: &str, mut pod: Value) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": pod["spec"].take()});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec})
}

fn count(cluster: &Cluster, objects: &str) -> usize {
    cluster.run(&format!("kubectl get {objects} --no-headers --ignore-not-found")).lines().count()
}

#[track_caller]
fn assert_no_restarts(cluster: &Cluster) {
    let counts = cluster.run(&format!("{OURS} get pods -o jsonpath='{{..restartCount}}'"));
    assert!(counts.split(' ').all(|count| count == "0"), "{counts}");
}
