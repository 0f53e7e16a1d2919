use shardgate_core::pod::{DEVICES, PREPARE_AGAIN};

use super::*;

impl Cluster {
    fn own(&mut self, name: &str) {
        let owner =
            json!({"apiVersion": "v1", "kind": "K", "name": "k", "uid": "k", "controller": true});
        self.pod(name)["metadata"]["ownerReferences"] = json!([owner]);
    }

    /// A bound pod with a controller, on which the plugin has written `mark`.
    fn bind(&mut self, name: &str, mib: u64, device: &str, mark: &str) {
        self.run_slice(name, mib, device);
        self.own(name);
        self.pod(name)["metadata"]["annotations"] = json!({mark: ""});
    }

    /// What is done now, after 29 s, and after 30 s.
    fn over_time(&mut self) -> [String; 3] {
        [self.plan(), self.after(29), self.after(1)]
    }

    /// Gives a slice a second claim like its first, and makes both come from these templates.
    fn double(&mut self, name: &str, template: &str) {
        let second = format!("{name}-2");
        self.claims.insert(second.clone(), self.claims[name].clone());
        let entry = |name| json!({"name": name, "resourceClaimTemplateName": template});
        self.pod(name)["spec"]["resourceClaims"] = json!([entry(name), entry(&second)]);
        self.list(name, &[name, &second]);
    }

    fn list(&mut self, name: &str, claims: &[&str]) {
        let entries = claims.iter().map(|it| json!({"name": it, "resourceClaimName": it}));
        self.pod(name)["status"]["resourceClaimStatuses"] = entries.collect();
    }

    /// Half of a device of 500 MiB, with a controller.
    fn percentage(&mut self, name: &str, entry: &str) {
        self.slice(name, 250);
        self.own(name);
        let size = Selector::Equals("memoryMib", 500.into()).to_string();
        let selectors = self.request(name)["selectors"].as_array_mut().unwrap();
        selectors.push(json!({"cel": {"expression": size}}));
        self.claims.get_mut(name).unwrap()["metadata"] =
            json!({"annotations": {"resource.kubernetes.io/pod-claim-name": entry}});
    }
}

#[test]
fn only_a_pod_with_a_controller_that_never_started_is_replaced() {
    type Fault = fn(&mut Cluster);
    let faults: [(Fault, &str); 3] = [
        (|cluster| _ = cluster.run_whole("w", "a0"), "given out whole"),
        (|cluster| cluster.device("a0")["usable"] = json!(false), "has failed"),
        (|cluster| _ = cluster.devices.get_mut("a").unwrap().remove(0), "has failed"),
    ];
    for (fault, words) in faults {
        let mut cluster = Cluster::new(&[("a", 2)]);
        for name in ["stuck", "bare", "running", "initialised", "rebooted"] {
            cluster.bind(name, 1, "a0", PREPARE_AGAIN);
        }
        cluster.bind("fine", 1, "a1", PREPARE_AGAIN);
        cluster.pod("bare")["metadata"]["ownerReferences"] = json!([]);
        cluster.pod("running")["status"]["phase"] = json!("Running");
        let ended = json!({"terminated": {"exitCode": 0}});
        cluster.pod("initialised")["status"]["initContainerStatuses"] = json!([{"state": ended}]);
        cluster.pod("rebooted")["status"]["containerStatuses"] = json!([{"lastState": ended}]);
        fault(&mut cluster);
        assert_eq!(cluster.over_time(), ["", "", "replace stuck"]);
        assert!(cluster.told("bare").contains(words), "{:?}", cluster.notices);
        assert!(cluster.told("bare").ends_with("; delete it, and create it again"));
        assert_eq!(cluster.notices.len(), 1);
    }
}

#[test]
fn a_fault_that_passes_costs_no_pod() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.bind("s", 1, "a0", PREPARE_AGAIN);
    for is_usable in [false, false, true, false, false] {
        cluster.device("a0")["usable"] = json!(is_usable);
        assert_eq!(cluster.after(20), "");
    }
}

#[test]
fn of_two_pods_in_one_room_the_unprepared_one_is_replaced() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.bind("first", 600, "a0", DEVICES);
    cluster.bind("second", 600, "a0", PREPARE_AGAIN);
    assert_eq!(cluster.over_time(), ["", "", "replace second"]);
}

#[test]
fn a_pod_that_the_plugin_never_marks_is_replaced_after_three_minutes() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.bind("pulling", 1, "a0", DEVICES);
    cluster.bind("unseen", 1, "a0", "other");
    assert_eq!([cluster.plan(), cluster.after(179), cluster.after(1)], ["", "", "replace unseen"]);
}

