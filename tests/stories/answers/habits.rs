//! The commands as kubectl's users type them, as an administrator and as a tenant.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Hardware, assert_says, await_true};

use super::{LOST_CLAIM, ask, cluster};
use crate::guards::{create_namespaces, in_namespace};
use crate::operator::await_words;
use crate::priority::on;
use crate::{SHARED, pod, slice};

const TENANT: &str = "--as alice -n team";

#[test]
#[ignore = "needs a cluster"]
fn administrators_and_tenants_learn_why_pods_wait_and_what_is_left() {
    let cluster = &cluster();
    create_namespaces(cluster, &["team", "secret-project"]);
    cluster.run(
        "kubectl -n team create rolebinding alice --clusterrole=edit --user=alice
         kubectl -n team create quota budget --hard=requests.shardgate.dev/gpu-memory-mib=150000",
    );
    let mut neighbour = on("node-1", slice("hidden-name", 9000));
    neighbour["metadata"]["annotations"] = json!({"nvidia.com/devices": "2"});
    cluster.create(&in_namespace("secret-project", neighbour)).unwrap();
    cluster.await_running("-n secret-project hidden-name");
    cluster.create(&deployment("web", 2, on("node-2", slice("", 20000)))).unwrap();
    cluster.run("kubectl -n team rollout status deployment/web --timeout=60s");

    a_waiting_pod_gets_the_same_figures_with_and_without_the_nodes(cluster);
    capacity_shows_the_room_and_what_waits(cluster);
    a_tenant_sees_their_own(cluster);
    workloads_are_explained(cluster);
    a_pod_that_loses_a_claim_is_explained_and_replaced(cluster);
    a_copy_for_debugging_runs_as_the_refusal_says(cluster);
    a_fault_reaches_the_holder(cluster);
    drain_leaves_a_bare_pod_unless_forced(cluster);
    a_cordoned_device_is_out_of_service_and_not_forgotten(cluster);
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(
        ask(cluster, "version --request-timeout 30", ""),
        (json!({"client": version, "webhook": {version: 2}, "plugin": {version: 3}}), true)
    );
}

fn deployment(name: &str, replicas: u32, pod: Value) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": pod["spec"]});
    let spec =
        json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name, "namespace": "team"}, "spec": spec})
}

/// What a command prints, and its exit code.
fn run(cluster: &Cluster, command: &str) -> (String, u8) {
    let said = cluster.run(&format!("kubectl-shardgate {command} 2>&1 && echo -n 0 || echo -n $?"));
    println!("$ {command}\n{said}");
    let (text, code) = said.split_at(said.len() - 1);
    (text.to_owned(), code.parse().unwrap())
}

#[track_caller]
fn assert_prints(cluster: &Cluster, command: &str, code: u8, words: &[&str]) -> String {
    let (said, found) = run(cluster, command);
    let said = said.lines().map(|it| Vec::from_iter(it.split_whitespace()).join(" "));
    let said = Vec::from_iter(said).join("\n");
    assert_says(&said, words);
    assert_eq!(found, code, "{command}");
    said
}

fn a_waiting_pod_gets_the_same_figures_with_and_without_the_nodes(cluster: &Cluster) {
    cluster.create(&in_namespace("team", slice("large", 40000))).unwrap();
    let cause = "the pod needs 40000 MiB on one device; the largest gap is 31000, on node-1 (of 8 \
                 devices: 1 short of free memory, 2 tainted, 5 too small)";
    for user in ["-n team", TENANT] {
        await_words(
            cluster,
            &format!("{user} explain large"),
            &[cause, "ask for at most 31000 MiB"],
        );
    }
    await_words(cluster, "doctor", &["FAIL  dynamic (team/large)", cause]);
    let events = cluster.run(&format!("kubectl {TENANT} get events"));
    let told = run(cluster, &format!("{TENANT} explain large -o yaml")).0 + &events;
    assert!(!told.contains("secret-project") && !told.contains("hidden-name"), "{told}");

    let mut lost = pod("lost", json!({"nvidia.com/gpu": 1}));
    lost["spec"]["schedulerName"] = json!("hami-scheduler");
    assert_says(&cluster.create(&lost).unwrap(), &["no node runs HAMi; remove `schedulerName`"]);
    assert_prints(cluster, "explain po/lost", 1, &["\"hami-scheduler\"", "remove `schedulerName`"]);
    cluster.create(&pod("typo", json!({"nvidia.com/gpu": 1, "nvidia.com/gpucore": 30}))).unwrap();
    await_words(
        cluster,
        "doctor",
        &["FAIL  pending pods (default/typo)", "did you mean nvidia.com/gpucores?"],
    );
    cluster.run("kubectl delete pod lost typo");
}

