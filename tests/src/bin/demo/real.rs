//! The demo on a real API server, scheduler, kubelet and containerd.

use serde_json::json;
use shardgate_tests::{Cluster, Setup, await_true, yaml};

use crate::{EXAMPLES, example, report};

pub(crate) fn run(values: &str) {
    println!("Starting a throwaway cluster, with simulated NVIDIA and AMD cards.");
    let cluster = Cluster::start(Setup::DEFAULT);
    cluster.simulate_cards();
    println!("Installing manifests/chart with manifests/examples/simulated.yaml.");
    cluster.install(values);
    // Until the kubelet has reported them, the webhook would warn that no node offers these.
    for (resource, ids) in
        [("nvidia.com/gpu.shared", 20), ("nvidia.com/gpu", 1), ("amd.com/gpu.shared", 10)]
    {
        cluster.await_allocatable(resource, ids);
    }
    println!("Applying manifests/examples/pods.\n");
    println!("{}", cluster.run("kubectl apply -f manifests/examples/pods"));
    for name in EXAMPLES {
        let stored = cluster.await_running(name);
        report(&example(name), &stored, ("sees", &cluster.devices_inside(name)));
    }
    slices_of_any_size(&cluster, values);
    println!("\nTearing the cluster down.");
}

/// The shared pod is on device 0, so device 1 is free to change its mode.
fn slices_of_any_size(cluster: &Cluster, values: &str) {
    println!("\nMoving nvidia 1 to `mode: dynamic`, while those pods run.");
    let mut values = yaml(values);
    let rule = json!({
        "match": {"vendor": "nvidia", "index": 1},
        "mode": "dynamic",
        "allocation": "cdi",
        "enforcer": {"required": false},
    });
    values["config"]["devices"].as_array_mut().unwrap().insert(0, rule);
    values["config"]["admission"]["dialects"] = json!(["hami"]);
    cluster.install(&values.to_string());
    await_true("the device", || cluster.run("kubectl get node -o yaml").contains("dynamicMib"));
    await_true("the webhook to know of it", || {
        cluster.try_run("kubectl create --dry-run=server -f manifests/examples/dynamic", "").is_ok()
    });
    println!("Applying manifests/examples/dynamic.\n");
    println!("{}", cluster.run("kubectl apply -f manifests/examples/dynamic"));
    for name in ["any-size", "hami"] {
        cluster.await_running(name);
        println!("\npod/{name}\n  sees       {}", cluster.devices_inside(name));
        let limits = cluster.inside(name, "env | grep -E '^CUDA_DEVICE_(MEMORY|SM)_LIMIT=' | sort");
        println!("  limits     {}", limits.replace('\n', " "));
    }
    await_true("the holders", || cluster.run("kubectl shardgate status").contains("default/hami"));
    println!("\n$ kubectl shardgate status\n{}", cluster.run("kubectl shardgate status"));
}
