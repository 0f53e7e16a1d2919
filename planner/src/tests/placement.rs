//! Which device a slice is given a reservation for.

use super::*;

#[test]
fn a_burst_gets_as_many_devices_as_it_fills() {
    let mut cluster = Cluster::new(&[("a", 4)]);
    cluster.hold("r", "a3");
    for number in 0..7 {
        cluster.slice(&format!("s{number}"), 300);
    }
    assert_eq!(cluster.plan(), "reserve a0, reserve a1");
    assert_eq!(cluster.plan(), "");
}

#[test]
fn a_device_is_full_by_memory_cores_or_holders() {
    for (capacity, holders) in [(json!({"cores": "60"}), 10), (json!({}), 1)] {
        let mut cluster = Cluster::new(&[("a", 3)]);
        cluster.device("a0")["slices"]["holders"] = json!(holders);
        for name in ["s", "t"] {
            cluster.slice(name, 1);
            cluster.request(name)["capacity"]["requests"] = capacity.clone();
            cluster.request(name)["capacity"]["requests"]["memory"] = json!("1Mi");
        }
        assert_eq!(cluster.plan(), "reserve a0, reserve a1", "{capacity}");
    }
}

#[test]
fn the_device_is_the_smallest_that_suits_and_a_wrong_one_is_followed_by_another() {
    let mut cluster = Cluster::new(&[("a", 3)]);
    for (name, mib) in [("a0", 4000), ("a2", 2000)] {
        cluster.device(name)["memoryMib"] = json!(mib);
        cluster.device(name)["slices"]["memoryMib"] = json!(mib);
    }
    cluster.slice("s", 1500);
    assert_eq!(cluster.plan(), "reserve a2");
    cluster.hold("r1", "a1");
    assert_eq!([cluster.plan(), cluster.after(5)], ["reserve a2", "release r1"]);
}

#[test]
fn picked_devices_are_reserved_even_if_they_cannot_be_sliced() {
    let mut cluster = Cluster::new(&[("a", 4)]);
    cluster.device("a3")["slices"] = json!(null);
    cluster.slice("s", 1);
    let picked = Selector::OneOf("index", vec![1.into(), 3.into()]).to_string();
    let selectors = json!([{"cel": {"expression": picked}}]);
    *cluster.request("s") = json!({"deviceClassName": DRIVER, "selectors": selectors, "count": 2});
    assert_eq!(cluster.plan(), "reserve a1, reserve a3");
}

#[test]
fn the_node_is_one_that_the_pod_fits() {
    type Edit = fn(&mut Cluster);
    fn apart() -> Value {
        json!([{
            "labelSelector": {"matchLabels": {"app": "x"}}, "topologyKey": "host",
            "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule",
        }])
    }
    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    let edits: [Edit; 12] = [
        |it| it.node("a")["spec"] = json!({"unschedulable": true}),
        |it| it.node("a")["spec"] = json!({"taints": [{"key": "k", "effect": "NoSchedule"}]}),
        |it| it.node("a")["spec"] = json!({"taints": [{"key": "k", "effect": "PreferNoSchedule"}]}),
        |it| it.node("a")["status"]["allocatable"]["pods"] = json!("2"),
        |it| it.pod("on-a")["spec"]["overhead"] = json!({"cpu": "7001m"}),
        |it| it.pod("s")["spec"]["nodeSelector"] = json!({"host": "b"}),
        |it| it.pod("s")["spec"]["affinity"]["nodeAffinity"][REQUIRED] = on_host("NotIn", "a"),
        |it| {
            let preference = &on_host("In", "b")["nodeSelectorTerms"][0];
            it.pod("s")["spec"]["affinity"]["nodeAffinity"] = json!({
                "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": preference}],
            });
        },
        |it| it.pod("s")["spec"]["affinity"]["podAntiAffinity"][REQUIRED] = apart(),
        |it| it.pod("s")["spec"]["topologySpreadConstraints"] = apart(),
        |it| {
            it.pod("on-a")["metadata"]["labels"] = json!({"app": "other"});
            it.pod("on-b")["metadata"]["labels"] = json!({"app": "x"});
            it.pod("s")["spec"]["affinity"]["podAffinity"][REQUIRED] = apart();
        },
        |it| {
            it.volumes.insert("v".into(), on_host("In", "b"));
            it.pod("s")["spec"]["affinity"]["nodeAffinity"][REQUIRED] = on_host("NotIn", "c");
            it.pod("s")["spec"]["volumes"] =
                json!([{"name": "v", "persistentVolumeClaim": {"claimName": "v"}}]);
        },
    ];
    let cluster = || {
        let mut cluster = Cluster::new(&[("a", 1), ("b", 1)]);
        cluster.waiting("on-a", json!({}))["spec"]["nodeName"] = json!("a");
        cluster.waiting("on-b", json!({}))["spec"]["nodeName"] = json!("b");
        cluster.pod("on-a")["metadata"]["labels"] = json!({"app": "x"});
        cluster.slice("s", 1)["metadata"]["labels"] = json!({"app": "x"});
        cluster
    };
    assert_eq!(cluster().plan(), "reserve a0");
    for (row, edit) in edits.iter().enumerate() {
        let mut cluster = cluster();
        edit(&mut cluster);
        assert_eq!(cluster.plan(), "reserve b0", "{row}");
    }
}

