//! No create fails while the webhook and its certificates are replaced.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::json;
use shardgate_tests::{Cluster, Setup, assert_says, await_true};

use super::{OURS, SHARED, dry_run, installed, pod, simulated};

/// Runs `disturb` under a stream of creates, none of which may fail or go unpatched.
fn under_load(cluster: &Cluster, disturb: impl FnOnce() + Send) {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let stream = scope.spawn(|| {
            let mut outcomes = Vec::new();
            while !done.load(Ordering::Relaxed) {
                let stored = dry_run(cluster, &pod("p", json!({SHARED: 1})));
                outcomes.push(stored.map(|mut pod| pod["spec"]["runtimeClassName"].take()));
            }
            outcomes
        });
        let disturbed = scope.spawn(disturb).join();
        done.store(true, Ordering::Relaxed);
        let outcomes = stream.join().unwrap();
        println!("{} creates", outcomes.len());
        assert_eq!(outcomes.iter().find(|it| **it != Ok(json!("nvidia"))), None);
        assert!(disturbed.is_ok() && outcomes.len() > 10);
    });
}

fn replace_replicas(cluster: &Cluster) {
    cluster.run(&format!("{OURS} rollout restart deployment/shardgate-webhook"));
    cluster.run(&format!("{OURS} rollout status deployment/shardgate-webhook --timeout=60s"));
    let replicas = format!("{OURS} get pods -l app.kubernetes.io/component=webhook -o name");
    await_true("the old replicas to end", || cluster.run(&replicas).lines().count() == 2);
}

#[test]
#[ignore = "needs a cluster"]
fn creates_survive_a_rolling_update_and_both_rotations() {
    let mut values = simulated();
    values["webhook"] = json!({"extraArgs": ["--cert-lifetime=15s", "--ca-lifetime=60s"]});
    let cluster = installed(&values);
    let secret = || cluster.get("-n shardgate-system secret shardgate-webhook-tls")["data"].take();
    let first = secret();
    under_load(&cluster, || {
        await_true("a new leaf", || secret()["tls.crt"] != first["tls.crt"]);
        replace_replicas(&cluster);
        await_true("a new CA", || secret()["ca.crt"] != first["ca.crt"]);
        assert_eq!(secret()["previous-ca.crt"], first["ca.crt"]);
        // Only new connections show whether the new CA is trusted.
        replace_replicas(&cluster);
        await_true("the old CA to expire", || secret().get("previous-ca.crt").is_none());
    });
}

#[test]
#[ignore = "needs a cluster"]
fn the_manifests_settle_and_the_pod_is_restricted() {
    let cluster = Cluster::for_story(Setup::DEFAULT);
    cluster.simulate_cards();
    cluster.run("kubectl apply -f manifests/shardgate.yaml");
    cluster.await_shardgate();
    assert_eq!(cluster.run("manifests/render | kubectl diff -f -"), "");
    under_load(&cluster, || {
        cluster.run("manifests/render | kubectl apply -f -");
        replace_replicas(&cluster);
    });

    cluster.run("kubectl label namespace default pod-security.kubernetes.io/enforce=restricted");
    let mut template =
        cluster.get("-n shardgate-system deployment shardgate-webhook")["spec"]["template"].take();
    template["spec"].as_object_mut().unwrap().retain(|key, _| !key.starts_with("serviceAccount"));
    json_patch::merge(
        &mut template,
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "copy"}}),
    );
    await_true("the level to apply", || dry_run(&cluster, &pod("plain", json!({}))).is_err());
    dry_run(&cluster, &template).unwrap();

    let rendered =
        cluster.run("helm template s manifests/chart -n ours --set webhook.tls.certManager=true");
    assert_says(
        &rendered,
        &[
            "inject-ca-from: ours/shardgate-webhook",
            "secret: {secretName: \"shardgate-webhook-issued\"}",
        ],
    );
    assert!(!rendered.contains("resources: [secrets]"));
}
