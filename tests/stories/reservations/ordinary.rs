//! A pod that asks for whole devices is an ordinary one, to everything that reads it.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, assert_says, await_true};

use super::{GPU, VALUES, await_none, cluster, reservations, running_slice, whole};
use crate::guards::{create_namespaces, in_namespace};
use crate::operator::await_words;
use crate::slice;

#[test]
#[ignore = "needs a cluster"]
fn it_keeps_its_request_its_quota_its_scheduler_and_its_priority() {
    let cluster = &cluster([1, 1, 1], VALUES);
    it_is_stored_as_written_and_can_be_applied_twice(cluster);
    it_counts_in_a_stock_quota_that_no_slice_gets_round(cluster);
    it_runs_under_a_scheduler_without_the_gate(cluster);
    it_preempts_one_victim_while_a_batch_slice_waits(cluster);
}

fn it_is_stored_as_written_and_can_be_applied_twice(cluster: &Cluster) {
    let apply = |flags: &str, pod: &Value| {
        cluster.try_run(&format!("kubectl apply {flags} -f -"), &pod.to_string())
    };
    apply("", &whole("twice")).unwrap();
    let stored = cluster.await_running("twice");
    let resources = json!({"limits": {GPU: "1"}, "requests": {GPU: "1"}});
    assert_eq!(stored["spec"]["containers"][0]["resources"], resources);
    assert_eq!(stored["spec"]["resourceClaims"], Value::Null);
    apply("", &whole("twice")).unwrap();
    assert_eq!(cluster.get("pod twice")["metadata"]["uid"], stored["metadata"]["uid"]);

    let mut placed = whole("placed");
    let other = cluster.nodes().find(|node| stored["spec"]["nodeName"] != node.name).unwrap();
    placed["spec"]["nodeName"] = json!(other.name);
    cluster.create(&placed).unwrap();
    cluster.await_running("placed");

    // A slice's pod differs from its manifest, so the manual has it replaced.
    running_slice(cluster, "sliced", 100);
    assert_says(&apply("", &slice("sliced", 100)).unwrap_err(), &["pod updates may not change"]);
    cluster.try_run("kubectl replace --force -f -", &slice("sliced", 100).to_string()).unwrap();
    cluster.await_running("sliced");
    cluster.run("kubectl delete pods --all");
}

fn it_counts_in_a_stock_quota_that_no_slice_gets_round(cluster: &Cluster) {
    create_namespaces(cluster, &["team"]);
    cluster.run(&format!("kubectl -n team create quota devices --hard=requests.{GPU}=1"));
    await_true("the quota", || cluster.get("-n team quota devices")["status"]["used"].is_object());
    let create = |pod| cluster.create(&in_namespace("team", pod));
    create(whole("first")).unwrap();
    assert_says(&create(whole("second")).unwrap_err(), &["exceeded quota: devices"]);
    let refusal = ["the ResourceQuota devices cannot count one", "memoryQuota: true"];
    assert_says(&create(slice("round", 16000)).unwrap_err(), &refusal);
    let explain = "kubectl shardgate explain -n team -f -";
    assert_says(&cluster.try_run(explain, &slice("s", 1).to_string()).unwrap_err(), &refusal);
    await_words(cluster, "doctor", &["note  quotas (team/devices)", "is refused slices"]);
    cluster.run("kubectl -n team delete pod first");
}

fn it_runs_under_a_scheduler_without_the_gate(cluster: &Cluster) {
    let config = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": false},
        "clientConnection": {"kubeconfig": cluster.run("echo $KUBECONFIG").trim()},
        "profiles": [{"schedulerName": "second"}],
    });
    cluster.try_run("cat >/run/second.json", &config.to_string()).unwrap();
    cluster.run(
        "setsid --fork kube-scheduler --config=/run/second.json --secure-port=0 \
         &>/run/second.log </dev/null",
    );
    let for_second = |mut pod: Value| {
        pod["spec"]["schedulerName"] = json!("second");
        cluster.create(&pod).unwrap()
    };
    assert!(!for_second(whole("whole")).contains("Warning"));
    cluster.await_running("whole");
    assert_says(&for_second(slice("slice", 100)), &["Warning", "\"second\" has DRA"]);
    await_words(cluster, "explain pod/slice", &["its scheduler lacks the feature gate"]);
    cluster.run("kubectl delete pods --all");
    await_none(cluster);
}

fn it_preempts_one_victim_while_a_batch_slice_waits(cluster: &Cluster) {
    cluster.run("kubectl create priorityclass production --value=1000");
    let batch = ["batch-1", "batch-2", "batch-3"];
    for name in batch {
        cluster.create(&whole(name)).unwrap();
        cluster.await_running(name);
    }
    cluster.create(&slice("batch-slice", 100)).unwrap();
    await_true("a Pending reservation", || !reservations(cluster).is_empty());
    let urgent = |name: &str| {
        let mut pod = whole(name);
        pod["spec"]["priorityClassName"] = json!("production");
        cluster.create(&pod).unwrap();
        cluster.await_running(name);
    };
    let survivors = || {
        let pods = cluster.run("kubectl get pods --field-selector status.phase=Running -o name");
        Vec::from_iter(batch.into_iter().filter(|name| pods.contains(name)))
    };
    urgent("urgent");
    assert_eq!(survivors().len(), 2);
    assert_eq!(cluster.get("pod batch-slice")["status"]["phase"], "Pending");

    // The slice has kept its turn. Its reservation is never a victim, though the slice is batch.
    cluster.run("kubectl delete pod urgent");
    cluster.await_running("batch-slice");
    urgent("again");
    assert_eq!(survivors().len(), 1);
    assert_eq!(cluster.get("pod batch-slice")["status"]["phase"], "Running");
}
