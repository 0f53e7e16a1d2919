//! Admission in a multi-tenant cluster.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use shardgate_tests::{Cluster, assert_says, await_true, generated, yaml};

use super::admission::unrequested::{create_greedy_config_map, importing};
use super::{SHARED, dry_run, installed, pod, simulated};

pub(super) fn create_namespaces(cluster: &Cluster, names: &[&str]) {
    for name in names {
        cluster.run(&format!("kubectl create namespace {name}"));
        await_true("its service account", || {
            cluster.try_run(&format!("kubectl -n {name} get sa default"), "").is_ok()
        });
    }
}

pub(super) fn in_namespace(namespace: &str, mut pod: Value) -> Value {
    pod["metadata"]["namespace"] = json!(namespace);
    pod
}

#[test]
#[ignore = "needs a cluster"]
fn the_api_server_accepts_every_patched_pod_that_it_would_have_accepted() {
    let mut values = simulated();
    values["config"] = yaml(generated::CONFIG);
    let cluster = installed(&values);
    create_namespaces(&cluster, &["exempt", "strict", "direct"]);
    let class = json!({"overhead": {"podFixed": {"cpu": "10m"}}, "scheduling": {"nodeSelector": {"pool": "gpu"}}});
    cluster.run(&format!("kubectl patch runtimeclass nvidia -p '{class}'"));
    let mut clashing = pod("p", json!({SHARED: 1}));
    clashing["spec"]["nodeSelector"] = json!({"pool": "cpu"});
    await_true("the edited class", || {
        dry_run(&cluster, &clashing).is_ok_and(|it| it["spec"]["runtimeClassName"].is_null())
    });

    // One line for each pod: its name if it was accepted, or else the error.
    let submit = |pods: &[Value]| {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": pods});
        let said = cluster.try_run(
            "kubectl create --dry-run=server -o name -f - 2>&1 | grep -v ^Warning",
            &list.to_string(),
        );
        said.unwrap_or_else(|said| said)
    };
    let pods = generated::pods(300);
    let originals =
        submit(&Vec::from_iter(pods.iter().map(|it| in_namespace("exempt", it.clone()))));
    let accepted =
        BTreeSet::from_iter(originals.lines().filter_map(|line| line.strip_prefix("pod/")));
    let valid = Vec::from_iter(
        pods.into_iter().filter(|it| accepted.contains(it["metadata"]["name"].as_str().unwrap())),
    );
    let said = submit(&valid);
    let ours = |line: &&str| line.contains(".shardgate.dev\" denied the request");
    let (admitted, refused): (Vec<_>, Vec<_>) =
        said.lines().partition(|line| line.starts_with("pod/"));
    println!("{} valid, {} admitted, {} refused by us", valid.len(), admitted.len(), refused.len());
    assert!(
        refused.iter().all(ours),
        "{:#?}",
        Vec::from_iter(refused.iter().filter(|it| !ours(it)))
    );
    assert!(admitted.len() > 120 && admitted.len() + refused.len() == valid.len());
}

