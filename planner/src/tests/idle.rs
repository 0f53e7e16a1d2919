use serde_json::json;

use super::Cluster;

/// A notebook of high priority that the plugin says has been idle for this long.
fn with_notebook(seconds: u64) -> Cluster {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.admission = "overrides: [{namespaces: [team], reclaimIdle: 1h}]";
    cluster.fill("a0", &[(500, 1000), (500, 0)]);
    cluster.device("a0")["idleSeconds"] = json!({"a0-0": seconds});
    cluster
}

#[test]
fn a_holder_is_warned_and_then_evicted_only_for_a_waiting_pod() {
    let mut cluster = with_notebook(1800);
    cluster.plan();
    cluster.after(1700);
    cluster.slice("batch", 500);
    assert_eq!((cluster.victims().as_str(), cluster.told("a0-0")), ("", "idle"));
    cluster.end("batch");
    cluster.device("a0")["idleSeconds"] = json!({"a0-0": 3600});
    cluster.after(1800);
    assert_eq!(cluster.victims(), "");
    cluster.slice("never", 500)["spec"]["preemptionPolicy"] = json!("Never");
    assert_eq!(cluster.victims(), "");
    cluster.end("never");
    cluster.slice("batch", 500);
    assert_eq!(cluster.victims(), "a0-0");
    let holds = cluster.snapshot().nodes.get("a").unwrap().holds.clone().unwrap().holds;
    assert_eq!(holds[0].min_priority, 1001, "the notebook's replacement must not get the room");
}

#[test]
fn a_holder_that_was_idle_before_the_setting_is_warned_first() {
    let mut cluster = with_notebook(3600);
    cluster.slice("batch", 500);
    assert_eq!((cluster.victims().as_str(), cluster.told("a0-0")), ("", "idle"));
    cluster.after(300);
    assert_eq!(cluster.victims(), "a0-0");
}

#[test]
fn it_needs_the_consent_of_its_own_namespace() {
    let mut cluster = with_notebook(3600);
    cluster.admission = "overrides: [{namespaces: [other], reclaimIdle: 1h}]";
    cluster.slice("batch", 500);
    cluster.plan();
    cluster.after(3600);
    assert_eq!((cluster.victims().as_str(), cluster.told("a0-0")), ("", ""));
}

#[test]
fn a_holder_that_wakes_before_its_eviction_stays() {
    let mut cluster = with_notebook(3600);
    cluster.plan();
    cluster.slice("batch", 500);
    assert_eq!(cluster.after(300), "hold a");
    cluster.device("a0")["idleSeconds"] = json!({});
    cluster.confirm();
    assert_eq!((cluster.victims(), cluster.holds()), ("".into(), "".into()));
}

#[test]
fn an_idle_holder_goes_before_a_busy_one_and_without_preemption() {
    for admission in ["reclaimIdle: 1h", "reclaimIdle: 1h, preemption: false"] {
        let mut cluster = with_notebook(3600);
        cluster.admission = admission;
        cluster.plan();
        cluster.after(300);
        cluster.slice("urgent", 500)["spec"]["priority"] = json!(10);
        assert_eq!(cluster.victims(), "a0-0");
    }
}

#[test]
fn a_whole_device_is_reclaimed_for_a_whole_device_pod() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.admission = "reclaimIdle: 1h";
    cluster.run_whole("notebook", "a0");
    cluster.device("a0")["idleSeconds"] = json!({"notebook": 3600});
    cluster.plan();
    cluster.after(300);
    cluster.whole("job", 1);
    assert_eq!(cluster.victims(), "notebook");
}
