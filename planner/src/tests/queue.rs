//! Whose turn it is, and what a pod that cannot run may cost the others.

use super::*;

#[test]
fn an_empty_device_goes_back_at_once_for_a_pod_that_waits_for_whole_ones() {
    let mut cluster = Cluster::new(&[("a", 4)]);
    for (name, device) in [("used", "a0"), ("x", "a1"), ("y", "a2")] {
        cluster.hold(name, device);
    }
    cluster.run_slice("s", 1, "a0");
    cluster.whole("too-large", 4);
    assert_eq!(cluster.plan(), "");
    cluster.whole("w", 2);
    assert_eq!([cluster.plan(), cluster.plan()], ["release x", ""]);
}

#[test]
fn the_last_device_goes_to_the_higher_priority_and_then_to_the_older_pod() {
    for (whole_is_older, priority_of_whole, is_reserved) in
        [(true, 0, false), (false, 0, true), (false, 1, false), (true, -1, true)]
    {
        for is_free in [true, false] {
            let mut cluster = Cluster::new(&[("a", 1)]);
            if !is_free {
                cluster.run_whole("holder", "a0");
            }
            cluster.slice("s", 1);
            cluster.whole("w", 1)["spec"]["priority"] = json!(priority_of_whole);
            if whole_is_older {
                cluster.slice("s", 1);
            }
            let actions = cluster.plan();
            assert_eq!(!actions.is_empty(), is_reserved, "{whole_is_older} {priority_of_whole}");
        }
    }
}

#[test]
fn what_preemption_frees_is_left_to_the_pod_that_it_was_freed_for() {
    let mut cluster = Cluster::new(&[("a", 2)]);
    cluster.run_whole("victim", "a0");
    cluster.run_whole("slow-victim", "a1");
    cluster.slice("batch", 1);
    assert_eq!(cluster.plan(), "reserve any");
    let urgent = cluster.whole("urgent", 2);
    urgent["spec"]["priority"] = json!(1000);
    urgent["status"] = json!({});
    assert_eq!(cluster.plan(), "delete r1");
    cluster.pod("urgent")["status"]["nominatedNodeName"] = json!("a");
    cluster.end("victim");
    cluster.device("a0")["state"] = json!("free");
    assert_eq!([cluster.plan(), cluster.after(60)], ["", ""]);
}

#[test]
fn a_free_device_is_left_to_a_pod_that_may_be_about_to_preempt_beside_it() {
    for (priority, expected) in [(1000, ""), (0, "reserve a1")] {
        let mut cluster = Cluster::new(&[("a", 2)]);
        cluster.run_whole("victim", "a0");
        let untried = cluster.whole("untried", 2);
        untried["spec"]["priority"] = json!(priority);
        untried["status"] = json!({});
        cluster.slice("batch", 1);
        assert_eq!(cluster.plan(), expected);
    }
}

#[test]
fn a_pod_that_no_scheduler_looks_at_loses_its_turn() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.run_whole("holder", "a0");
    cluster.whole("forgotten", 1)["status"] = json!({});
    cluster.slice("s", 1);
    assert_eq!([cluster.plan(), cluster.after(15)], ["", "reserve any"]);
}

#[test]
fn a_pod_that_waits_for_other_nodes_holds_no_slice_back() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.run_whole("holder", "a0");
    cluster.whole("elsewhere", 1)["spec"]["nodeSelector"] = json!({"host": "b"});
    for number in 0..300 {
        cluster.whole(&format!("too-large-{number}"), 2);
    }
    let missing = json!([{"labelSelector": {"matchLabels": {"app": "x"}}, "topologyKey": "host"}]);
    cluster.whole("lonely", 1)["spec"]["affinity"] =
        json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": missing}});
    cluster.pod("lonely")["metadata"]["namespace"] = json!("other");
    cluster.slice("s", 1);
    assert_eq!(cluster.plan(), "reserve any");
}

