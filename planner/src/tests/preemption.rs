use serde_json::{Value, json};

use super::{Cluster, on_host};

/// One device that four batch slices fill, and a production slice that needs two of them to go.
fn crowded() -> Cluster {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.fill("a0", &[(250, 0), (250, 0), (250, 0), (250, 0)]);
    cluster.slice("urgent", 500)["spec"]["priority"] = json!(1000);
    cluster
}

fn budget(labels: Value, allowed: u32) -> Value {
    let status = json!({"disruptionsAllowed": allowed, "currentHealthy": 4, "desiredHealthy": 0, "expectedPods": 4});
    json!({"spec": {"selector": {"matchLabels": labels}}, "status": status})
}

#[test]
fn it_holds_then_evicts_and_a_new_leader_evicts_no_more() {
    let mut cluster = crowded();
    assert_eq!(cluster.plan(), "hold a");
    assert_eq!(cluster.plan(), "", "the plugin has not confirmed the hold");
    cluster.confirm();
    cluster.timers = Default::default();
    assert_eq!(cluster.plan(), "evict a0-2 a0-3");
    cluster.timers = Default::default();
    assert_eq!(cluster.victims(), "");
    // A claim outlasts its pod.
    cluster.pods.retain(|name, _| !["a0-2", "a0-3"].contains(&name.as_str()));
    assert_eq!((cluster.victims(), cluster.holds()), ("".into(), "urgent a0".into()));
    cluster.end("a0-2");
    cluster.end("a0-3");
    assert_eq!((cluster.victims(), cluster.holds()), ("".into(), "urgent a0".into()));
    cluster.run_slice("urgent", 500, "a0");
    assert_eq!((cluster.plan(), cluster.holds()), ("hold a".into(), "".into()));
}

#[test]
fn it_takes_the_fewest_of_the_lowest_priority() {
    type Slices = &'static [(u64, i32)];
    let cases: [(Slices, Slices, &str); 5] = [
        (&[(500, 5), (500, 5)], &[(250, 1), (250, 1), (500, 9)], "b0-0 b0-1"),
        (&[(250, 1), (250, 1), (500, 9)], &[(500, 1), (500, 9)], "b0-0"),
        (&[(100, 1), (400, 1), (500, 1)], &[(1000, 1)], "a0-2"),
        (&[(200, 1), (200, 2), (300, 2), (300, 9)], &[(1000, 3)], "a0-0 a0-2"),
        (&[(500, 1000), (500, 2000)], &[(1000, 1000)], ""),
    ];
    for (on_a, on_b, expected) in cases {
        let mut cluster = Cluster::new(&[("a", 1), ("b", 1)]);
        cluster.fill("a0", on_a);
        cluster.fill("b0", on_b);
        cluster.slice("urgent", 500)["spec"]["priority"] = json!(1000);
        assert_eq!(cluster.victims(), expected);
    }
}

#[test]
fn a_whole_device_pod_clears_a_device_and_ends_its_reservation() {
    let mut cluster = Cluster::new(&[("a", 2)]);
    cluster.fill("a0", &[(100, 0), (100, 0), (100, 0)]);
    cluster.fill("a1", &[(400, 0), (400, 0)]);
    cluster.whole("urgent", 1)["spec"]["priority"] = json!(1000);
    assert_eq!(cluster.victims(), "a1-0 a1-1");
    cluster.end("a1-0");
    cluster.end("a1-1");
    assert_eq!(cluster.plan(), "release for-a1");
}

#[test]
fn a_slice_has_a_reservation_before_it_evicts_a_whole_device_pod() {
    let mut cluster = Cluster::new(&[("a", 2)]);
    cluster.run_whole("service", "a0")["spec"]["priority"] = json!(1000);
    cluster.run_whole("batch", "a1");
    cluster.slice("urgent", 100)["spec"]["priority"] = json!(1000);
    cluster.slice("second", 100)["spec"]["priority"] = json!(1000);
    assert_eq!(cluster.plan(), "hold a, reserve a1");
    cluster.confirm();
    assert_eq!(cluster.plan(), "");
    assert_eq!(cluster.after(2), "evict batch");
    assert_eq!(
        (cluster.after(25), cluster.holds()),
        ("hold a".into(), "second a1, urgent a1".into())
    );
}

