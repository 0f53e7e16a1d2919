//! An upgrade from what a release stored, in `tests/stored`, under running pods.
//!
//! No old program is built. Today's programs start the pods under the release's chart. Then all that
//! they have stored is exchanged for what the release stored for the same pods.

use std::fs;

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Setup, await_true, repository, yaml};

use crate::operator::await_words;
use crate::{OURS, SHARED, pod, slice};

const SAMPLES: &str = "tests/stored/0.2.0/cluster";
const HELM: &str = "helm -n shardgate-system upgrade --install shardgate";

const RESERVATION_OBJECTS: &str =
    "helm template manifests/chart -n shardgate-system -s templates/reservation.yaml";

/// Each pod of the samples, with its card and its memory limit.
const HOLDINGS: [(&str, &str); 5] = [
    ("whole", "/dev/nvidia0"),
    ("shared", "/dev/nvidia1"),
    ("half", "/dev/nvidia2 8192m"),
    ("amount", "/dev/nvidia3 3000m"),
    ("hami", "/dev/nvidia3 2000m"),
];

#[test]
#[ignore = "needs a cluster"]
fn pods_of_0_2_0_run_on_through_an_upgrade_that_reuses_its_values() {
    let cluster = Cluster::for_story(Setup::DEFAULT);
    let node = cluster.node(1);
    cluster.simulate_cards();
    node.add_device_nodes("/dev/nvidia3");
    start_the_stored_pods(&cluster);
    let containers = || {
        HOLDINGS.map(|(name, _)| {
            cluster.await_running(name)["status"]["containerStatuses"][0]["containerID"].take()
        })
    };
    let before = containers();

    cluster.run("kubectl label node node-1 shardgate.dev/plugin=paused");
    cluster.run(&format!(
        "{OURS} wait --for=delete pods -l app.kubernetes.io/component=plugin --timeout=90s"
    ));
    cluster.run(&format!("{RESERVATION_OBJECTS} | kubectl delete -f -"));
    cluster.run(&format!("{OURS} delete pods -l app.kubernetes.io/component=reservation --force"));
    restore_what_the_release_stored(&cluster);
    cluster.run("kubectl delete clusterrolebinding stand-in");
    cluster.run(&format!("{HELM} manifests/chart --reuse-values"));
    cluster.run("kubectl label node node-1 shardgate.dev/plugin-");
    cluster.await_shardgate();

    let holders = HOLDINGS.map(|(name, _)| format!("default/{name}"));
    await_words(&cluster, "status", &holders.each_ref().map(String::as_str));
    await_words(&cluster, "status", &["-/31%", "1/4"]);
    await_words(
        &cluster,
        "doctor",
        &["ok    configuration", "ok    devices: 4 healthy and offered"],
    );
    await_words(
        &cluster,
        "explain pod/amount",
        &["3000 MiB of nvidia/3", "changed  spec.runtimeClassName"],
    );
    let log = cluster.run(&format!("{OURS} logs daemonset/shardgate-plugin"));
    assert!(!log.contains("damaged"), "{log}");
    assert_eq!(
        device_names(&cluster.get("resourceslices")["items"][0]),
        device_names(&stored("ResourceSlice")[0])
    );
    node.await_allocatable("nvidia.com/gpu", 1);
    cluster.create(&pod("second-whole", json!({"nvidia.com/gpu": 1}))).unwrap();
    node.restart("kubelet");
    new_pods_get_what_is_left(&cluster);
    assert_eq!(containers(), before);

    // The kubelet starts each again with the answer that it has kept.
    for id in &before {
        let task = id.as_str().unwrap().trim_start_matches("containerd://");
        node.run(&format!("ctr -n k8s.io tasks kill --signal KILL {task}"));
    }
    await_true("new containers", || containers().iter().all(|id| !before.contains(id)));
    for (name, holding) in HOLDINGS {
        assert_eq!(holding_of(&cluster, name), holding, "{name}");
    }
    assert_eq!(cluster.run("kubectl get pods --field-selector status.phase=Failed -o name"), "");
    the_claims_keep_their_device_through_a_reboot(&cluster);
}

