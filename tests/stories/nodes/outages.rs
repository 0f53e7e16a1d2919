//! A node goes away without a word, with a plugin and a replica of the webhook on it.

use shardgate_tests::{Cluster, assert_says, await_true};

use super::{Holder, Kind, WHOLE, await_offers, cards_inside, cluster, container_of, on};
use crate::operator::await_words;

#[test]
#[ignore = "needs a cluster"]
fn the_others_serve_while_a_node_has_no_power_and_it_serves_again_afterwards() {
    let cluster = cluster();
    let lost = cluster.node(3);
    let others = Holder::start_all(&cluster, [cluster.node(1), cluster.node(2)]);
    let own = Holder::start_all(&cluster, [cluster.node(3)]);
    let slice = &own[Kind::Slice as usize];

    lost.power_off();
    the_others_serve_without_node_3(&cluster);
    lost.power_on();

    // The claim is prepared again, from what the plugin had stored.
    await_true("a new container", || container_of(&cluster, &slice.name) != slice.container);
    assert_eq!(cards_inside(&cluster, &slice.name), slice.card);
    assert_eq!(cluster.inside(&slice.name, "echo $CUDA_DEVICE_MEMORY_LIMIT"), "4000m");
    // After a boot, the kubelet fails the pods that it admits before any device plugin is there.
    cluster.run("kubectl delete pods whole-3 shared-3 slice-3");
    await_all_well(&cluster);
    await_offers(&lost);
    Holder::start_all(&cluster, [lost]);
    others.iter().for_each(|holder| holder.assert_untouched(&cluster));
}

#[test]
#[ignore = "needs a cluster"]
fn a_node_without_a_network_keeps_its_pods_and_catches_up_afterwards() {
    let cluster = cluster();
    let lost = cluster.node(3);
    let holders = Holder::start_all(&cluster, cluster.nodes());

    lost.unplug();
    cluster.run("kubectl annotate node node-3 shardgate.dev/cordon=GPU-00000030-0000-4000-8000-00000000cafe");
    the_others_serve_without_node_3(&cluster);
    lost.plug_in();

    lost.await_ready("True");
    lost.await_allocatable(WHOLE, 1);
    cluster.run("kubectl shardgate uncordon node-3 nvidia/0");
    await_all_well(&cluster);
    holders.iter().for_each(|holder| holder.assert_untouched(&cluster));
    for kind in [Kind::Shared, Kind::Slice] {
        let name = format!("after-{}", kind as u8);
        cluster.create(&on(&lost, kind.pod(&name))).unwrap();
        Holder::running(&cluster, name, kind.card_on(&lost));
    }
}

fn the_others_serve_without_node_3(cluster: &Cluster) {
    cluster.node(3).await_ready("Unknown");
    let serving = cluster.node(2);
    for kind in [Kind::Shared, Kind::Slice] {
        let name = format!("meanwhile-{}", kind as u8);
        // The API server may still try a connection to the replica that is gone.
        await_true("admission", || cluster.create(&on(&serving, kind.pod(&name))).is_ok());
        Holder::running(cluster, name, kind.card_on(&serving));
    }
    let status = cluster.try_run("kubectl shardgate status", "").unwrap_err();
    assert_says(
        &status,
        &["default/whole-1", "default/whole-2", "node-3: the plugin cannot be asked"],
    );
    assert!(!status.contains("default/whole-3"), "{status}");
    let findings = [
        "note  plugin (node-3): the node is not ready",
        "ok    plugin: registered on 2 nodes",
        "ok    devices: 6 healthy and offered",
    ];
    assert_says(&cluster.run("kubectl shardgate doctor"), &findings);
}

fn await_all_well(cluster: &Cluster) {
    let findings = [
        "ok    webhook: 3 replicas",
        "ok    plugin: registered on 3 nodes",
        "ok    devices: 10 healthy and offered",
    ];
    await_words(cluster, "doctor", &findings);
}
