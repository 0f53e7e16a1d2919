//! The scheduler spreads pods over the nodes, and our commands see all of them.

use std::collections::BTreeMap;

use serde_json::json;
use shardgate_tests::{Hardware, assert_says, await_true, yaml};

use super::{AMD, Holder, Kind, cards_inside, cluster, slice};
use crate::operator::await_words;
use crate::{SHARED, pod};

#[test]
#[ignore = "needs a cluster"]
fn pods_of_each_kind_fill_every_node_and_see_only_its_card() {
    let cluster = cluster();
    // Each fits only on a node that the larger ones have left free.
    for (number, mib) in [(3, 29000), (2, 19000), (1, 9000)] {
        let name = format!("slice-{mib}");
        cluster.create(&slice(&name, mib)).unwrap();
        assert_eq!(cluster.await_running(&name)["spec"]["nodeName"], cluster.node(number).name);
        assert_eq!(cards_inside(&cluster, &name), Kind::Slice.card_on(&cluster.node(number)));
        assert_eq!(cluster.inside(&name, "echo $CUDA_DEVICE_MEMORY_LIMIT"), format!("{mib}m"));
    }
    for (kind, on_each_node) in [(Kind::Whole, 1), (Kind::Shared, 2)] {
        let names = (0..3 * on_each_node).map(|number| format!("{kind:?}-{number}").to_lowercase());
        let names = Vec::from_iter(names);
        names.iter().for_each(|name| drop(cluster.create(&kind.pod(name)).unwrap()));
        let mut counts = BTreeMap::new();
        for name in &names {
            let placed = cluster.await_running(name);
            let node =
                cluster.nodes().find(|node| placed["spec"]["nodeName"] == node.name).unwrap();
            assert_eq!(cards_inside(&cluster, name), kind.card_on(&node), "{name}");
            *counts.entry(node.number).or_insert(0) += 1;
        }
        assert_eq!(Vec::from_iter(counts.into_values()), [on_each_node; 3], "{kind:?}");
    }
    cluster.create(&pod("amd", json!({AMD: 1}))).unwrap();
    assert_eq!(cluster.await_running("amd")["spec"]["nodeName"], "node-3");
    assert_eq!(cluster.devices_inside("amd"), "/dev/dri/card4 /dev/dri/renderD132 /dev/kfd");

    // The webhook judges a size by the largest device of any node.
    let warning = cluster.create(&slice("huge", 31000)).unwrap();
    assert_says(
        &warning,
        &["needs 31000 MiB on one device; the largest that it may use has", "on node-3"],
    );
    for kind in Kind::ALL {
        let name = format!("late-{}", kind as u8);
        assert!(!cluster.create(&kind.pod(&name)).unwrap().contains("Warning"));
        await_true("the scheduler's verdict", || {
            let events = cluster.run(&format!("kubectl events --for pod/{name}"));
            events.contains("0/3 nodes are available")
        });
    }
}

#[test]
#[ignore = "needs a cluster"]
fn status_and_doctor_cover_every_node_and_blame_only_the_faulty_one() {
    let cluster = cluster();
    Holder::start_all(&cluster, cluster.nodes());
    let holders = |node: &str| {
        let shown = yaml(&cluster.run(&format!("kubectl shardgate status {node} -o json")));
        let nodes = shown.as_array().unwrap().iter();
        let devices = nodes.flat_map(|node| node["devices"].as_array().unwrap());
        let holders = devices.flat_map(|device| device["holders"].as_array().unwrap());
        Vec::from_iter(holders.map(|holder| holder["pod"].as_str().unwrap())).join(" ")
    };
    let all = "whole-1 shared-1 slice-1 whole-2 shared-2 slice-2 whole-3 shared-3 slice-3";
    await_true("every holder", || holders("") == all);
    assert_eq!(holders("node-2"), "whole-2 shared-2 slice-2");
    let healthy = ["ok    plugin: registered on 3 nodes", "ok    devices: 10 healthy and offered"];
    await_words(&cluster, "doctor", &healthy);

    let cards = format!("{}.cards", Hardware::of("nvidia").library.0);
    cluster.node(2).run(&format!("sed -i 2s/ok/sick/ {cards}"));
    cluster.node(2).await_allocatable(SHARED, 0);
    let report = cluster.try_run("kubectl shardgate doctor", "").unwrap_err();
    assert_says(&report, &["FAIL  devices (node-2): nvidia 1 is unhealthy"]);
    assert_eq!(report.matches("FAIL").count(), 1, "{report}");
    let status = cluster.try_run("kubectl shardgate status", "").unwrap_err();
    assert_says(&status, &["node-2, nvidia 1: "]);
    assert_eq!(status.matches(" unhealthy ").count(), 1, "{status}");
    cluster.run("kubectl shardgate status node-3");
}
