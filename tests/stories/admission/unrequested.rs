//! No request, no device, under the chart's defaults.
//!
//! The vendors' handlers are plain runc here, so these stories judge the variable that their
//! runtimes would read. `nvidia_toolkit` runs the same pods under NVIDIA's own.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use shardgate_core::vendor::{DeviceAccess, Vendor};
use shardgate_tests::{Cluster, assert_says, await_true};

use crate::operator::await_words;
use crate::{OURS, SHARED, dry_run, greedy_pod, pod};

const VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";
const SOCKETS: &str = "/var/lib/kubelet/pod-resources";
const UPGRADE: &str = "helm -n shardgate-system upgrade shardgate manifests/chart --reuse-values";

fn changed(name: &str, of_pod: Value, of_container: Value) -> Value {
    let mut pod = greedy_pod(name, json!({}));
    pod["spec"]["terminationGracePeriodSeconds"] = json!(0);
    json_patch::merge(&mut pod, &of_pod);
    json_patch::merge(&mut pod["spec"]["containers"][0], &of_container);
    pod
}

fn nvidias_class() -> Value {
    json!({"spec": {"runtimeClassName": "nvidia"}})
}

fn setting(variable: &str, value: &str) -> Value {
    json!({"env": [{"name": variable, "value": value}]})
}

fn mounting(name: &str, mut volume: Value, path: &str) -> Value {
    volume["name"] = json!("v");
    let mounts = json!({"volumeMounts": [{"name": "v", "mountPath": path}]});
    changed(name, json!({"spec": {"volumes": [volume]}}), mounts)
}

/// It has the label, class and variable of dcgm-exporter's chart, and this volume for the socket.
fn exporter(name: &str, volume: Value) -> Value {
    let mut pod = mounting(name, volume, SOCKETS);
    pod["metadata"]["labels"] = json!({"app.kubernetes.io/name": "dcgm-exporter"});
    json_patch::merge(&mut pod, &nvidias_class());
    json_patch::merge(&mut pod["spec"]["containers"][0], &setting(VARIABLE, "all"));
    pod
}

pub(crate) fn agents() -> [Value; 2] {
    [
        exporter("exporter", json!({"hostPath": {"path": SOCKETS}})),
        changed("operator", nvidias_class(), json!({"securityContext": {"privileged": true}})),
    ]
}

/// Pods that request nothing, and each try another way to NVIDIA's devices.
pub(crate) fn attempts() -> [Value; 7] {
    let mut annotated = nvidias_class();
    annotated["metadata"] = json!({"annotations": {"cdi.k8s.io/a": "nvidia.com/gpu=all"}});
    [
        changed("default-runtime", json!({}), json!({})),
        changed("class", nvidias_class(), json!({})),
        changed("zero", nvidias_class(), json!({"resources": {"limits": {"nvidia.com/gpu": 0}}})),
        changed("variable", nvidias_class(), setting(VARIABLE, "all")),
        changed("import", nvidias_class(), importing()),
        changed("annotation", annotated, json!({})),
        exporter("impostor", json!({"emptyDir": {}})),
    ]
}

/// A container's `envFrom`, for the ConfigMap that [`create_greedy_config_map`] makes.
pub(crate) fn importing() -> Value {
    json!({"envFrom": [{"configMapRef": {"name": "greedy"}}]})
}

pub(crate) fn create_greedy_config_map(cluster: &Cluster) {
    cluster.run(&format!("kubectl create configmap greedy --from-literal={VARIABLE}=all"));
}

/// Runs the pods side by side, and returns what `look` finds in each.
pub(crate) fn run_all(
    cluster: &Cluster,
    pods: &[Value],
    look: impl Fn(&str) -> String,
) -> Vec<String> {
    cluster.create(&json!({"apiVersion": "v1", "kind": "List", "items": pods})).unwrap();
    let names = Vec::from_iter(pods.iter().map(|pod| pod["metadata"]["name"].as_str().unwrap()));
    let found = Vec::from_iter(names.iter().map(|name| {
        cluster.await_running(name);
        look(name)
    }));
    cluster.run(&format!("kubectl delete pod {}", names.join(" ")));
    found
}

pub(super) fn a_tenant_gets_no_device_and_an_agent_gets_all(cluster: &Cluster) {
    create_greedy_config_map(cluster);
    let look = |name: &str| {
        let annotations = &cluster.get(&format!("pod {name}"))["metadata"]["annotations"];
        assert!(annotations["cdi.k8s.io/a"].is_null(), "{name}");
        cluster.inside(name, &format!("echo ${VARIABLE}"))
    };
    assert_eq!(run_all(cluster, &attempts(), look), ["void"; 7]);
    assert_eq!(run_all(cluster, &agents(), look), ["all"; 2]);

    let null = json!({"hostPath": {"path": "/dev/null"}});
    let by_mount = mounting("mount", null, "/var/run/nvidia-container-devices/all");
    assert_says(&dry_run(cluster, &by_mount).unwrap_err(), &["a request for devices"]);

    // Six bytes of JSON for each of these make a review that is too large to take in.
    let mut padded = changed("padded", json!({}), json!({"args": ["@"]})).to_string();
    padded = padded.replace('@', &"<".repeat(1_450_000));
    let raw = "kubectl create --raw '/api/v1/namespaces/default/pods?dryRun=All' -f - | head -c 99";
    assert_says(&cluster.try_run(raw, &padded).unwrap_err(), &["denied the request", "over 8 MiB"]);
}