#[test]
fn a_namespace_has_sixteen_pods_replaced_at_a_time() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    (0..20).for_each(|number| cluster.bind(&format!("s{number}"), 1, "a0", DEVICES));
    cluster.device("a0")["usable"] = json!(false);
    assert_eq!(cluster.over_time(), [""; 3], "a cordon spares prepared pods");
    cluster.device("a0")["failed"] = json!(true);
    let replaced = [0, 30, 10].map(|seconds| cluster.after(seconds).matches("replace").count());
    assert_eq!(replaced, [0, 16, 4]);
}

#[test]
fn a_pod_whose_template_of_our_class_came_late_is_replaced_where_the_policy_refuses_its_claim() {
    for (admission, last) in [("", "replace late"), ("mode: audit", "")] {
        let mut cluster = Cluster { admission, templates: vec!["ours"], ..Cluster::new(&[]) };
        for (name, template) in [("late", "ours"), ("foreign", "theirs"), ("made", "ours")] {
            cluster.waiting(name, json!({}))["spec"]["resourceClaims"] =
                json!([{"name": "gpu", "resourceClaimTemplateName": template}]);
            cluster.own(name);
        }
        cluster.pod("made")["status"]["resourceClaimStatuses"] = json!([{"name": "gpu"}]);
        assert_eq!(cluster.over_time(), ["", "", last]);
    }
}

#[test]
fn a_percentage_is_widened_and_replaced_only_if_that_fails_and_its_sizes_are_gone() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.percentage("half", "shardgate-0");
    cluster.percentage("hand-written", "gpu");
    assert_eq!(cluster.over_time(), ["", "widen team/half by [1000]", "replace half"]);

    let mut cluster = Cluster::new(&[("a", 1), ("b", 1)]);
    cluster.device("b0")["memoryMib"] = json!(500);
    cluster.run_whole("w", "b0");
    cluster.percentage("half", "shardgate-0");
    assert!(!cluster.over_time().concat().contains("replace"));
    assert!(cluster.notices.iter().any(|it| it.contains("does not cover a size")));
}

#[test]
fn a_percentage_beside_another_claim_is_replaced_and_never_widened() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.percentage("half", "shardgate-0");
    cluster.double("half", "shardgate-t");
    assert_eq!(cluster.over_time(), ["", "", "replace half"]);
}

#[test]
fn a_pod_whose_status_lists_its_claims_in_turn_gets_no_device_and_is_replaced() {
    for (template, last) in [("shardgate-t", "replace s"), ("of-an-exempt-namespace", "")] {
        let mut cluster = Cluster::new(&[("a", 1)]);
        cluster.slice("s", 600);
        cluster.own("s");
        cluster.double("s", template);
        let turns = [(0, "s"), (29, "s-2"), (1, "s")].map(|(seconds, listed)| {
            cluster.list("s", &[listed]);
            cluster.after(seconds)
        });
        assert_eq!(turns, ["", "", last]);
    }
}

#[test]
fn a_pod_that_names_a_missing_claim_gets_no_device_for_its_others() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.slice("s", 600);
    cluster.double("s", "shardgate-t");
    cluster.claims.remove("s-2");
    assert_eq!(cluster.plan(), "");
}

#[test]
fn what_a_namespace_costs_is_bounded() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    let pod = |value: &Value| Pod::of(from_value(value.clone()).unwrap());
    assert_eq!(pod(cluster.waiting("ordinary", json!({"cpu": "1"}))), None);
    let gated = cluster.slice("gated", 1);
    gated["spec"]["schedulingGates"] = json!([{"name": "queue"}]);
    assert_eq!(pod(gated), None);

    let usual = cluster.slice("a-name-of-the-usual-length-5c88f-9f21a", 1);
    let toleration =
        json!({"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute"});
    usual["spec"]["tolerations"] = json!(vec![toleration.clone(); 3]);
    usual["metadata"]["labels"] = (0..8).map(|number| (number.to_string(), "value")).collect();
    assert!(pod(usual).unwrap().cost() * 5000 < 16 << 20);
    usual["spec"]["nodeName"] = json!("a");
    assert_eq!(pod(usual).unwrap().cost(), 0);

    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.slice("padded", 1)["spec"]["tolerations"] = json!(vec![toleration; 10_000]);
    assert_eq!(cluster.plan(), "");
    cluster.slice("next", 1);
    assert_eq!(cluster.plan(), "reserve a0");
}
