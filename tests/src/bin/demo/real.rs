//! The demo on a real API server, scheduler, kubelet and containerd.

use shardgate_tests::Cluster;

use crate::{EXAMPLES, example, report};

pub(crate) fn run(values: &str) {
    println!("Starting a throwaway cluster, with simulated NVIDIA and AMD cards.");
    let cluster = Cluster::start();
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
    println!("\nTearing the cluster down.");
}
