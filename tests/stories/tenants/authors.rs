//! What the people who write pods can find out.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, assert_says, await_true};

use crate::guards::in_namespace;
use crate::{SHARED, pod};

const WHOLE: &str = "nvidia.com/gpu";

fn deployment(name: &str, replicas: u32, spec: &Value) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let spec =
        json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec})
}

pub(super) fn a_deployments_author_learns_of_a_dropped_privilege(cluster: &Cluster) {
    let mut spec = pod("", json!({SHARED: 1}))["spec"].take();
    spec["containers"][0]["securityContext"] = json!({"privileged": true});
    cluster.create(&in_namespace("team", deployment("web", 3, &spec))).unwrap();
    let ready = "kubectl -n team rollout status deployment/web --timeout=60s";
    cluster.run(&format!("{ready}; kubectl -n team rollout restart deployment/web; {ready}"));
    // Six pods of two ReplicaSets have passed through two replicas of the webhook.
    let described = cluster.run("kubectl -n team describe deployment web");
    assert_eq!(described.matches("removed `privileged`").count(), 1, "{described}");
    assert_says(&cluster.run("kubectl -n team describe pods"), &["removed `privileged`"]);
    cluster.run("kubectl -n team delete deployment web");
}

pub(super) fn a_viewer_learns_why_a_pod_waits(cluster: &Cluster) {
    cluster.run(
        "kubectl -n team create serviceaccount viewer
         for ns in team budget; do kubectl -n $ns create rolebinding viewer --clusterrole=view --serviceaccount=team:viewer; done
         cp $KUBECONFIG /run/viewer.conf
         kubectl --kubeconfig /run/viewer.conf config set-credentials admin --token=$(kubectl -n team create token viewer)",
    );
    let explain = |namespace: &str, pod: &str, words: &[&str]| {
        let command = format!(
            "kubectl shardgate --kubeconfig /run/viewer.conf -n {namespace} explain pod/{pod}"
        );
        let mut said = String::new();
        await_true(&format!("{pod}: {words:?}"), || {
            said = cluster.try_run(&command, "").unwrap_or_else(|it| it);
            println!("{said}\n");
            words.iter().all(|word| said.contains(word))
        });
        said
    };
    cluster.create(&pod("neighbour", json!({WHOLE: 1}))).unwrap();
    cluster.await_running("neighbour");
    for (name, resource, count) in [("runs", SHARED, 1), ("large", WHOLE, 2), ("late", WHOLE, 1)] {
        cluster.create(&in_namespace("team", pod(name, json!({resource: count})))).unwrap();
    }
    let spec = pod("", json!({SHARED: 1}))["spec"].take();
    cluster.create(&in_namespace("budget", deployment("over", 1, &spec))).unwrap();

    explain(
        "team",
        "runs",
        &["Running on node-1", "holds    nvidia/1 (Simulated, GPU-sim-1)", "spec.runtimeClassName"],
    );
    explain(
        "team",
        "large",
        &["needs 2 of nvidia.com/gpu", "has more than 1", "ask for 1 or fewer"],
    );
    let late = explain("team", "late", &["1 Insufficient nvidia.com/gpu", "wait for other pods"]);
    assert!(!late.contains("neighbour"), "{late}");
    explain("budget", "over", &["was not created", "exceeded quota", "8192 of 8192"]);
    explain("default", "neighbour", &["forbidden"]);
}
