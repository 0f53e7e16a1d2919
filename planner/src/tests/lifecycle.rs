//! A reservation from its creation to its end.

use shardgate_core::view::View;

use super::*;

#[test]
fn a_device_is_reserved_used_withdrawn_and_only_then_given_back() {
    let mut cluster = Cluster::new(&[("a", 2)]);
    cluster.slice("s", 600);
    assert_eq!(cluster.plan(), "reserve a0");
    assert_eq!(cluster.plan(), "");
    cluster.pod("r1")["spec"]["nodeName"] = json!("a");
    assert_eq!(cluster.plan(), "", "the plugin has not reported it yet");
    cluster.hold("r1", "a0");
    cluster.run_slice("s", 600, "a0");
    assert_eq!(cluster.after(60), "");
    cluster.end("s");
    assert_eq!([cluster.plan(), cluster.after(4), cluster.after(1)], ["", "", "release r1"]);
    assert_eq!(cluster.after(60), "", "it is still published");
    cluster.device("a0")["state"] = json!("withdrawn");
    assert_eq!([cluster.plan(), cluster.after(1)], ["", "delete r1"]);
}

#[test]
fn a_released_device_is_kept_for_a_claim_that_has_it_or_needs_it() {
    for is_allocated in [true, false] {
        let mut cluster = Cluster::new(&[("a", 2)]);
        cluster.hold("r", "a1");
        assert_eq!([cluster.plan(), cluster.after(5)], ["", "release r"]);
        cluster.device("a1")["state"] = json!("withdrawn");
        cluster.plan();
        if is_allocated {
            cluster.run_slice("s", 1, "a1");
        } else {
            cluster.slice("s", 1);
        }
        assert_eq!(cluster.after(1), "keep r");
    }
}

#[test]
fn an_unusable_device_goes_back_as_soon_as_it_is_empty() {
    let mut cluster = Cluster::new(&[("a", 2)]);
    cluster.hold("r", "a0");
    cluster.run_slice("old", 1, "a0");
    cluster.device("a0")["usable"] = json!(false);
    cluster.slice("new", 1);
    assert_eq!(cluster.plan(), "reserve a1");
    cluster.end("old");
    assert_eq!(cluster.plan(), "release r");
}

#[test]
fn an_evicted_reservation_is_finished_once_the_id_is_retired_and_its_device_still_serves() {
    let mut cluster = Cluster::new(&[("a", 2)]);
    cluster.hold("r", "a0");
    cluster.run_slice("old", 1, "a0");
    cluster.pod("r")["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
    assert_eq!(cluster.after(20), "");
    cluster.device("a0")["reservation"] = json!(null);
    assert_eq!(cluster.plan(), "delete r");
    cluster.slice("new", 1);
    assert_eq!(cluster.plan(), "");
}

#[test]
fn a_node_that_fails_reservations_gets_them_ever_more_slowly() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.slice("s", 1);
    assert_eq!(cluster.plan(), "reserve a0");
    for pause in [1, 2, 4] {
        cluster.pod("r1")["spec"]["nodeName"] = json!("a");
        cluster.pod("r1")["status"] = json!({"phase": "Failed"});
        assert_eq!(cluster.plan(), "delete r1");
        assert_eq!([cluster.after(pause - 1), cluster.after(1)], ["", "reserve a0"]);
    }
}

#[test]
fn a_reservation_that_got_no_dynamic_device_is_deleted() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.hold("r", "a0");
    cluster.devices.get_mut("a").unwrap().clear();
    assert_eq!([cluster.plan(), cluster.after(14), cluster.after(1)], ["", "", "delete r"]);
}

#[test]
fn a_pending_reservation_goes_with_its_pod() {
    let mut cluster = Cluster::new(&[]);
    cluster.slice("s", 1);
    assert_eq!(cluster.plan(), "reserve any");
    cluster.end("s");
    assert_eq!(cluster.plan(), "delete r1");
}

#[test]
fn nothing_is_done_while_a_part_of_the_cluster_is_unknown() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.hold("r", "a0");
    cluster.device("a0")["usable"] = json!(false);
    for claims in [View::Pending, View::Stale(Default::default())] {
        let snapshot = Snapshot { claims, ..cluster.snapshot() };
        assert_eq!(plan(&snapshot, &mut Timers::default(), Duration::ZERO).actions, []);
    }
    assert_eq!(cluster.plan(), "release r");
}