#[test]
fn what_the_scheduler_can_do_alone_is_left_to_it() {
    let mut cluster = Cluster::new(&[("a", 1), ("b", 1)]);
    cluster.run_whole("batch", "a0");
    cluster.fill("b0", &[(100, 2000)]);
    cluster.whole("urgent", 1)["spec"]["priority"] = json!(1000);
    assert_eq!(cluster.victims(), "");
    assert!(cluster.told("urgent").contains("the scheduler can preempt"));

    // It cannot see that two devices could be had here.
    let mut cluster = Cluster::new(&[("a", 2)]);
    cluster.run_whole("batch", "a0");
    cluster.fill("a1", &[(100, 0)]);
    cluster.whole("urgent", 2)["spec"]["priority"] = json!(1000);
    assert_eq!(cluster.victims(), "a1-0 batch");
}

#[test]
fn it_evicts_for_processors_too() {
    let mut cluster = crowded();
    cluster.pod("urgent")["spec"]["containers"][0]["resources"]["requests"]["cpu"] = json!("7");
    assert_eq!(cluster.victims().split(' ').count(), 3);
}

#[test]
fn it_evicts_nothing_for_a_pod_that_may_not_or_might_not_get_the_room() {
    let term = json!({"topologyKey": "host", "labelSelector": {}, "namespaceSelector": {"matchLabels": {"a": "b"}}});
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let cases = [
        ("priority", json!(0), "no pod on a dynamic device has a lower priority"),
        ("preemptionPolicy", json!("Never"), "preemptionPolicy: Never"),
        ("nodeSelector", json!({"host": "b"}), "allow no node"),
        ("affinity", json!({"nodeAffinity": {required: on_host("NotIn", "a")}}), "allow no node"),
        ("overhead", json!({"cpu": "8"}), "needs 9 of cpu"),
        ("overhead", json!({"memory": "65Gi"}), "have at most 65536Mi"),
        ("schedulerName", json!("volcano"), "another scheduler"),
        (
            "initContainers",
            json!([{"name": "i", "ports": [{"containerPort": 1, "hostPort": 1}]}]),
            "hostPort",
        ),
        ("volumes", json!([{"name": "v", "ephemeral": {}}]), "volume"),
        ("affinity", json!({"podAntiAffinity": {required: [term]}}), "namespaceSelector"),
    ];
    for (field, value, words) in cases {
        let mut cluster = crowded();
        cluster.pod("urgent")["spec"][field] = value;
        assert_eq!((cluster.victims(), cluster.holds()), ("".into(), "".into()), "{field}");
        assert!(cluster.told("urgent").contains(words), "{field}: {}", cluster.told("urgent"));
    }
    type Change = fn(&mut Cluster);
    let changes: [(Change, &str); 7] = [
        (|it| it.admission = "preemption: false", "`admission.preemption` is false"),
        (|it| it.admission = "exemptNamespaces: [team]", "would fit no node"),
        (|it| it.admission = "mode: audit", "would fit no node"),
        (|it| it.node("a")["spec"]["unschedulable"] = json!(true), "takes no pods for now"),
        (|it| it.device("a0")["usable"] = json!(false), "are unhealthy"),
        (|it| it.request("urgent")["selectors"][0]["cel"]["expression"] = json!("true"), "CEL"),
        (
            |it| it.pod("urgent")["status"]["nominatedNodeName"] = json!("a"),
            "scheduler can preempt",
        ),
    ];
    for (change, words) in changes {
        let mut cluster = crowded();
        change(&mut cluster);
        assert_eq!(cluster.victims(), "", "{words}");
        assert!(cluster.told("urgent").contains(words), "{words}: {}", cluster.told("urgent"));
    }
}

#[test]
fn it_heeds_affinity_in_both_directions() {
    let affinity = |kind: &str, app: &str| {
        let term = json!({"topologyKey": "host", "labelSelector": {"matchLabels": {"app": app}}});
        json!({kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}})
    };
    let mut cluster = crowded();
    cluster.pod("urgent")["metadata"]["labels"] = json!({"app": "web"});
    cluster.pod("a0-0")["spec"]["affinity"] = affinity("podAntiAffinity", "web");
    assert_eq!(cluster.victims(), "");

    let mut cluster = crowded();
    cluster.pod("a0-3")["metadata"]["labels"] = json!({"app": "cache"});
    cluster.pod("urgent")["spec"]["affinity"] = affinity("podAffinity", "cache");
    assert_eq!(cluster.victims(), "a0-1 a0-2");
}