/// Once a pod's status lacks one claim, Kubernetes 1.34 lists that and the others in turn.
fn a_pod_that_loses_a_claim_is_explained_and_replaced(cluster: &Cluster) {
    let mut pair = on("node-1", slice("", 30000));
    let mut second = pair["spec"]["containers"][0].clone();
    second["name"] = json!("second");
    pair["spec"]["containers"].as_array_mut().unwrap().push(second);
    cluster.create(&deployment("pair", 1, pair)).unwrap();
    let explain = "-n team explain deploy/pair";
    await_words(cluster, explain, &["30000 MiB + 30000 MiB at once"]);

    let first = cluster.get("-n team pods -l app=pair")["items"][0].take();
    let name = first["metadata"]["name"].as_str().unwrap();
    let loss = json!([{"op": "remove", "path": "/status/resourceClaimStatuses/0"}]);
    cluster.run(&format!(
        "kubectl -n team patch pod {name} --subresource=status --type=json -p '{loss}'"
    ));
    await_words(cluster, explain, &[LOST_CLAIM, "create it again"]);
    await_words(cluster, "doctor", &["FAIL  dynamic (team/pair-", LOST_CLAIM]);
    cluster.run(&format!("kubectl -n team wait --for=delete pod/{name} --timeout=120s"));
    cluster.run("kubectl -n team delete deployment pair --cascade=foreground");
}

fn capacity_shows_the_room_and_what_waits(cluster: &Cluster) {
    assert_prints(
        cluster,
        "capacity",
        0,
        &[
            "Stand-in nvidia.com/gpu 5 of 8 ████████░░ 221068 of 270068 MiB 80000 MiB on node-3 0 1",
            "Stand-in nvidia.com/gpu.shared 2 of 2",
            "1 pod for 40000 MiB of 1 nvidia device: team/large",
        ],
    );
    let of_node = assert_prints(
        cluster,
        "capacity -o wide -l kubernetes.io/hostname=node-1",
        0,
        &["\nnode-1 2 of 3"],
    );
    assert!(!of_node.contains("node-2"));
    let (fit, _) = ask(cluster, "capacity --fit nvidia.com/gpumem=15000", "");
    assert_eq!((&fit["count"], &fit["nodes"]), (&json!(5), &json!({"node-1": 4, "node-2": 1})));
    assert_prints(
        cluster,
        &format!("capacity --fit {SHARED}=3"),
        1,
        &["No pod", "has more than 2"],
    );
    assert_prints(cluster, "capacity --fit cpu=1", 2, &["asks for no accelerator"]);
    assert_prints(
        cluster,
        "capacity --fit nvidia.com/gpumem=lots",
        2,
        &["is no limit; write it like"],
    );
    let status = assert_prints(
        cluster,
        "status -l kubernetes.io/hostname=node-2 -o wide",
        0,
        &["24000 MiB, GPU-", "▒▒▒▒▒▒▒▒░░ -/83%"],
    );
    assert!(!status.contains("node-1"));
}

fn a_tenant_sees_their_own(cluster: &Cluster) {
    await_words(cluster, &format!("{TENANT} status"), &["80000/150000"]);
    for command in ["status", "capacity"] {
        let words = [
            "Running node-2 20000 MiB of 1 nvidia device 20000 MiB of nvidia/",
            "large Pending",
            "80000/150000 70000",
        ];
        let said = assert_prints(cluster, &format!("{command} {TENANT}"), 0, &words);
        assert!(!said.contains("hidden-name"));
    }
    assert_prints(cluster, &format!("{TENANT} status -A"), 2, &["forbidden"]);
    assert_prints(
        cluster,
        &format!("{TENANT} capacity --fit nvidia.com/gpu=1"),
        2,
        &["--dry-run=server"],
    );
}

