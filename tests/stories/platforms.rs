//! The chart and ordinary pods on a cluster that is set up as the clouds do.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Setup, assert_says, await_true};

use super::operator::await_words;
use super::{OURS, SHARED, dry_run, pod, simulated};

const GPU: &str = "nvidia.com/gpu";
const UID: u32 = 1_000_680_000;

/// Installs or upgrades a parent chart that has ours as a dependency.
fn install_as_dependency(cluster: &Cluster, values: &Value) {
    let dependency = json!({"name": "shardgate", "version": "*", "condition": "shardgate.enabled"});
    let parent = json!({"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]});
    let prepare = "mkdir -p /run/parent/charts; cp -r manifests/chart /run/parent/charts; cat >/run/parent/Chart.yaml";
    cluster.try_run(prepare, &parent.to_string()).unwrap();
    let values = json!({"global": {"imageRegistry": "library"}, "shardgate": values});
    let helm =
        "helm upgrade --install parent /run/parent -n shardgate-system --create-namespace -f -";
    cluster.try_run(helm, &values.to_string()).unwrap();
}

#[test]
#[ignore = "needs a cluster"]
fn a_cloud_admits_the_chart_and_renamed_pods_run_as_they_would_have() {
    let cluster =
        Cluster::for_story(Setup { cloud_admission: true, capacity_gate: false, ..Setup::DEFAULT });
    cluster.simulate_cards();
    cluster.run(&format!("kubectl taint node node-1 {GPU}=present:NoSchedule"));
    let mut critical = pod("critical", json!({}));
    critical["spec"]["priorityClassName"] = json!("system-node-critical");
    assert_says(&cluster.create(&critical).unwrap_err(), &["insufficient quota"]);

    let mut values = simulated();
    values["config"]["admission"]["rewrite"] = json!({GPU: SHARED});
    values["plugin"]["gfdLabels"] = json!(true);
    values["networkPolicy"] = json!({"enabled": true});
    values["webhook"] = json!({
        "port": 10250, "tolerations": [{"operator": "Exists"}], "podSecurityContext": {"runAsUser": UID},
    });
    values["enabled"] = json!(false);
    install_as_dependency(&cluster, &values);
    assert_eq!(cluster.run(&format!("{OURS} get all,quota,roles -o name")), "");
    values["enabled"] = json!(true);
    install_as_dependency(&cluster, &values);
    cluster.await_shardgate();
    assert_eq!(
        cluster.run(&format!("{OURS} exec deployment/shardgate-webhook -- id -u")),
        UID.to_string()
    );

    for (name, resource) in [("ours", SHARED), ("renamed", GPU)] {
        let mut pod = pod(name, json!({resource: 1}));
        pod["spec"]["nodeSelector"] = json!({
            "nvidia.com/gpu.product": "Simulated", "nvidia.com/gpu.memory": "81920", "nvidia.com/gpu.count": "3",
        });
        cluster.create(&pod).unwrap();
        let tolerations = cluster.await_running(name)["spec"]["tolerations"].to_string();
        assert_eq!(tolerations.matches(&format!("\"{GPU}\"")).count(), 1, "{tolerations}");
    }
    limit_ranges_hold_across_the_rename(&cluster);

    // With this default, a listener on `[::]` would not hear IPv4.
    cluster.run("echo 1 >/proc/sys/net/ipv6/bindv6only");
    json_patch::merge(
        &mut values["webhook"],
        &json!({"hostNetwork": true, "replicas": 1, "port": 9443}),
    );
    install_as_dependency(&cluster, &values);
    cluster.await_shardgate();
    for address in ["[::1]", "127.0.0.1"] {
        let handshake =
            cluster.run(&format!("openssl s_client -connect {address}:9443 </dev/null"));
        assert_says(&handshake, &["BEGIN CERTIFICATE"]);
        assert_eq!(cluster.run(&format!("busybox wget -qO- http://{address}:8080/readyz")), "ok");
    }
    await_words(&cluster, "doctor", &["ok    webhook: 1 replica; the API server reaches"]);
}

/// Each case is a LimitRange's item, what a container asks for, and its replicas or the refusal.
fn limit_ranges_hold_across_the_rename(cluster: &Cluster) {
    let default = |name: &str| json!({"type": "Container", "default": {name: 1}});
    let bound = |kind: &str, bound: &str| json!({"type": kind, bound: {GPU: 2}});
    let cases = [
        (default(GPU), json!({}), Ok("1")),
        (default(GPU), json!({GPU: 2}), Ok("2")),
        (default(GPU), json!({SHARED: 2}), Ok("2")),
        (default(SHARED), json!({GPU: 2}), Ok("2")),
        (json!({"type": "Container", "default": {GPU: 0}}), json!({GPU: 2}), Ok("2")),
        (bound("Container", "max"), json!({GPU: 1}), Ok("1")),
        (
            bound("Container", "max"),
            json!({GPU: 3}),
            Err("allows a container 2 of nvidia.com/gpu, not 3"),
        ),
        (bound("Pod", "max"), json!({GPU: 2}), Ok("2")),
        (bound("Pod", "max"), json!({GPU: 3}), Err("allows a pod 2 of nvidia.com/gpu, not 3")),
        (bound("Container", "min"), json!({GPU: 2}), Err("move that to the new name")),
    ];
    for (number, (item, ..)) in cases.iter().enumerate() {
        let metadata = json!({"name": "gpus", "namespace": format!("team-{number}")});
        let range = json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": {"limits": [item]}});
        cluster.run(&format!("kubectl create namespace team-{number}"));
        cluster.create(&range).unwrap();
    }
    let last = format!("kubectl -n team-{} get serviceaccount default", cases.len() - 1);
    await_true("the namespaces", || cluster.try_run(&last, "").is_ok());
    for (number, (item, asked, expected)) in cases.into_iter().enumerate() {
        let mut pod = pod("p", asked.clone());
        pod["metadata"]["namespace"] = json!(format!("team-{number}"));
        match (dry_run(cluster, &pod), expected) {
            (Ok(stored), Ok(replicas)) => {
                let resources = &stored["spec"]["containers"][0]["resources"];
                for amounts in [&resources["limits"], &resources["requests"]] {
                    let amounts = [SHARED, GPU].map(|name| amounts[name].as_str().unwrap_or("0"));
                    assert_eq!(amounts, [replicas, "0"], "{item} {asked}");
                }
            }
            (Err(refusal), Err(words)) => assert_says(&refusal, &[words]),
            (outcome, _) => panic!("{item} {asked}: {outcome:?}"),
        }
    }
}
