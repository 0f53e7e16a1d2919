//! The node's pool of ResourceSlices, at the limits that the manual allows.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, await_true};

use super::{await_published, cluster, delete_pods, slice, values};
use crate::OURS;

/// The usual five devices, and NVIDIA's with the indexes 4 to `last`.
fn values_up_to(last: u32) -> String {
    let mut values = values(json!({"mode": "dynamic", "shards": 20}));
    values["config"]["node"]["settlePeriod"] = json!("10m");
    let added = (4..=last).map(|index| {
        let (name, memory) = match index {
            7 => ("Tiny".to_owned(), 1),
            8 => ("图形处理器".repeat(6), 8000),
            _ => ("Many".to_owned(), 8000),
        };
        json!({"manufacturer": "nvidia", "index": index, "name": name, "memory": memory,
            "uuid": format!("GPU-sim-{index}"), "appendix": {"minor_number": index}})
    });
    values["plugin"]["inventory"].as_array_mut().unwrap().extend(added);
    let rules = [(4, 1), (5, 2), (6, 1000)].map(|(index, shards)| {
        json!({"match": {"vendor": "nvidia", "index": index}, "mode": "dynamic", "shards": shards})
    });
    values["config"]["devices"].as_array_mut().unwrap().extend(rules);
    values.to_string()
}

/// A new pod has the new inventory at once, and must take over the slices of the old one.
fn install(cluster: &Cluster, values: &str) {
    cluster.install(values);
    cluster.run(&format!("{OURS} rollout restart daemonset"));
    cluster.await_shardgate();
}

/// Waits until the slices are one complete generation. Returns the first one's metadata.
#[track_caller]
fn await_pool(cluster: &Cluster, devices: usize, slices: usize) -> Value {
    await_published(cluster, devices);
    let stored = || cluster.get("resourceslices")["items"].as_array().unwrap().clone();
    await_true(&format!("a pool of {slices} slices"), || {
        let stored = stored();
        let pools = Vec::from_iter(stored.iter().map(|slice| &slice["spec"]["pool"]));
        pools.len() == slices
            && pools.iter().all(|pool| *pool == pools[0] && pool["resourceSliceCount"] == slices)
    });
    stored()[0]["metadata"].clone()
}

#[track_caller]
fn run_on(cluster: &Cluster, index: u32, mib: u64) {
    let name = format!("on-{index}");
    let mut pod = slice(&name, mib);
    pod["metadata"]["annotations"] = json!({"nvidia.com/devices": index.to_string()});
    cluster.create(&pod).unwrap();
    cluster.await_running(&name);
    assert_eq!(cluster.inside(&name, "ls /dev/nvidia[0-9]*"), format!("/dev/nvidia{index}"));
}

#[test]
#[ignore = "needs a cluster"]
fn any_number_of_devices_and_shards_is_published() {
    let cluster = &cluster();
    cluster.node(1).add_device_nodes("/dev/nvidia{4..254}");
    install(cluster, &values_up_to(254));
    cluster.await_allocatable("nvidia.com/gpu", 255);
    // A node cannot run so many reservations, but an upgrade from 0.2.0 finds every device open.
    cluster.run(
        r#"pkill -STOP --full '^shardgate-plugin serve'
           sed -i 's/"isOpen": false/"isOpen": true/; s/"id": "active"/"id": "retired"/' /var/lib/shardgate/ledger.json
           pkill -KILL --full '^shardgate-plugin serve'"#,
    );
    let first = await_pool(cluster, 256, 3);

    // The devices are sorted by size. So 131 is the first of the second slice, and 3 is in the third.
    for (index, mib) in [(4, 10), (131, 8000), (132, 10), (3, 10)] {
        run_on(cluster, index, mib);
    }
    cluster.run("kubectl delete $(kubectl get resourceslices -o name | tail -1)");
    await_pool(cluster, 256, 3);
    delete_pods(cluster);

    install(cluster, &values_up_to(3));
    assert_eq!(await_pool(cluster, 5, 1)["uid"], first["uid"]);
    run_on(cluster, 3, 10);
}