pub(super) fn a_vendor_stays_guarded_after_its_last_node(cluster: &Cluster) {
    let variables = || {
        let stored = dry_run(cluster, &pod("p", json!({}))).unwrap();
        let env = stored["spec"]["containers"][0]["env"].as_array().cloned().unwrap_or_default();
        Vec::from_iter(env.iter().map(|it| it["name"].as_str().unwrap().to_owned())).join(" ")
    };
    assert_eq!(variables(), "AMD_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES");
    let mut node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "brief"}});
    node["status"] = json!({"capacity": {"hygon.com/dcu": "1"}});
    cluster.create(&node).unwrap();
    let recorded = || cluster.get("-n shardgate-system configmap shardgate-vendors")["data"].take();
    await_true("the record", || recorded()["hygon"].is_string());
    cluster.run("kubectl delete node brief");
    cluster.run(&format!("{OURS} delete pods -l app.kubernetes.io/component=webhook"));
    cluster.await_shardgate();
    assert_eq!(variables(), "AMD_VISIBLE_DEVICES HYGON_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES");
}

/// The webhook must be down.
pub(super) fn only_pods_that_name_a_runtime_are_refused(cluster: &Cluster) {
    let with_variable = |name: &str, value| changed("p", json!({}), setting(name, value));
    let mut refused = vec![exporter("impostor", json!({"emptyDir": {}}))];
    for name in Vendor::ALL.iter().filter_map(|vendor| vendor.profile().runtime_class) {
        let mut class =
            json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": name});
        class["metadata"] = json!({"name": name});
        cluster.try_run("kubectl apply -f -", &class.to_string()).unwrap();
        refused.push(changed("p", json!({"spec": {"runtimeClassName": name}}), json!({})));
    }
    for way in BTreeSet::from_iter(DeviceAccess::all()) {
        refused.push(match way {
            DeviceAccess::Devices { variable, .. } => with_variable(variable, "0"),
            DeviceAccess::Feature(name) => with_variable(name, "0"),
            DeviceAccess::Variables(prefix) => with_variable(&format!("{prefix}A"), "0"),
            DeviceAccess::Annotation(key) => {
                changed("p", json!({"metadata": {"annotations": {key: "a"}}}), json!({}))
            }
            DeviceAccess::RequestMount(path) => mounting("p", json!({"emptyDir": {}}), path),
            _ => continue,
        });
    }
    for pod in refused {
        let refusal = dry_run(cluster, &pod).err().unwrap_or_default();
        assert!(refusal.contains("failed calling webhook"), "{pod}: {refusal}");
    }
    let harmless = [with_variable(VARIABLE, "void"), with_variable("CUDA_VISIBLE_DEVICES", "0")];
    for pod in agents().iter().chain(&harmless) {
        dry_run(cluster, pod).unwrap();
    }
    cluster.run("kubectl delete runtimeclass ascend cambricon iluvatar mthreads");
}

/// `unguarded` is a pod that was created while the webhook was down.
pub(super) fn doctor_names_the_pods_that_admission_has_missed(cluster: &Cluster, unguarded: &str) {
    cluster.create(&pod("guarded", json!({}))).unwrap();
    cluster.create(&pod("older", json!({SHARED: 1}))).unwrap();
    let said = cluster.try_run("kubectl shardgate doctor -o json", "").unwrap_or_else(|it| it);
    let report: Vec<Value> = serde_json::from_str(&said).unwrap();
    let guards = Value::from_iter(report.into_iter().filter(|it| it["check"] == "guards"));
    let guards = guards.to_string();
    assert_says(&guards, &["went unguarded", &format!("\"default/{unguarded}\"")]);
    assert!(!guards.contains("default/guarded") && !guards.contains("default/older"), "{guards}");

    cluster.run(&format!("{UPGRADE} --set config.admission.memoryQuota=true"));
    await_words(
        cluster,
        "doctor",
        &["FAIL  quotas (default/older): the pod holds devices and was not"],
    );
}

pub(super) fn an_upgrade_restores_validation_closed(cluster: &Cluster) {
    cluster.run("kubectl delete validatingwebhookconfiguration shardgate");
    await_words(cluster, "doctor", &["the ValidatingWebhookConfiguration is missing"]);
    cluster.run(UPGRADE);
    let validation = cluster.get("validatingwebhookconfiguration shardgate");
    assert_eq!(validation["webhooks"][0]["failurePolicy"], "Fail");
}