#[test]
#[ignore = "needs a cluster"]
fn containers_see_only_what_they_hold() {
    let mut values = simulated();
    values["config"] =
        yaml("{admission: {privilege: {scope: pod}}, devices: [{naming: both, allocation: env}]}");
    let cluster = installed(&values);
    cluster.await_allocatable("nvidia.com/gpu2", 5);
    let greedy = json!({"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}], "securityContext": {"privileged": true}});
    let container = |name: &str| {
        let mut container = json!({"name": name, "image": "busybox:1.37"});
        json_patch::merge(&mut container, &greedy);
        container
    };
    let mut picker = pod("picker", json!({}));
    picker["metadata"]["annotations"] = json!({"nvidia.com/devices": "0,2"});
    picker["spec"]["containers"] = json!([container("main"), container("neighbour")]);
    let mut holder = pod("holder", json!({"nvidia.com/gpu1": 1}));
    json_patch::merge(&mut holder["spec"]["containers"][0], &greedy);
    create_greedy_config_map(&cluster);
    let mut importer = pod("importer", json!({"nvidia.com/gpu1": 1}));
    json_patch::merge(&mut importer["spec"]["containers"][0], &importing());
    for pod in [picker, holder, importer] {
        cluster.create(&pod).unwrap();
        cluster.await_running(pod["metadata"]["name"].as_str().unwrap());
    }
    for name in ["first", "second"] {
        let patch = json!({"spec": {"ephemeralContainers": [container(name)]}});
        cluster.run(&format!(
            "kubectl patch pod holder --subresource=ephemeralcontainers -p '{patch}'"
        ));
    }
    let cases = [
        ("picker -c main", "0,2 /dev/nvidia0 /dev/nvidia2"),
        ("picker -c neighbour", "void /dev/nvidia?"),
        ("holder -c main", "GPU-sim-1 /dev/nvidia1"),
        ("importer -c main", "none /dev/nvidia1"),
        ("holder -c second", "void /dev/nvidia?"),
    ];
    for (target, seen) in cases {
        await_true(target, || {
            cluster.try_run(&format!("kubectl exec {target} -- true"), "").is_ok()
        });
        assert_eq!(cluster.inside(target, "echo $NVIDIA_VISIBLE_DEVICES /dev/nvidia?"), seen);
    }
    let changes = &cluster.get("pod picker")["metadata"]["annotations"]["shardgate.dev/changes"];
    assert_says(
        changes.as_str().unwrap(),
        &["requested nvidia.com/gpu0, nvidia.com/gpu2", "\\\"neighbour\\\""],
    );
    assert_says(
        &cluster.create(&pod("typo", json!({"nvidia.com/gpu": 1}))).unwrap(),
        &["no node offers"],
    );
}

#[test]
#[ignore = "needs a cluster"]
fn exemptions_audit_and_other_pods_do_not_fail_closed() {
    let mut values = simulated();
    values["config"]["admission"] = yaml(
        "{exemptNamespaces: [exempt],
          overrides: [{namespaceSelector: {matchExpressions: [{key: strict, operator: exists}]}},
            {namespaces: [trial-strict]}, {namespaces: [trial-*], mode: audit}]}",
    );
    values["webhook"] =
        yaml("namespaceSelector: {matchExpressions: [{key: out, operator: DoesNotExist}]}");
    let cluster = installed(&values);
    create_namespaces(
        &cluster,
        &["exempt", "trial-a", "trial-strict", "trial-labelled", "opted-out"],
    );
    cluster.run("kubectl label namespace trial-labelled strict=");
    cluster.run("kubectl label namespace opted-out out=true");
    let (gpu, cpu) = (pod("gpu", json!({SHARED: 1})), pod("cpu", json!({})));
    assert_says(
        &dry_run(&cluster, &cpu).unwrap()["spec"]["containers"][0]["env"].to_string(),
        &["NVIDIA_VISIBLE_DEVICES"],
    );
    assert_says(
        &cluster.create(&in_namespace("trial-a", gpu.clone())).unwrap(),
        &["audit: would change /spec/runtimeClassName"],
    );
    assert!(cluster.get("-n trial-a pod gpu")["spec"]["runtimeClassName"].is_null());

    cluster.run("kubectl -n shardgate-system scale deployment/shardgate-webhook --replicas=0");
    await_true("the webhook to go", || dry_run(&cluster, &gpu).is_err());
    cluster.run("kubectl -n trial-a delete pod gpu --wait=false --now");
    let mut picker = pod("picker", json!({}));
    picker["metadata"]["annotations"] = json!({"gpustack.ai/devices": "0"});
    let gpu = pod("later", json!({SHARED: 1}));
    let cases = [
        ("exempt", &gpu, true),
        ("trial-a", &gpu, true),
        ("opted-out", &gpu, true),
        ("kube-system", &cpu, true),
        ("trial-strict", &gpu, false),
        ("trial-labelled", &gpu, false),
        ("default", &picker, false),
    ];
    for (namespace, pod, created) in cases {
        assert_eq!(
            dry_run(&cluster, &in_namespace(namespace, pod.clone())).is_ok(),
            created,
            "{namespace}"
        );
    }
}
