//! The demo on a real API server, scheduler, kubelet and containerd.

use shardgate_tests::Cluster;

use crate::{EXAMPLES, example, report};

pub(crate) fn run(values: &str) {
    println!("Starting a throwaway cluster, with simulated NVIDIA and AMD cards.");
    let cluster = Cluster::start();
    cluster.simulate_cards();
    println!("Installing manifests/chart with manifests/examples/simulated.yaml.");
    cluster.install(values);
    println!("Applying manifests/examples/pods.\n");
    println!("{}", cluster.run("kubectl apply -f manifests/examples/pods"));
    for name in EXAMPLES {
        let stored = cluster.await_running(name);
        report(&example(name), &stored, ("sees", &cluster.devices_inside(name)));
    }
    println!("\nTearing the cluster down.");
}