/// No reservation ever holds it, and it is given out whole only once they have ended.
fn the_claims_keep_their_device_through_a_reboot(cluster: &Cluster) {
    let node = cluster.node(1);
    cluster.run("kubectl delete pods whole shared half new-shared new-half the-rest --wait=false");
    assert_eq!(holding_of(cluster, "second-whole"), "/dev/nvidia0");
    cluster.run("kubectl delete pod second-whole");
    let container =
        || cluster.await_running("amount")["status"]["containerStatuses"][0]["containerID"].take();
    let before = container();
    node.power_off();
    node.power_on();
    await_true("a new container", || container() != before);
    cluster.await_shardgate();
    node.await_allocatable("nvidia.com/gpu", 1);

    cluster.create(&pod("both", json!({"nvidia.com/gpu": 2}))).unwrap();
    let mut joining = slice("joining", 1000);
    joining["spec"]["containers"][0]["image"] = json!("debian:13-slim");
    cluster.create(&joining).unwrap();
    assert_eq!(holding_of(cluster, "joining"), "/dev/nvidia3 1000m");
    assert_eq!(holding_of(cluster, "amount"), "/dev/nvidia3 3000m");
    assert_eq!(cluster.get("pod both")["spec"]["nodeName"], Value::Null);
    cluster.run("kubectl delete pods amount hami new-amount joining");
    assert_eq!(holding_of(cluster, "both"), "/dev/nvidia0 /dev/nvidia3");
    assert_eq!(node.run("cat /var/lib/shardgate/claims.json"), "{}");
}

/// The pods and templates are created as the release's webhook left them.
fn start_the_stored_pods(cluster: &Cluster) {
    // Today's programs may need permissions that the release's chart does not give.
    cluster.run("kubectl create clusterrolebinding stand-in --clusterrole=cluster-admin --group=system:serviceaccounts:shardgate-system");
    cluster.run(concat!(
        "ctr -n k8s.io images tag --force $(ctr -n k8s.io images ls -q | grep library/shardgate:",
        env!("CARGO_PKG_VERSION"),
        " | sed 'p;s/:.*/:0.2.0/')"
    ));
    let install = format!("{HELM} {SAMPLES}/chart.tgz -f {SAMPLES}/values.yaml --create-namespace");
    cluster.run(&install);
    cluster.await_shardgate();
    // They also need a reservation to start a claim.
    cluster.run(&format!(
        "{RESERVATION_OBJECTS} | kubectl create -f -
         kubectl delete validatingadmissionpolicybinding shardgate-plugin"
    ));
    cluster.run(
        "kubectl delete mutatingwebhookconfiguration,validatingwebhookconfiguration shardgate",
    );
    let as_webhook = "kubectl --as system:serviceaccount:shardgate-system:shardgate-webhook";
    for template in stored("ResourceClaimTemplate") {
        let create = format!("{as_webhook} create -f -");
        cluster.try_run(&create, &as_new(template).to_string()).unwrap();
    }
    for mut pod in stored("Pod") {
        pod["spec"]["nodeName"].take();
        let name = pod["metadata"]["name"].to_string();
        cluster.create(&as_new(pod)).unwrap();
        cluster.await_running(&name);
    }
    cluster.run(&install);
}

