//! What an operator sees: the kubectl plugin, metrics, Events and labels.

use serde_json::json;
use shardgate_tests::{Authority, Cluster, Rival, assert_says, await_true, yaml};

use super::{OURS, SHARED, installed, ops_ports, pod, rendered, simulated};

/// Waits until a command of ours prints all of `words`.
#[track_caller]
pub(super) fn await_words(cluster: &Cluster, command: &str, words: &[&str]) {
    await_true(&format!("{command}: {words:?}"), || {
        let said =
            cluster.try_run(&format!("kubectl shardgate {command}"), "").unwrap_or_else(|it| it);
        println!("{said}\n");
        words.iter().all(|word| said.contains(word))
    });
}

pub(super) fn metrics(cluster: &Cluster) -> String {
    cluster.run(&format!(
        "{OURS} exec -q daemonset/shardgate-plugin -- wget -qO- http://127.0.0.1:8081/metrics"
    ))
}

#[test]
#[ignore = "needs a cluster"]
fn holders_health_and_labels_follow_the_node() {
    let mut values = simulated();
    values["config"]["node"] = json!({"labels": true, "quietPeriod": "1s"});
    values["plugin"]["usage"] = json!(true);
    let cluster = rendered::apply_with_kubectl(&values);
    cluster.run("kubectl create namespace team");
    cluster.create(&pod("same", json!({SHARED: 1}))).unwrap();
    cluster.await_running("same");
    let mut other = pod("same", json!({"amd.com/gpu.shared": 2}));
    other["metadata"]["namespace"] = json!("team");
    cluster.create(&other).unwrap();
    await_words(&cluster, "status", &["1/10   default/same", "2/10   team/same x2"]);
    let shown = yaml(&cluster.run("kubectl shardgate status node-1 -n team -o yaml"));
    let card = &shown[0]["devices"][0];
    assert_eq!((&card["held"], &card["holders"]), (&json!(1), &json!([])));
    let card = r#"{vendor="amd",index="0",device="GPU-sim-3",resource="amd.com/gpu.shared""#;
    let series = [
        format!("_shards{card}}} 10"),
        format!("_shards_held{card}}} 2"),
        format!(r#"_pod_shards{card},namespace="team",pod="same"}} 2"#),
    ];
    assert_says(&metrics(&cluster), &series.each_ref().map(String::as_str));
    ops_ports::a_tenant_learns_of_no_pod(&cluster, "same", "team");
    ops_ports::the_documented_permissions_are_enough(&cluster, "same", "team");
    // The checkpoint keeps the pod for now.
    cluster.run("kubectl -n team delete pod same");
    await_true("the holder to go", || !metrics(&cluster).contains("team"));

    cluster.run("rm /dev/nvidia1");
    await_words(&cluster, "status", &["node-1, nvidia 1: "]);
    cluster.node(1).add_device_nodes("/dev/nvidia1");
    let events = "kubectl get events --field-selector source=shardgate-plugin -o name | wc -l";
    await_true("both Events", || cluster.run(events) == "2");
    assert_says(
        &cluster.run("kubectl events --for node/node-1"),
        &["(GPU-sim-1) is healthy again"],
    );

    assert_says(
        &cluster.try_run("kubectl shardgate cordon node-1 0", "").unwrap_err(),
        &["several vendors"],
    );
    cluster.run("kubectl shardgate cordon node-1 nvidia/0");
    cluster.await_allocatable(SHARED, 10);
    await_words(&cluster, "status", &["cordoned", "default/same"]);
    let card = r#"{vendor="nvidia",index="0",device="GPU-sim-0""#;
    assert_says(
        &metrics(&cluster),
        &[&format!("_offered{card}}} 0"), &format!(r#"_healthy{card},reason=""}} 1"#)],
    );
    cluster.run("kubectl shardgate uncordon node-1 gpu-sim-0");
    cluster.await_allocatable(SHARED, 20);

    let labels = || cluster.run("kubectl get node --show-labels");
    assert_says(
        &labels(),
        &[
            "dev/vendor=mixed",
            "dev/nvidia.count=3",
            "dev/amd.memory-mib=65536",
            "dev/amd.model=Simulated",
        ],
    );
    rendered::apply(&cluster, &simulated(), "");
    await_true("the labels to go", || !labels().contains("shardgate.dev/"));
    rendered::applied_hooks_remove_themselves(&cluster, &simulated());
}

#[test]
#[ignore = "needs a cluster"]
fn doctor_finds_rivals_stuck_pods_a_missing_enforcer_and_distrust() {
    let mut values = simulated();
    values["config"]["slices"] = json!({"half": {"memory": "50%"}});
    values["config"]["devices"][0] =
        json!({"match": {"index": 2}, "mode": "sliced", "slices": ["half"]});
    values["config"]["admission"]["mode"] = json!("audit");
    values["webhook"] = json!({"namespaceSelector": {"matchExpressions": [{"key": "skip", "operator": "DoesNotExist"}]}});
    let cluster = installed(&values);
    cluster.await_allocatable("amd.com/gpu.shared", 10);
    for (name, limits) in [
        ("misnamed", json!({"nvidia.com/gpu": 1})),
        ("first", json!({"amd.com/gpu.shared": 9})),
        ("second", json!({"amd.com/gpu.shared": 2})),
    ] {
        cluster.create(&pod(name, limits)).unwrap();
    }
    await_words(
        &cluster,
        "doctor",
        &[
            "ok    webhook: 2 replicas",
            "nvidia 2 is not offered: ",
            "-> install the enforcer",
            "(default/misnamed): no node offers \"nvidia.com/gpu\"\n      -> the nearest on offer is nvidia.com/gpu.shared",
            "(default/second): the pod needs",
        ],
    );
    let explain = "explain -f manifests/examples/pods/shared.yaml";
    await_words(
        &cluster,
        explain,
        &["would be unchanged\n", "audit: would change /spec/runtimeClassName"],
    );
    cluster.run("kubectl label namespace kube-public skip=yes");
    await_words(
        &cluster,
        &format!("{explain} -n kube-public --context test --kubeconfig $KUBECONFIG"),
        &["selector leaves out"],
    );
    await_words(&cluster, "status --context other", &["error: cannot find a cluster", "other"]);

    let edit = r#"{"data": {"config.yaml": "admission: {rewrite: {example.com/card: amd.com/gpu.shared}}"}}"#;
    cluster.run(&format!("{OURS} patch configmap shardgate -p '{edit}'"));
    await_words(
        &cluster,
        "doctor",
        &["the ConfigMap names example.com/card, but such pods are not sent"],
    );

    let _rival = Rival::register(&cluster.plugin_dir(), "nvidia.com/gpu");
    await_words(&cluster, "doctor", &["another plugin serves nvidia.com/gpu\n"]);

    let (cert, key) = Authority::generate().issue("shardgate-webhook.shardgate-system.svc");
    let metadata = json!({"name": "own", "namespace": "shardgate-system"});
    let data = json!({"tls.crt": cert, "tls.key": key});
    cluster.create(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})).unwrap();
    values["webhook"] =
        json!({"tls": {"secretName": "own", "caBundle": Authority::generate().pem()}});
    values["config"]["admission"]["mode"] = json!("enforce");
    cluster
        .try_run(
            "helm -n shardgate-system uninstall shardgate --wait; helm install shardgate manifests/chart -n shardgate-system -f -",
            &values.to_string(),
        )
        .unwrap();
    await_words(&cluster, "doctor", &["FAIL  webhook: the API server does not trust it", "x509"]);
}
