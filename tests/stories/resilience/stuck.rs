//! A pod that cannot start because of us, or of its device, runs or is replaced unaided.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Hardware, Node, assert_says, await_true};

use super::{count, deployment, list};
use crate::operator::await_words;
use crate::priority::{events, on};
use crate::reservations::{DEVICE_MIB, GPU, VALUES, cluster};
use crate::{pod, slice};

const HOLDER: &str = "-n kube-system holder";

#[test]
#[ignore = "needs a cluster"]
fn a_failed_device_a_late_template_and_a_new_size_leave_no_pod_waiting() {
    let cluster = &cluster([0, 1, 0], VALUES);
    let failing = cluster.node(2);
    let gate = "--feature-gates=ResourceHealthStatus=true";
    cluster.restart_with("apiserver", &[gate]);
    failing.run(&format!("echo {gate} >/run/kubelet.flags"));
    failing.restart("kubelet");
    await_true("the API server", || cluster.try_run("kubectl get --raw /readyz", "").is_ok());
    let holder = run_holder(cluster);
    await_true("a healthy device", || health(cluster).contains("\"Healthy"));

    // Its node has no device yet, and will get another size than the cluster knows.
    let half = json!({"nvidia.com/gpumem-percentage": 50});
    cluster.create(&on("node-3", pod("half", half))).unwrap();
    let half = cluster.get("pod half")["metadata"]["uid"].take();

    // The scheduler binds these two to a device that fails before its node can hear of them.
    failing.unplug();
    cluster.create(&slice("bare", 1000)).unwrap();
    cluster.create(&deployment("service", slice("", 1000))).unwrap();
    await_true("the bindings", || {
        count(cluster, "pods --field-selector spec.nodeName=node-2") == 2
    });
    set_health(&failing, "sick");
    await_true("the fault", || {
        failing.try_run("grep -q fault /var/lib/shardgate/health.json", "").is_ok()
    });
    failing.plug_in();

    cluster.create(&deployment("early", naming_template("late"))).unwrap();
    await_true("its pod", || count(cluster, "pods -l app=early") == 1);
    cluster.create(&template("late")).unwrap();

    let joining = cluster.node(3);
    joining.install_cards("nvidia", "30 a0 30 24000 ok\n31 a1 31 24000 ok");
    joining.await_allocatable(GPU, 2);
    assert_eq!(cluster.await_running("half")["metadata"]["uid"], half);
    assert_eq!(cluster.inside("half", "echo $CUDA_DEVICE_MEMORY_LIMIT"), "12000m");

    let as_webhook = "kubectl --as=system:serviceaccount:shardgate-system:shardgate-webhook";
    for claims in ["-n kube-system resourceclaim gpu", "resourceclaims --all"] {
        let refusal =
            cluster.try_run(&format!("{as_webhook} delete {claims} --dry-run=server"), "");
        assert_says(&refusal.unwrap_err(), &["only while they are unallocated"]);
    }

    for name in ["service", "early"] {
        cluster.run(&format!("kubectl rollout status deployment/{name} --timeout=150s"));
    }
    let replaced = format!("{:?}", events(cluster, "Replaced"));
    assert_says(&replaced, &["service-", "device has failed", "early-", "was not there"]);
    assert_eq!(events(cluster, "Replaced").len(), 2, "{replaced}");
    await_words(cluster, "explain pod/bare", &["device has failed", "create it again"]);
    await_true("an unhealthy device", || health(cluster).contains("Unhealthy"));
    assert_eq!(cluster.await_running(HOLDER)["metadata"]["uid"], holder);
    cluster.run("kubectl delete pod bare --timeout=60s");
    cluster.create(&slice("bare", DEVICE_MIB)).unwrap();
    cluster.await_running("bare");
}

/// Of the node's first card.
pub(super) fn set_health(node: &Node<'_>, health: &str) {
    let cards = format!("{}.cards", Hardware::of("nvidia").library.0);
    node.run(&format!("sed -i -E '1s/ok|sick/{health}/' {cards}"));
}

/// The kubelet of 1.34 shows health only for a claim that is called as its pod calls it. Only an
/// administrator can make such a claim. Returns the pod's UID.
fn run_holder(cluster: &Cluster) -> Value {
    let metadata = |name| json!({"name": name, "namespace": "kube-system"});
    let mut claim = template("gpu");
    claim["kind"] = json!("ResourceClaim");
    claim["metadata"] = metadata("gpu");
    claim["spec"] = claim["spec"]["spec"].take();
    let mut holder = naming_template("gpu");
    holder["metadata"] = metadata("holder");
    holder["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": "gpu"}]);
    cluster.create(&list([claim, holder])).unwrap();
    cluster.await_running(HOLDER)["metadata"]["uid"].take()
}

fn health(cluster: &Cluster) -> String {
    let status = &cluster.get(&format!("pod {HOLDER}"))["status"]["containerStatuses"][0];
    status["allocatedResourcesStatus"].to_string()
}

fn naming_template(name: &str) -> Value {
    let mut pod = pod("", json!({}));
    pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimTemplateName": name}]);
    pod["spec"]["containers"][0]["resources"]["claims"] = json!([{"name": "gpu"}]);
    pod
}

fn template(name: &str) -> Value {
    let capacity = json!({"requests": {"memory": "1Gi"}});
    let request = json!({"name": "gpu", "exactly": {"deviceClassName": "gpu.shardgate.dev", "capacity": capacity}});
    json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": name},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    })
}
