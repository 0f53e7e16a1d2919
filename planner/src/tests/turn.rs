use serde_json::json;

use super::Cluster;

/// The large pod came first, and small ones have taken its room.
fn overtaken() -> Cluster {
    let mut cluster = Cluster::new(&[("a", 2)]);
    cluster.fill("a0", &[(500, 0)]);
    cluster.slice("large", 900);
    cluster.fill("a1", &[(300, 0), (300, 0)]);
    cluster
}

#[test]
fn after_a_wait_it_gets_the_device_whose_pods_overtook_it() {
    let mut cluster = overtaken();
    assert_eq!((cluster.victims(), cluster.holds()), ("".into(), "".into()));
    cluster.after(30);
    assert_eq!((cluster.victims(), cluster.holds()), ("".into(), "large a1".into()));
    assert!(cluster.told("large").contains("smaller pods no longer get ahead"));
    cluster.end("a1-0");
    cluster.end("a1-1");
    assert_eq!((cluster.victims(), cluster.holds()), ("".into(), "large a1".into()));
}

#[test]
fn so_does_a_pod_that_may_not_preempt_and_one_for_a_whole_device() {
    for is_whole in [false, true] {
        let mut cluster = Cluster::new(&[("a", 1)]);
        let large = if is_whole { cluster.whole("large", 1) } else { cluster.slice("large", 900) };
        large["spec"]["priority"] = json!(1000);
        large["spec"]["preemptionPolicy"] = json!("Never");
        cluster.fill("a0", &[(300, 0)]);
        cluster.after(40);
        assert_eq!((cluster.victims(), cluster.holds()), ("".into(), "large a0".into()));
    }
}

#[test]
fn pods_that_never_end_do_not_block_their_device_for_good() {
    let mut cluster = overtaken();
    cluster.after(40);
    cluster.after(59);
    assert_eq!(cluster.holds(), "large a1");
    cluster.after(1);
    cluster.after(3600);
    assert_eq!(cluster.holds(), "");

    // Their successors show that they do end, and the next hold is as long as the wait.
    cluster.fill("a1", &[(300, 0), (300, 0)]);
    cluster.plan();
    cluster.after(3600);
    assert_eq!(cluster.holds(), "large a1");
}

#[test]
fn a_namespace_has_one_such_hold_at_a_time() {
    let mut cluster = Cluster::new(&[("a", 2)]);
    cluster.slice("large", 900);
    cluster.slice("larger", 950);
    cluster.fill("a0", &[(300, 0), (300, 0)]);
    cluster.fill("a1", &[(300, 0)]);
    cluster.after(40);
    assert_eq!((cluster.victims(), cluster.holds()), ("".into(), "large a1".into()));
}
