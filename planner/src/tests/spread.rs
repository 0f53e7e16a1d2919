use serde_json::json;
use shardgate_core::dra::{DRIVER, HoldSelector};

use super::Cluster;

fn add_replica(cluster: &mut Cluster, name: &str) {
    cluster.slice(name, 100);
    let selector = HoldSelector { key: name.into(), priority: None };
    cluster.request(name)["selectors"][1]["cel"]["expression"] = json!(selector.to_string());
    own(cluster, name);
}

fn own(cluster: &mut Cluster, name: &str) {
    let owner = json!({"apiVersion": "", "kind": "", "name": "", "uid": "web", "controller": true});
    cluster.pod(name)["metadata"]["ownerReferences"] = json!([owner]);
}

#[test]
fn replicas_get_different_devices_as_far_as_there_are_some() {
    let mut cluster = Cluster::new(&[("a", 3)]);
    cluster.fill("a0", &[(100, 0)]);
    own(&mut cluster, "a0-0");
    cluster.fill("a1", &[(100, 0)]);
    for name in ["w", "x", "y", "z"] {
        add_replica(&mut cluster, name);
    }
    assert_eq!(cluster.plan(), "hold a, reserve a2");
    assert_eq!(cluster.holds(), "w a1, x a2, y a0, z a1");
    assert_eq!(cluster.plan(), "");
}

#[test]
fn nothing_is_evicted_to_keep_them_apart() {
    let mut cluster = Cluster::new(&[("a", 2)]);
    cluster.fill("a0", &[(1000, -1)]);
    cluster.fill("a1", &[(100, 0)]);
    own(&mut cluster, "a1-0");
    add_replica(&mut cluster, "x");
    assert_eq!((cluster.victims(), cluster.holds()), ("".into(), "x a1".into()));
}

#[test]
fn a_claim_for_devices_of_one_size_gets_those_reserved() {
    let mut cluster = Cluster::new(&[("a", 3)]);
    cluster.device("a0")["memoryMib"] = json!(500);
    cluster.slice("pair", 100);
    let devices = &mut cluster.claims.get_mut("pair").unwrap()["spec"]["devices"];
    devices["requests"] = json!([devices["requests"][0], devices["requests"][0]]);
    devices["constraints"] = json!([{"matchAttribute": format!("{DRIVER}/memoryMib")}]);
    assert_eq!(cluster.plan(), "reserve a1, reserve a2");
}