#[test]
fn a_pod_goes_to_the_node_whose_processors_and_devices_are_most_like_its_own() {
    for (cpu, expected) in [("1", "reserve a0"), ("7", "reserve b0")] {
        let mut cluster = Cluster::new(&[("a", 4), ("b", 4)]);
        cluster.node("b")["status"]["allocatable"]["cpu"] = json!("64");
        cluster.slice("s", 500)["spec"]["containers"][0]["resources"]["requests"]["cpu"] =
            json!(cpu);
        assert_eq!(cluster.plan(), expected);
    }
}

#[test]
fn a_device_is_not_reserved_where_another_waiting_slice_would_use_up_the_processors() {
    for (rival, expected) in [("1", "reserve a0"), ("7", "reserve b0")] {
        let mut cluster = Cluster::new(&[("a", 4), ("b", 4)]);
        cluster.node("b")["status"]["allocatable"]["cpu"] = json!("32");
        cluster.slice("first", 500);
        cluster.slice("second", 100)["spec"]["containers"][0]["resources"]["requests"]["cpu"] =
            json!(rival);
        assert_eq!(cluster.plan(), expected);
    }
}

#[test]
fn a_node_whose_devices_are_all_free_is_left_for_a_pod_that_needs_them_all() {
    let mut cluster = Cluster::new(&[("a", 4), ("b", 4)]);
    cluster.run_whole("w", "b0");
    cluster.slice("s", 500);
    assert_eq!(cluster.plan(), "reserve b1");
}

#[test]
fn without_a_free_device_a_reservation_waits_with_the_pods_needs_and_gives_them_up() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.run_whole("w", "a0");
    for name in ["s", "t", "u"] {
        let spec = &mut cluster.slice(name, 500)["spec"];
        spec["nodeSelector"] = json!({"host": "a"});
        spec["tolerations"] = json!([{"operator": "Exists"}]);
    }
    assert_eq!([cluster.plan(), cluster.plan()], ["reserve any, reserve any", ""]);
    let spec = cluster.pod("r1")["spec"].clone();
    assert_eq!(spec["nodeSelector"], json!({"host": "a"}));
    assert_eq!(spec["tolerations"], json!([{"operator": "Exists"}]));
    assert_eq!(spec["containers"][0]["resources"]["requests"]["cpu"], "1000m");
    assert_eq!(spec["containers"][0]["resources"]["limits"], json!({GPU: "1"}));
    assert!(!spec.to_string().contains("matchFields"), "{spec}");

    cluster.end("w");
    cluster.pod("r1")["spec"]["nodeName"] = json!("a");
    assert_eq!(cluster.plan(), "", "the kubelet has not reported");
    cluster.pod("r1")["status"] = json!({"containerStatuses": [{"name": "reservation"}]});
    assert_eq!(cluster.plan(), "", "the kubelet has not reported the requests");
    cluster.pod("r1")["status"]["containerStatuses"][0]["resources"] =
        spec["containers"][0]["resources"].clone();
    assert_eq!([cluster.plan(), cluster.plan()], ["shrink r1", ""]);
}

#[test]
fn without_a_node_one_reservation_is_enough_to_learn_the_size() {
    let mut cluster = Cluster::new(&[]);
    for name in ["s", "t", "u"] {
        cluster.slice(name, 900);
    }
    assert_eq!(cluster.plan(), "reserve any");
}

#[test]
fn a_node_that_lacks_only_processors_leaves_a_pending_reservation() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.waiting("busy", json!({"cpu": "8"}))["spec"]["nodeName"] = json!("a");
    cluster.slice("s", 1);
    assert_eq!(cluster.plan(), "reserve any");
}

#[test]
fn no_reservation_waits_if_it_would_get_a_device_that_is_too_small() {
    let mut cluster = Cluster::new(&[("a", 1), ("b", 1)]);
    cluster.device("a0")["slices"]["memoryMib"] = json!(2000);
    cluster.run_whole("w", "a0");
    cluster.slice("s", 1500);
    assert_eq!(cluster.plan(), "");
    cluster.run_whole("x", "b0");
    assert_eq!(cluster.plan(), "reserve any");
}

#[test]
fn a_pod_that_lacks_processors_gets_no_free_device_however_many_it_needs() {
    let mut cluster = Cluster::new(&[("a", 4)]);
    cluster.slice("s", 1)["spec"]["containers"][0]["resources"]["requests"]["cpu"] = json!("99");
    cluster.request("s")["count"] = json!(2);
    assert_eq!(cluster.plan(), "reserve any");
    assert_eq!(
        cluster.pod("r1")["spec"]["containers"][0]["resources"]["requests"]["cpu"],
        "99000m"
    );
}

#[test]
fn a_slice_does_not_depend_on_a_reservation_that_is_harder_to_place_than_its_own() {
    let mut cluster = Cluster::new(&[]);
    for (name, cpu) in [("huge", "9999"), ("small", "1"), ("medium", "2")] {
        cluster.slice(name, 1)["spec"]["containers"][0]["resources"]["requests"]["cpu"] =
            json!(cpu);
    }
    assert_eq!(cluster.plan(), "reserve any, reserve any");
    assert_eq!(cluster.pod("r2")["spec"]["containers"][0]["resources"]["requests"]["cpu"], "1000m");
}

#[test]
fn no_node_is_asked_for_on_behalf_of_a_pod_that_picks_a_busy_device() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.run_whole("w", "a0");
    cluster.slice("s", 1);
    let picked = Selector::Uuids(vec!["a0".into()]).to_string();
    cluster.request("s")["selectors"] = json!([{"cel": {"expression": picked}}]);
    assert_eq!(cluster.plan(), "");
}
