//! Another plugin that takes one of our resources. The kubelet tells neither of the other.
//! And a resource that the Node still counts, though no plugin serves it.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Rival, assert_says, await_true};

use super::operator::await_words;
use super::{OURS, SHARED, as_plugin, installed, pod, simulated};

const WHOLE: &str = "nvidia.com/gpu";

fn contested() -> (Cluster, Rival) {
    let cluster = installed(&simulated());
    cluster.await_allocatable(SHARED, 20);
    let rival = Rival::register(&cluster.plugin_dir(), SHARED);
    cluster.await_allocatable(SHARED, 1);
    await_words(&cluster, "doctor", &["serves nvidia.com/gpu.shared too"]);
    (cluster, rival)
}

#[test]
#[ignore = "needs a cluster"]
fn a_resource_that_another_plugin_took_comes_back() {
    let (cluster, rival) = contested();
    drop(rival);
    cluster.await_allocatable(SHARED, 20);
    cluster.create(&pod("after", json!({SHARED: 1}))).unwrap();
    cluster.await_running("after");
}

#[test]
#[ignore = "needs a cluster"]
fn a_new_list_of_ours_takes_the_resource_back() {
    let (cluster, rival) = contested();
    cluster.run("kubectl shardgate cordon node-1 nvidia/0");
    cluster.await_allocatable(SHARED, 10);
    cluster.create(&pod("beside", json!({SHARED: 1}))).unwrap();
    cluster.await_running("beside");
    cluster.run("kubectl delete pod beside --grace-period=1");
    drop(rival);
    a_reimaged_node_stops_counting_what_nobody_serves(&cluster);
    only_counts_that_nobody_serves_are_zeroed(&cluster);
}

/// The machine comes back with a fresh disk and another mode, and keeps its Node.
fn a_reimaged_node_stops_counting_what_nobody_serves(cluster: &Cluster) {
    cluster.await_allocatable(WHOLE, 1);
    cluster.run(
        "pkill -STOP --pidfile /run/kubelet.unit; pkill -KILL --full '^shardgate-plugin serve'
         rm /var/lib/kubelet/device-plugins/{kubelet_internal_checkpoint,shardgate-*} /var/lib/shardgate/*.json
         helm upgrade shardgate manifests/chart -n shardgate-system --reuse-values \\
           --set-json 'config.devices=[{\"allocation\": \"cdi\", \"shards\": 2}]'",
    );
    cluster.node(1).restart("kubelet");
    cluster.await_allocatable(SHARED, 4);
    cluster.await_allocatable(WHOLE, 0);
    cluster.create(&pod("whole", json!({WHOLE: 1}))).unwrap();
    await_true("the pod to wait", || {
        cluster.run("kubectl events --for pod/whole").contains("Insufficient nvidia.com/gpu")
    });
}

fn only_counts_that_nobody_serves_are_zeroed(cluster: &Cluster) {
    let _rival = Rival::register(&cluster.plugin_dir(), "hygon.com/dcu");
    cluster.await_allocatable("hygon.com/dcu", 1);
    let patch = |name: &str, count: &str| {
        let status = json!({"status": {"capacity": {name: count}, "allocatable": {name: count}}});
        format!("patch node node-1 --subresource=status --type=merge -p '{status}'")
    };
    let kept = ["example.com/nic", "nvidia.com/gpu.sliced.units"];
    for name in kept.into_iter().chain(["nvidia.com/mig-1g.10gb"]) {
        cluster.run(&format!("kubectl {}", patch(name, "1")));
    }
    cluster.run(&format!("{OURS} rollout restart daemonset"));
    cluster.await_allocatable("nvidia.com/mig-1g.10gb", 0);
    let counts = allocatable(cluster);
    for name in kept.into_iter().chain(["hygon.com/dcu"]) {
        assert_eq!(counts[name], "1", "{name}");
    }

    cluster.await_shardgate();
    await_true("the old pod to end", || {
        cluster.run(&format!("{OURS} get pods -o name")).matches("plugin").count() == 1
    });
    // Unlike the plugin, kubectl reads the status before it patches it.
    cluster.run(
        "kubectl create clusterrole reader --verb=get --resource=nodes/status
         kubectl create clusterrolebinding reader --clusterrole=reader --group=system:serviceaccounts",
    );
    let as_plugin = as_plugin(cluster);
    for (name, count) in [(WHOLE, "8"), ("cpu", "0"), ("example.com/nic", "0")] {
        assert_says(&as_plugin(&patch(name, count)).unwrap_err(), &["may only zero"]);
    }
}

fn allocatable(cluster: &Cluster) -> Value {
    cluster.get("node node-1")["status"]["allocatable"].take()
}