fn workloads_are_explained(cluster: &Cluster) {
    for typed in ["deploy/web", "deployments.apps web", "-l app=web"] {
        let said = assert_prints(cluster, &format!("{TENANT} explain {typed}"), 0, &[]);
        assert_eq!(said.matches("is Running on node-2").count(), 2);
    }
    // The budget has room for three more, and the node for one.
    cluster.run("kubectl -n team scale deployment/web --replicas=6");
    let words =
        ["are Pending", "the largest gap is 4000, on node-2", "was not created", "exceeded quota"];
    await_words(cluster, &format!("{TENANT} explain deploy/web"), &words);
    assert_prints(
        cluster,
        "explain -A",
        1,
        &["team/large is Pending", "secret-project/hidden-name is Running"],
    );
    assert_prints(cluster, "explain sts/web -n team", 2, &["there is no statefulset/web"]);
    let spec = json!({"suspend": true, "template": {"spec": {"restartPolicy": "Never", "containers": slice("", 1)["spec"]["containers"]}}});
    cluster.create(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "later"}, "spec": spec})).unwrap();
    assert_prints(cluster, "explain job/later", 1, &["job/later is suspended"]);
    cluster.run("kubectl -n team delete deployment/web pod/large");
}

fn a_copy_for_debugging_runs_as_the_refusal_says(cluster: &Cluster) {
    let debug = "kubectl -n secret-project debug hidden-name --copy-to=copy --profile=general --image=busybox:1.37";
    assert_says(&cluster.try_run(debug, "").unwrap_err(), &["--keep-annotations"]);
    cluster.run(&format!("{debug} --keep-annotations"));
    cluster.await_running("-n secret-project copy");
    cluster.run("kubectl -n secret-project delete pod copy --grace-period=1");
}

fn a_fault_reaches_the_holder(cluster: &Cluster) {
    let library = Hardware::of("nvidia").library.0;
    cluster.run(&format!("sed -i 3s/ok/xid79/ {library}.cards"));
    let words = ["its device nvidia/2 is unhealthy: Xid 79", "delete the pod"];
    await_words(cluster, "explain hidden-name -n secret-project", &words);
    let events = "kubectl -n secret-project get events --field-selector reason=DeviceUnhealthy";
    await_true("the Event", || cluster.run(events).contains(words[0]));
    await_out_of_service(cluster, 1);
}

/// All devices of a node count for the moment in which it changes its layout.
#[track_caller]
fn await_out_of_service(cluster: &Cluster, count: u32) {
    await_true(&format!("{count} to be out of service"), || {
        ask(cluster, "capacity", "").0["pools"][0]["outOfService"] == count
    });
}

fn drain_leaves_a_bare_pod_unless_forced(cluster: &Cluster) {
    let drain = "drain node-1 2";
    let stays = "no controller, and stay: secret-project/hidden-name; use --force";
    assert_prints(
        cluster,
        &format!("{drain} --dry-run"),
        1,
        &["nvidia/2 cordoned (dry run)", stays],
    );
    let evicting = "evicting pod secret-project/hidden-name";
    assert_prints(cluster, &format!("{drain} --dry-run=server --force"), 0, &[evicting]);
    assert!(!cluster.node(1).object().to_string().contains("shardgate.dev/cordon"));
    assert_prints(cluster, drain, 1, &[stays]);
    assert!(
        cluster.get("-n secret-project pod hidden-name")["metadata"]["deletionTimestamp"].is_null()
    );
    assert_prints(
        cluster,
        &format!("{drain} --force --timeout 60s"),
        0,
        &[evicting, "nvidia/2 drained"],
    );
}

fn a_cordoned_device_is_out_of_service_and_not_forgotten(cluster: &Cluster) {
    cluster.run("kubectl-shardgate cordon node-1 1");
    cluster.node(1).await_allocatable("nvidia.com/gpu", 1);
    await_true("the kubelet to forget both", || {
        cluster.node(1).object()["status"]["capacity"]["nvidia.com/gpu"] == "1"
    });
    await_out_of_service(cluster, 2);
    let mut picky = on("node-1", slice("picky", 1000));
    picky["metadata"]["annotations"] = json!({"nvidia.com/devices": "1"});
    cluster.create(&picky).unwrap();
    await_words(cluster, "explain picky", &["are unhealthy or cordoned"]);
}