#[test]
fn it_evicts_all_that_it_needs_within_their_budgets_or_none() {
    for (allowed, expected) in [(0, ""), (1, ""), (2, "a0-2 a0-3")] {
        let mut cluster = crowded();
        cluster.budgets.insert("all".into(), budget(json!({}), allowed));
        assert_eq!(cluster.victims(), expected);
        assert_eq!(cluster.told("urgent").contains("disruption budget"), expected.is_empty());
    }
    let mut cluster = crowded();
    cluster.pod("a0-3")["metadata"]["labels"] = json!({"app": "kept"});
    cluster.budgets.insert("one".into(), budget(json!({"app": "kept"}), 0));
    cluster.plan();
    cluster.timers.spare(&"a0-2".to_owned().into());
    assert_eq!(cluster.victims(), "a0-0 a0-1");

    // The second pod's victim would exceed what the first has left of the budget.
    let mut cluster = crowded();
    cluster.slice("second", 250)["spec"]["priority"] = json!(1000);
    cluster.budgets.insert("all".into(), budget(json!({}), 2));
    assert_eq!(cluster.plan(), "hold a, reserve any");
    assert_eq!(cluster.holds(), "urgent a0");
}

#[test]
fn a_hold_goes_with_its_pod_and_is_renewed_while_that_waits() {
    let mut cluster = crowded();
    cluster.victims();
    assert_eq!([cluster.after(5), cluster.after(10)], ["", "hold a"]);
    cluster.end("urgent");
    assert_eq!((cluster.plan(), cluster.holds()), ("hold a".into(), "".into()));
}

#[test]
fn a_silent_plugin_costs_no_pod() {
    let mut cluster = Cluster::new(&[("a", 1), ("b", 1)]);
    cluster.fill("a0", &[(1000, 0)]);
    cluster.fill("b0", &[(1000, 1)]);
    cluster.slice("urgent", 500)["spec"]["priority"] = json!(1000);
    assert_eq!(
        [cluster.plan(), cluster.after(15), cluster.after(5)],
        ["hold a", "hold a", "hold b"]
    );
}

#[test]
fn one_set_of_victims_is_all_that_a_pod_costs() {
    let evicted = || {
        let mut cluster = Cluster::new(&[("a", 1), ("b", 1)]);
        cluster.fill("a0", &[(500, 0), (500, 1000)]);
        cluster.fill("b0", &[(1000, 1)]);
        cluster.slice("urgent", 500)["spec"]["priority"] = json!(1000);
        assert_eq!(cluster.victims(), "a0-0");
        cluster.end("a0-0");
        cluster
    };
    let mut cluster = evicted();
    cluster.node("a")["spec"]["taints"] = json!([{"key": "passing", "effect": "NoSchedule"}]);
    assert_eq!((cluster.victims(), cluster.holds()), ("".into(), "urgent a0".into()));

    // The scheduler knows something that we do not.
    let mut cluster = evicted();
    for _ in 0..20 {
        assert_eq!(cluster.victims(), "");
    }
}

#[test]
fn replicas_that_swap_their_room_cost_no_further_victim() {
    let mut cluster = Cluster::new(&[("a", 1), ("b", 1)]);
    cluster.fill("a0", &[(500, 0), (500, 1)]);
    cluster.fill("b0", &[(500, 0), (500, 1)]);
    for name in ["first", "second"] {
        cluster.slice(name, 500)["spec"]["priority"] = json!(1000);
    }
    assert_eq!(cluster.victims().len(), "a0-0 b0-0".len());
    let device = cluster
        .holds()
        .split(", ")
        .find_map(|it| Some(it.strip_prefix("first ")?.to_owned()))
        .unwrap();
    cluster.end(&format!("{device}-0"));
    cluster.run_slice("second", 500, &device);
    cluster.run("second", &device)["spec"]["priority"] = json!(1000);
    assert_eq!(cluster.victims(), "");
    assert!(cluster.holds().starts_with("first") && !cluster.holds().contains(&device));
}

#[test]
fn nobody_waits_for_a_pod_that_is_long_past_its_grace_period() {
    let mut cluster = crowded();
    assert_eq!(cluster.victims(), "a0-2 a0-3");
    cluster.end("a0-2");
    cluster.after(50);
    assert_eq!(cluster.victims(), "a0-1");
}

#[test]
fn a_new_device_is_held_only_against_lower_priorities() {
    for (priority, expected) in [(0, "reserve a0"), (1000, "hold a, reserve a0")] {
        let mut cluster = Cluster::new(&[("a", 1)]);
        cluster.slice("first", 600)["spec"]["priority"] = json!(priority);
        cluster.slice("batch", 600);
        assert!(cluster.plan().starts_with(expected));
    }
}
