//! No pod is stored with a way to a device that is not its own.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use shardgate_core::vendor::{DeviceAccess, Vendor};
use shardgate_tests::{Cluster, assert_says, await_true, yaml};

use crate::guards::in_namespace;
use crate::operator::await_words;
use crate::{OURS, SHARED, dry_run, pod};

/// Registers the stand-in injector twice: under a name that sorts before ours, and one after.
fn register_injectors(cluster: &Cluster) {
    // It listens on loopback, so it must run beside the API server.
    let client = yaml(&cluster.run_on_control_plane("head -n 1 <(injector 2>/dev/null)"));
    for name in ["before", "then"] {
        let mut client = client.clone();
        client["url"] = json!(format!("{}/{name}", client["url"].as_str().unwrap()));
        let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]});
        let webhook = json!({
            "name": "injector.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": client, "rules": [rule],
        });
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
            "metadata": {"name": name}, "webhooks": [webhook],
        });
        cluster.create(&configuration).unwrap();
        await_true("the injector to be called", || {
            let stored = dry_run(cluster, &patched_by(name, pod("p", json!({})), json!([])));
            stored.is_ok_and(|it| it["metadata"]["annotations"][name].is_null())
        });
    }
}

fn patched_by(injector: &str, mut pod: Value, patch: Value) -> Value {
    pod["metadata"]["annotations"][injector] = json!(patch.to_string());
    pod
}

pub(super) fn no_other_webhook_opens_a_way_in(cluster: &Cluster) {
    register_injectors(cluster);
    let sidecar = json!([{"op": "add", "path": "/spec/containers/-", "value": {
        "name": "sidecar", "image": "busybox:1.37", "securityContext": {"privileged": true},
        "resources": {"limits": {SHARED: 1}}, "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}],
    }}]);
    let (plain, holder) = (pod("p", json!({})), pod("p", json!({SHARED: 1})));
    // The API server calls us again after a later webhook.
    for (injector, pod) in
        [("before", &plain), ("before", &holder), ("then", &plain), ("then", &holder)]
    {
        let stored = dry_run(cluster, &patched_by(injector, pod.clone(), sidecar.clone())).unwrap();
        let sidecar = &stored["spec"]["containers"][1];
        assert_eq!(sidecar["securityContext"], json!({}), "{injector}");
        assert!(!sidecar["env"].to_string().contains("\"all\""), "{sidecar}");
    }
}

/// Runs `story` while the mutating call gets no answer, and so fails open.
fn without_mutation(cluster: &Cluster, story: impl FnOnce()) {
    let set_path = |path: &str| {
        let patch = json!([{"op": "replace", "path": "/webhooks/0/clientConfig/service/path", "value": path}]);
        cluster.run(&format!(
            "kubectl patch mutatingwebhookconfiguration shardgate --type=json -p '{patch}'"
        ));
    };
    let holder = pod("p", json!({SHARED: 1}));
    set_path("/nowhere");
    await_true("a refusal", || {
        dry_run(cluster, &holder).is_err_and(|it| it.contains("missed Shardgate's mutation"))
    });
    story();
    set_path("/mutate");
    await_true("the mutation", || dry_run(cluster, &holder).is_ok());
}

/// A pod of this vendor that tries the way in, and the text that shows that it has got through.
fn attempt(vendor: Vendor, way: DeviceAccess) -> (Value, String) {
    let base = vendor.profile().base;
    let needs_slice = matches!(
        way,
        DeviceAccess::Quota(_) | DeviceAccess::SlicePath(_) | DeviceAccess::EnforcerPath(_)
    );
    let name = if needs_slice { format!("{base}.sliced.small") } else { format!("{base}.shared") };
    let mut pod = pod("p", json!({name: 1}));
    let (container, mark) = (&mut pod["spec"]["containers"][0], "got-through".to_owned());
    match way {
        DeviceAccess::Devices { variable: name, .. } | DeviceAccess::Feature(name) => {
            container["env"] = json!([{"name": name, "value": mark}]);
        }
        DeviceAccess::Variables(prefix) | DeviceAccess::Quota(prefix) => {
            container["env"] = json!([{"name": format!("{prefix}0"), "value": mark}]);
        }
        DeviceAccess::Annotation(key) => {
            pod["metadata"]["annotations"] = json!({format!("{key}/pod"): mark})
        }
        DeviceAccess::RequestMount(path)
        | DeviceAccess::DevicePath(path)
        | DeviceAccess::SlicePath(path)
        | DeviceAccess::EnforcerPath(path) => {
            container["volumeMounts"] = json!([{"name": mark, "mountPath": path}]);
            pod["spec"]["volumes"] = json!([{"name": mark, "emptyDir": {}}]);
        }
    }
    (pod, mark)
}