#[test]
fn nothing_is_reserved_for_a_pod_that_cannot_run_or_has_not_been_tried() {
    let edits: [fn(&mut Cluster); 6] = [
        |it| it.pod("s")["status"] = json!({}),
        |it| it.pod("s")["spec"]["schedulingGates"] = json!([{"name": "wait"}]),
        |it| it.pod("s")["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z"),
        |it| {
            it.pod("s")["spec"]["volumes"] =
                json!([{"name": "v", "persistentVolumeClaim": {"claimName": "missing"}}]);
        },
        |it| it.request("s")["capacity"]["requests"]["memory"] = json!("1001Mi"),
        |it| it.request("s")["deviceClassName"] = json!("other"),
    ];
    for (row, edit) in edits.iter().enumerate() {
        let mut cluster = Cluster::new(&[("a", 1)]);
        cluster.slice("s", 1);
        edit(&mut cluster);
        assert_eq!(cluster.plan(), "", "{row}");
    }
}

/// Binds and withdraws as a cluster would, and never places the slice. Returns each second's device.
fn devices_held(cluster: &mut Cluster, seconds: usize) -> Vec<String> {
    let mut held = Vec::new();
    for _ in 0..seconds {
        cluster.after(1);
        let pods = cluster.pods.clone();
        for device in cluster.devices.values_mut().flatten() {
            let wants = |pod: &Value| {
                pod["metadata"]["annotations"]["shardgate.dev/wanted-device"] == device["name"]
            };
            let new = pods.iter().find(|(_, pod)| wants(pod));
            let old = device["reservation"].as_str().and_then(|name| pods.get_key_value(name));
            let is_released = |pod: &Value| pod["metadata"].to_string().contains("released");
            device["reservation"] = json!(new.or(old).map(|(name, _)| name));
            device["state"] = json!(match new.or(old) {
                Some((_, pod)) if is_released(pod) => "withdrawn",
                Some(_) => "reserved",
                None => "free",
            });
            if let Some((name, _)) = new {
                let device = device["name"].as_str().unwrap();
                cluster.pods.get_mut(name).unwrap()["spec"]["nodeName"] = json!(device[..1]);
                held.push(device.to_owned());
            }
        }
    }
    held
}

#[test]
fn a_pod_that_the_scheduler_never_places_tries_each_node_and_then_ever_more_rarely() {
    let mut cluster = Cluster::new(&[("a", 2), ("b", 2)]);
    cluster.slice("s", 1);
    let first = devices_held(&mut cluster, 40);
    assert_eq!([&first[0], &first[first.len() - 1]], ["a0", "b0"]);
    devices_held(&mut cluster, 1200);
    let seconds = devices_held(&mut cluster, 2000).len();
    assert!((1..100).contains(&seconds), "{seconds}");
}

#[test]
fn a_selector_that_we_cannot_read_is_tried_on_each_device() {
    let mut cluster = Cluster::new(&[("a", 3)]);
    cluster.slice("s", 1);
    cluster.request("s")["selectors"] = json!([{"cel": {"expression": "1 + 1 == 2"}}]);
    let held = std::collections::BTreeSet::from_iter(devices_held(&mut cluster, 45));
    assert_eq!(Vec::from_iter(held), ["a0", "a1", "a2"]);
}

#[test]
fn a_whole_device_pod_that_the_scheduler_never_places_stops_blocking_a_free_device() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.whole("w", 1);
    cluster.slice("s", 1);
    assert_eq!([cluster.plan(), cluster.after(15)], ["", "reserve a0"]);
}

#[test]
fn one_namespace_gets_a_limited_number_of_pending_reservations() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.run_whole("holder", "a0");
    for number in 0..300 {
        cluster.slice(&format!("s{number}"), 1000);
    }
    assert_eq!(cluster.plan().matches("reserve").count(), 32);
    cluster.slice("other", 1000)["metadata"]["namespace"] = json!("other");
    let mut snapshot = cluster.snapshot();
    let renamed = snapshot
        .claims
        .iter()
        .map(|(key, claim)| (key.replace("team/other", "other/other"), claim.clone()));
    snapshot.claims = renamed.collect();
    assert_eq!(plan(&snapshot, &mut Timers::default(), Duration::ZERO).actions.len(), 1);
}
