//! Install, upgrade and uninstall.

use serde_json::json;
use shardgate_tests::{CARDS, Cluster, Machine, await_true};

use super::operator::await_words;
use super::{OURS, SHARED, dry_run, pod};

const UNINSTALL: &str = "helm -n shardgate-system uninstall shardgate --wait";

#[test]
#[ignore = "needs a cluster"]
fn a_pod_outlives_an_upgrade_from_the_released_chart_and_an_uninstall_which_leaves_nothing() {
    let cluster = Cluster::start();
    cluster.simulate_cards();
    cluster.run("ctr -n k8s.io images tag $(ctr -n k8s.io images ls -q | grep library/shardgate: | sed 'p;s/:.*/:next/')");
    // Without this variable, the released chart runs today's binaries.
    let released = std::env::var_os("SHARDGATE_RELEASED_BINARIES");
    if let Some(binaries) = &released {
        cluster.import_binaries(binaries.as_ref());
    }
    let helm = "helm upgrade --install shardgate -n shardgate-system --create-namespace";
    cluster.run(&format!(
        "{helm} tests/released/shardgate-0.1.0.tgz -f manifests/examples/simulated.yaml"
    ));
    cluster.await_shardgate();
    cluster.create(&pod("old", json!({SHARED: 1}))).unwrap();
    let container =
        || cluster.await_running("old")["status"]["containerStatuses"][0]["containerID"].take();
    let program =
        cluster.run(&format!("{OURS} exec ds/shardgate-plugin -- shardgate-plugin serve -h"));
    assert_eq!(program.contains("--gfd-labels"), released.is_none(), "the wrong binaries run");
    let before = (container(), cluster.devices_inside("old"));

    cluster.run(&format!("{helm} manifests/chart --reuse-values --set image.tag=next"));
    cluster.await_shardgate();
    let images = format!("{OURS} get pods -o jsonpath='{{..spec.containers[*].image}}'");
    await_true("the new image", || cluster.run(&images) == ["shardgate:next"; 3].join(" "));
    cluster.await_allocatable(SHARED, 20);
    cluster.create(&pod("new", json!({SHARED: 1}))).unwrap();
    assert_eq!(cluster.await_running("new")["spec"]["runtimeClassName"], "nvidia");
    assert_ne!(cluster.devices_inside("new"), before.1, "the old pod still counts");
    await_words(&cluster, "status", &["default/old", "default/new"]);

    // At the worst moment, and as the manual says.
    let taints = || cluster.run("kubectl get node node-1 -o jsonpath={.spec.taints}");
    cluster.run("kubectl shardgate cordon node-1 1");
    await_true("the taint", || !taints().is_empty());
    cluster.run(&format!(
        "{OURS} delete daemonset shardgate-plugin --cascade=foreground; {UNINSTALL}"
    ));
    let kinds = "all,configmaps,secrets,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,\
        pdb,resourcequotas,mutatingwebhookconfigurations,validatingadmissionpolicies,validatingadmissionpolicybindings";
    await_true("everything to go", || {
        !cluster.run(&format!("kubectl get {kinds} -A -o name")).contains("shardgate")
    });
    assert_eq!((taints(), (container(), cluster.devices_inside("old"))), (String::new(), before));
    dry_run(&cluster, &pod("accelerated", json!({SHARED: 1}))).unwrap();
    cluster.create(&pod("plain", json!({}))).unwrap();
    cluster.await_running("plain");

    cluster.run("kubectl taint node node-1 shardgate.dev/relayout:NoSchedule");
    await_words(&cluster, "doctor", &["not installed", "no plugin is there to lift its taint"]);
}

#[test]
#[ignore = "needs a cluster"]
fn each_half_works_alone_and_amd_needs_no_privilege() {
    let (cluster, machine) = (Cluster::start(), Machine::new(""));
    machine.install("amd", "", CARDS);
    cluster.simulate_cards();
    cluster.add_nodes("/dev/dri/{card{4,5},renderD13{2,3}}");
    cluster.fit(&machine);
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
