//! When nothing may be evicted, and what the webhook's account could evict if it tried.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, assert_says, await_true};

use super::{HALF, NODES, assert_waits, cluster, halves, of_class, run_all, victims, with};
use crate::reservations::{DEVICE_MIB, VALUES, reservations, whole};
use crate::{OURS, pod, slice};

#[test]
#[ignore = "needs a cluster"]
fn nothing_is_evicted_in_vain_or_against_a_rule() {
    let cluster = &cluster();
    run_all(cluster, halves(&NODES));
    let urgent = |name: &str| of_class("production", slice(name, HALF));
    let mut with_port = urgent("port");
    with_port["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 8099}]);
    let mut hungry = urgent("hungry");
    hungry["spec"]["containers"][0]["resources"]["requests"] = json!({"cpu": "999"});
    for (pod, why) in [
        (slice("equal", HALF), "no pod on a dynamic device has a lower priority"),
        (of_class("polite", slice("polite", HALF)), "`preemptionPolicy: Never`"),
        (of_class("polite", whole("polite-whole")), "`preemptionPolicy: Never`"),
        (with_port, "cannot tell which nodes suit the pod's `hostPort`"),
    ] {
        assert_waits(cluster, &pod, why);
    }
    cluster.create(&with(urgent("nowhere"), json!({"nodeSelector": {"no": "such"}}))).unwrap();
    cluster.create(&hungry).unwrap();
    for (name, why) in [("nowhere", "allow no node that has its devices"), ("hungry", "999 of cpu")]
    {
        let events = format!("kubectl events --for pod/{name}");
        await_true("the planner's verdict", || cluster.run(&events).contains(why));
    }
    assert_eq!(victims(cluster), [""; 0]);
    cluster.run("kubectl delete pods equal polite polite-whole nowhere hungry port");
    a_budget_must_allow_all_victims(cluster);
    the_account_can_evict_only_accelerator_pods(cluster);

    cluster.run("kubectl delete events --field-selector reason=Preempted");
    cluster.install(&VALUES.replace("config: {", "config: {admission: {preemption: false}, "));
    let may_evict = "kubectl auth can-i create pods --subresource eviction \
                     --as system:serviceaccount:shardgate-system:shardgate-webhook";
    assert!(cluster.try_run(may_evict, "").is_err());
    // The webhook reads an edit within a second.
    cluster.run("sleep 2");
    assert_waits(cluster, &urgent("off"), "`admission.preemption` is false");
}

fn a_budget_must_allow_all_victims(cluster: &Cluster) {
    let allow = |count: u32| {
        let spec = json!({"selector": {}, "minAvailable": 6 - count});
        let budget = json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "batch"}, "spec": spec});
        cluster.try_run("kubectl apply -f -", &budget.to_string()).unwrap();
    };
    allow(1);
    await_true("the budget", || cluster.get("pdb batch")["status"]["disruptionsAllowed"] == 1);
    assert_waits(
        cluster,
        &of_class("production", slice("large", DEVICE_MIB)),
        "a disruption budget",
    );
    allow(2);
    cluster.await_running("large");
    assert_eq!(victims(cluster).len(), 2);
    cluster.run("kubectl delete pdb batch");
}

fn the_account_can_evict_only_accelerator_pods(cluster: &Cluster) {
    run_all(cluster, [pod("plain", json!({}))]);
    let token = cluster.run(&format!("{OURS} create token shardgate-webhook"));
    let evict = |pod: &Value, change: Value| {
        let [namespace, name, uid] =
            ["namespace", "name", "uid"].map(|it| pod["metadata"][it].as_str().unwrap());
        let mut eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction",
            "metadata": {"name": name, "labels": {"shardgate.dev/planned": "true"}},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        json_patch::merge(&mut eviction, &change);
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction?dryRun=All");
        cluster.try_run(
            &format!("kubectl --token={token} create --raw '{path}' -f -"),
            &eviction.to_string(),
        )
    };
    let (holder, plain) = (cluster.get("pod large"), cluster.get("pod plain"));
    evict(&holder, json!({})).unwrap();
    for (pod, change, refusal) in [
        (&plain, json!({}), "only pods that ask for a slice or a whole device"),
        (&plain, json!({"metadata": {"labels": null}}), "only by its UID"),
        (&holder, json!({"deleteOptions": {"gracePeriodSeconds": 0}}), "own grace period"),
        (&holder, json!({"deleteOptions": null}), "only by its UID"),
        (&reservations(cluster)[0], json!({}), "nothing in its own namespace"),
    ] {
        assert_says(&evict(pod, change).unwrap_err(), &[refusal]);
    }
}