pub(super) fn each_row_of_the_vendors_tables_is_guarded(cluster: &Cluster) {
    let rows =
        Vendor::ALL.iter().flat_map(|vendor| vendor.device_access().map(|way| (*vendor, way)));
    let rows = BTreeSet::from_iter(rows);
    println!("{} rows", rows.len());
    let attempts = Vec::from_iter(rows.into_iter().map(|(vendor, way)| attempt(vendor, way)));
    for (pod, mark) in &attempts {
        match dry_run(cluster, pod) {
            Ok(stored) => assert!(!stored.to_string().contains(mark), "{stored}"),
            Err(refusal) => assert_says(&refusal, &["denied the request", mark]),
        }
    }
    without_mutation(cluster, || {
        for (pod, _) in &attempts {
            assert_says(
                &dry_run(cluster, pod).unwrap_err(),
                &["shardgate.dev\" denied the request"],
            );
        }
        await_words(cluster, "doctor", &["a test pod got past it"]);
    });
}

pub(super) fn an_update_adds_no_way_in(cluster: &Cluster) {
    cluster.create(&pod("holder", json!({SHARED: 1}))).unwrap();
    cluster.await_running("holder");
    for way in DeviceAccess::all() {
        let DeviceAccess::Annotation(key) = way else { continue };
        let annotate = format!("kubectl annotate pod holder {key}/pod=nvidia.com/gpu=all");
        assert_says(&cluster.try_run(&annotate, "").unwrap_err(), &["would add devices"]);
    }
    let debugger = json!({"name": "debug", "image": "busybox:1.37", "env": [{"name": "NVIDIA_IMEX_CHANNELS", "value": "0"}]});
    let patch = json!({"spec": {"ephemeralContainers": [debugger]}});
    let said = cluster
        .run(&format!("kubectl patch pod holder --subresource=ephemeralcontainers -p '{patch}'"));
    assert_says(&said, &["overruled NVIDIA_IMEX_CHANNELS", "patched"]);
}

pub(super) fn a_label_picks_the_namespaces_rules(cluster: &Cluster) {
    let mut pod = in_namespace("team", pod("p", json!({SHARED: 1})));
    pod["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    for (label, stays) in [("team=trusted", true), ("team-", false)] {
        cluster.run(&format!("kubectl label namespace team {label}"));
        await_true(label, || {
            let stored = dry_run(cluster, &pod).unwrap_or_default();
            stored["spec"]["containers"][0]["securityContext"]
                == if stays { json!({"privileged": true}) } else { json!({}) }
        });
    }
}

pub(super) fn a_pod_is_not_trapped_while_the_webhook_is_down(cluster: &Cluster) {
    cluster.run(&format!("{OURS} scale deployment/shardgate-webhook --replicas=0"));
    await_true("the webhook to go", || dry_run(cluster, &pod("p", json!({SHARED: 1}))).is_err());
    cluster.run(
        r#"kubectl patch pod holder -p '{"metadata": {"finalizers": ["example.com/a"], "labels": {"a": "b"}}}'
           kubectl delete pod holder --wait=false
           kubectl patch pod holder -p '{"metadata": {"finalizers": null}}'"#,
    );
    dry_run(cluster, &pod("plain", json!({}))).unwrap();
}
