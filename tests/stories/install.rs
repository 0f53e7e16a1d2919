//! Install, upgrade and uninstall.

use serde_json::json;
use shardgate_tests::{CARDS, Cluster, Setup, await_true};

use super::operator::await_words;
use super::{SHARED, dry_run, installed, pod, simulated};

const UNINSTALL: &str = "helm -n shardgate-system uninstall shardgate --wait";

#[test]
#[ignore = "needs a cluster"]
fn a_pod_outlives_a_failed_upgrade_a_rollback_and_an_uninstall_which_leaves_nothing() {
    let cluster = installed(&simulated());
    cluster.create(&pod("old", json!({SHARED: 1}))).unwrap();
    let container =
        || cluster.await_running("old")["status"]["containerStatuses"][0]["containerID"].take();
    let before = (container(), cluster.devices_inside("old"));
    let taints = || cluster.run("kubectl get node node-1 -o jsonpath={.spec.taints}");
    let validation = || {
        cluster.get("validatingwebhookconfiguration shardgate")["webhooks"][0]["failurePolicy"]
            .take()
    };

    // A successor that never starts leaves the old plugin serving.
    cluster.run(
        "helm -n shardgate-system upgrade shardgate manifests/chart --reuse-values \
           --set webhook.validationFailsOpen=true,plugin.extraArgs={--no-such-flag}",
    );
    assert_eq!(validation(), "Ignore");
    await_words(&cluster, "doctor", &["the plugin is not running"]);
    cluster.create(&pod("meanwhile", json!({SHARED: 1}))).unwrap();
    cluster.await_running("meanwhile");
    assert_ne!(cluster.devices_inside("meanwhile"), before.1, "the old pod still counts");
    assert_eq!(taints(), "");

    cluster.run("helm -n shardgate-system rollback shardgate 1");
    cluster.await_shardgate();
    assert_eq!(validation(), "Fail");
    cluster.create(&pod("back", json!({SHARED: 1}))).unwrap();
    cluster.await_running("back");
    await_words(&cluster, "status", &["default/old", "default/meanwhile", "default/back"]);
    assert_eq!(taints(), "");

    // A stopped kubelet cannot report, so the taint is still there when the uninstall begins.
    cluster.run("pkill -STOP --pidfile /run/kubelet.unit");
    cluster.run("kubectl annotate node node-1 shardgate.dev/cordon=1");
    await_true("the taint", || !taints().is_empty());
    cluster
        .run(&format!("{UNINSTALL} & sleep 1; pkill -CONT --pidfile /run/kubelet.unit; wait $!"));
    let kinds = "all,configmaps,secrets,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,\
        pdb,resourcequotas,mutatingwebhookconfigurations,validatingwebhookconfigurations,validatingadmissionpolicies,validatingadmissionpolicybindings";
    await_true("everything to go", || {
        !cluster.run(&format!("kubectl get {kinds} -A -o name")).contains("shardgate")
    });
    assert_eq!((taints(), (container(), cluster.devices_inside("old"))), (String::new(), before));
    dry_run(&cluster, &pod("accelerated", json!({SHARED: 1}))).unwrap();
    cluster.create(&pod("plain", json!({}))).unwrap();
    cluster.await_running("plain");

    cluster.run("kubectl taint node node-1 shardgate.dev/relayout:NoSchedule");
    await_words(&cluster, "doctor", &["not installed", "no plugin is there to lift its taint"]);
    cluster.run("kubectl shardgate pre-uninstall");
    assert_eq!(taints(), "");
}

#[test]
#[ignore = "needs a cluster"]
fn each_half_works_alone_and_amd_needs_no_privilege() {
    let cluster = Cluster::for_story(Setup::DEFAULT);
    cluster.simulate_cards();
    cluster.node(1).install_cards("amd", CARDS);
    let helm = "helm upgrade --install shardgate manifests/chart -n elsewhere --create-namespace --wait --set";
    cluster.run(&format!("{helm} webhook.enabled=false,plugin.privileged=false"));
    assert!(!cluster.get("-n elsewhere pods").to_string().contains("\"privileged\""));
    let accelerated = pod("p", json!({"amd.com/gpu.shared": 1}));
    cluster.create(&accelerated).unwrap();
    assert!(cluster.await_running("p")["spec"]["runtimeClassName"].is_null());
    assert_eq!(cluster.devices_inside("p"), "/dev/dri/card5 /dev/dri/renderD133 /dev/kfd");
    await_words(&cluster, "doctor", &["ok    webhook: switched off", "ok    devices: 2 healthy"]);

    cluster.run(&format!("{helm} plugin.enabled=false; kubectl delete pod p"));
    await_true("the class", || {
        dry_run(&cluster, &accelerated).is_ok_and(|it| it["spec"]["runtimeClassName"] == "amd")
    });
    await_words(&cluster, "doctor", &["ok    webhook: 2 replicas", "ok    plugin: switched off"]);
    cluster.run("helm -n elsewhere uninstall shardgate --wait");
    await_true("plain admission", || {
        dry_run(&cluster, &accelerated).is_ok_and(|it| it["spec"]["runtimeClassName"].is_null())
    });
}