fn restore_what_the_release_stored(cluster: &Cluster) {
    // The API server has given the pods and their claims other UIDs and names.
    let mut renames = String::new();
    for then in stored("Pod") {
        let now = cluster.get(&format!("pod {}", then["metadata"]["name"]));
        let mut pairs = vec![(then.clone(), now.clone())];
        if let Some(claim) = claim_of(&now) {
            let mut claims = stored("ResourceClaim").into_iter();
            let old =
                claims.find(|old| old["metadata"]["name"].as_str() == claim_of(&then)).unwrap();
            pairs.push((old, cluster.get(&format!("resourceclaim {claim}"))));
        }
        for (then, now) in pairs {
            for field in ["uid", "name"] {
                let [old, new] = [&then, &now].map(|it| it["metadata"][field].as_str().unwrap());
                renames += &format!("s/{old}/{new}/g;");
            }
        }
    }
    cluster.run(&format!(
        "rm -r /var/lib/shardgate/* /run/cdi/*
         cp -rT {SAMPLES}/state /var/lib/shardgate; cp -rT {SAMPLES}/cdi /run/cdi
         sed -i '{renames}' /var/lib/shardgate/*.json /run/cdi/*
         kubectl delete resourceslices --all"
    ));
    cluster.create(&as_new(stored("ResourceSlice").remove(0))).unwrap();
    for map in items("configmaps.json") {
        let patch = json!([{"op": "add", "path": "/data", "value": map["data"]}]);
        let name = &map["metadata"]["name"];
        let replace = format!(
            "{OURS} patch configmap {name} --type=json --field-manager=helm --patch-file /dev/stdin"
        );
        cluster.try_run(&replace, &patch.to_string()).unwrap();
    }
}

fn new_pods_get_what_is_left(cluster: &Cluster) {
    let amount = |mib| json!({"nvidia.com/gpu.sliced": 1, "nvidia.com/gpu.sliced.memory-mib": mib});
    let cases = [
        ("new-shared", json!({SHARED: 1}), "/dev/nvidia1"),
        ("new-half", json!({"nvidia.com/gpu.sliced.half": 1}), "/dev/nvidia2 8192m"),
        ("new-amount", amount(3000), "/dev/nvidia3 3000m"),
        ("the-rest", amount(8384), "/dev/nvidia3 8384m"),
    ];
    await_words(cluster, "doctor", &["ok    plugin: registered on 1 node"]);
    for (name, limits, _) in &cases {
        let mut pod = pod(name, limits.clone());
        pod["spec"]["containers"][0]["image"] = json!("debian:13-slim");
        cluster.create(&pod).unwrap();
    }
    for (name, _, holding) in cases {
        assert_eq!(holding_of(cluster, name), holding, "{name}");
    }
    let claim = |name| {
        let pod = cluster.get(&format!("pod {name}"));
        let all = yaml(pod["metadata"]["annotations"]["shardgate.dev/claims"].as_str().unwrap());
        all.as_object().unwrap().values().next().unwrap().clone()
    };
    let mut new = claim("new-amount");
    let added = new["requests"][0]["exactly"]["selectors"].as_array_mut().unwrap().pop().unwrap();
    assert!(added.to_string().contains("heldFor"), "{added}");
    assert_eq!(new, claim("amount"), "a size gains only the selector for holds");
}

#[track_caller]
fn holding_of(cluster: &Cluster, pod: &str) -> String {
    cluster.await_running(pod);
    cluster.inside(pod, "echo /dev/nvidia[0-9] $CUDA_DEVICE_MEMORY_LIMIT")
}

fn claim_of(pod: &Value) -> Option<&str> {
    pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"].as_str()
}

/// Of real devices, which have a UUID.
fn device_names(slice: &Value) -> Vec<Value> {
    let devices = slice["spec"]["devices"].as_array().unwrap().iter();
    let real = devices.filter(|device| device["attributes"]["uuid"].is_object());
    Vec::from_iter(real.map(|device| device["name"].clone()))
}

fn stored(kind: &str) -> Vec<Value> {
    Vec::from_iter(items("objects.json").into_iter().filter(|object| object["kind"] == kind))
}

fn items(file: &str) -> Vec<Value> {
    let list = yaml(&fs::read_to_string(repository(SAMPLES).join(file)).unwrap());
    list["items"].as_array().unwrap().clone()
}

/// Drops what tied an object to the cluster that it was recorded in.
fn as_new(mut object: Value) -> Value {
    let metadata = json!({"uid": null, "resourceVersion": null, "ownerReferences": null});
    json_patch::merge(&mut object, &json!({"metadata": metadata, "status": null}));
    object
}
