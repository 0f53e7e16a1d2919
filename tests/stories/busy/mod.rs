//! Upgrades, faults and typos on a node that is full and has a queue.
//!
//! The bounds need free processors, so `make test` runs no other stories beside these two.
//! `make soak` runs each alone, and tightens `BUSY_LOSSES` and `BUSY_LAG_MS`. It also sets
//! `BUSY_UPGRADES`, `BUSY_FAULTS` and `BUSY_KILLS` for longer rounds.

mod queue;

use std::collections::BTreeMap;

use serde_json::json;
use shardgate_tests::{CARDS, Cluster, Hardware, Setup, assert_says, await_true};

use self::queue::{Queue, SHARDS};
use super::operator::await_words;
use super::{OURS, SHARED, setting};

const HELM: &str = "helm upgrade shardgate manifests/chart -n shardgate-system --reuse-values";
const PLUGIN: &str = "-l app.kubernetes.io/component=plugin";
const NONE: BTreeMap<String, String> = BTreeMap::new();

#[test]
#[ignore = "needs a cluster"]
fn upgrades_faults_and_typos_spare_the_queue() {
    let cluster = cluster(1);
    record(&cluster, "node node-1", "{.spec.taints[*].key}", "/run/taints");
    record(&cluster, "pods", "{.metadata.name} {.spec.nodeName}", "/run/pods");
    Queue::during(&cluster, |queue| {
        assert_eq!(queue.await_progress(), NONE);
        (0..setting("BUSY_UPGRADES", 3)).for_each(|round| upgrade(&cluster, queue, round));
        (0..setting("BUSY_FAULTS", 1)).for_each(|_| fault(&cluster, queue));
        pause(&cluster, queue);
        typos(&cluster, queue);
    });
}

#[test]
#[ignore = "needs a cluster"]
fn a_spare_takes_over_from_a_killed_plugin_before_the_queue_fails() {
    let cluster = cluster(3);
    Queue::during(&cluster, |queue| {
        assert_eq!(queue.await_progress(), NONE);
        let failed: usize = (0..setting("BUSY_KILLS", 3)).map(|_| kill(&cluster, queue)).sum();
        assert!(failed as u64 <= setting("BUSY_LOSSES", 9), "the kills failed {failed} pods");
    });
}

/// Only `node-1` has a card, so the whole queue waits for one plugin.
fn cluster(nodes: u8) -> Cluster {
    let cluster = Cluster::for_story(Setup { nodes, ..Setup::DEFAULT.with_stock_clocks() });
    cluster.simulate_cards();
    cluster.node(1).install_cards("nvidia", CARDS.lines().next().unwrap());
    let rule = json!({"shards": SHARDS, "allocation": "cdi"});
    let config = json!({"node": {"quietPeriod": "1s"}, "devices": [rule]});
    cluster.install(&json!({"config": config}).to_string());
    cluster.await_allocatable(SHARED, 10);
    cluster
}

fn upgrade(cluster: &Cluster, queue: &Queue, round: u64) {
    let command = match round % 3 {
        0 => format!("{HELM} --set-string plugin.podAnnotations.round={round}"),
        1 => format!("{OURS} rollout restart daemonset/shardgate-plugin"),
        _ => format!("{OURS} delete pod {PLUGIN} --wait=false"),
    };
    replace_plugin(cluster, &command);
    let (failed, tainted) = (queue.await_progress(), seconds_tainted(cluster));
    println!("`{command}`: {} pods failed; tainted for {tainted:.1} s", failed.len());
    assert_eq!(failed, NONE);
    assert!(tainted < 8.0, "other workloads waited for {tainted} s");
}

fn fault(cluster: &Cluster, queue: &Queue) {
    let cards = format!("{}.cards", Hardware::of("nvidia").library.0);
    cluster.run(&format!("sed -i s/ok/sick/ {cards}"));
    cluster.await_allocatable(SHARED, 0);
    await_true("the taint to go", || cluster.get("node node-1")["spec"]["taints"].is_null());
    cluster.run(&format!("sed -i s/sick/ok/ {cards}"));
    let (failed, tainted) = (queue.await_progress(), seconds_tainted(cluster));
    println!("a fault: {} pods failed; tainted for {tainted:.1} s", failed.len());

    let log = format!("{OURS} logs ds/shardgate-plugin | grep 'a device is unhealthy' | tail -1");
    let found = seconds(cluster, cluster.run(&log).split(' ').next().unwrap());
    for pod in failed.keys() {
        let bound = cluster.run(&format!("grep -m1 '{pod} node-1' /run/pods | cut -d' ' -f1"));
        // Our watch lags the binding, and the scheduler needs a moment to see the taint.
        let late = bound.parse::<f64>().unwrap() - found;
        assert!(late < lag(), "{pod} was bound {late} s after the fault was found");
    }
}

/// Returns how many pods failed. Only those may that reach the kubelet before the spare does.
fn kill(cluster: &Cluster, queue: &Queue) -> usize {
    let registrations = || {
        cluster.run(&format!("{OURS} logs {PLUGIN} --tail=-1 | grep 'registered with the kubelet'"))
    };
    let before = registrations();
    let killed = cluster.run(
        "pid=$(pgrep --oldest --full '^shardgate-plugin serve'); echo $EPOCHREALTIME; kill -KILL $pid",
    );
    let failed = queue.await_progress();
    let after = registrations();
    let line = after.strip_prefix(&before).expect("the container was restarted").trim();
    let registered = seconds(cluster, line.split(' ').next().unwrap());
    let gap = registered - killed.parse::<f64>().unwrap();
    println!("kill -9: {} pods failed; registered again after {:.0} ms", failed.len(), gap * 1e3);
    for pod in failed.keys() {
        let late = denied_at(cluster, pod) - registered;
        assert!(late < lag(), "{pod} was denied {late} s after the spare had registered");
    }
    failed.len()
}

/// When the kubelet failed this pod. Its log's lines start like `I0131 23:59:59.000000`.
fn denied_at(cluster: &Cluster, pod: &str) -> f64 {
    let log = cluster.node(1).log("kubelet");
    let denial = log.lines().find(|it| it.contains("Pod admission denied") && it.contains(pod));
    let line = denial.unwrap_or_else(|| panic!("{pod} failed after it was admitted"));
    seconds(cluster, &format!("{}/{}", &line[1..3], &line[3..21]))
}

/// How many seconds one process may need to hear of what another did.
fn lag() -> f64 {
    setting("BUSY_LAG_MS", 2000) as f64 / 1e3
}

/// No successor comes, as when the node leaves the DaemonSet's selector.
fn pause(cluster: &Cluster, queue: &Queue) {
    cluster.run("kubectl label node node-1 shardgate.dev/plugin=paused");
    await_true("the plugin to leave", || plugins(cluster).is_empty());
    assert!(cluster.get("node node-1")["spec"]["taints"].is_null());
    cluster.run("kubectl label node node-1 shardgate.dev/plugin-");
    let (failed, tainted) = (queue.await_progress(), seconds_tainted(cluster));
    println!("a pause: {} pods failed; tainted for {tainted:.1} s", failed.len());
    assert_eq!(failed, NONE);
}

fn typos(cluster: &Cluster, queue: &Queue) {
    let change = cluster.try_run("kubectl shardgate validate -f -", "devices: [{mode: whole}]");
    assert_says(
        &change.unwrap(),
        &["node-1: 1 nvidia device from {mode: shared, shards: 10", "whole"],
    );
    let too_large =
        "slices: {a: {memory: 81Gi, cores: 9%}}\ndevices: [{mode: sliced, slices: [a]}]";
    let rejection = cluster.try_run("kubectl shardgate validate -f -", too_large);
    assert_says(&rejection.unwrap_err(), &["node-1: the rule at line 2", "has 81920"]);

    let by_helm = cluster.try_run(&format!("{HELM} --set config.devices[0].shard=2"), "");
    assert_says(&by_helm.unwrap_err(), &["/config/devices/0", "'shard'", "shards"]);

    let typo = json!({"data": {"config.yaml": "devices:\n  - shard: 2\n"}}).to_string();
    let edit = format!("{OURS} patch configmap shardgate --patch-file /dev/stdin");
    let cause = "configmap/shardgate:2: unknown key \"shard\"; did you mean `shards`?";
    assert_says(&cluster.try_run(&edit, &typo).unwrap_err(), &[cause]);

    // With no webhook to ask, the API server stores it.
    cluster.run(&format!("{OURS} scale deployment shardgate-webhook --replicas=0"));
    await_true("the typo to be stored", || cluster.try_run(&edit, &typo).is_ok());
    cluster.run(&format!("{OURS} scale deployment shardgate-webhook --replicas=2"));
    replace_plugin(cluster, &format!("{OURS} delete pods --all --wait=false"));
    cluster.await_shardgate();
    assert_eq!(queue.await_progress(), NONE);
    await_words(cluster, "doctor", &[cause, "last good configuration"]);
    await_true("an Event from each server", || {
        let events = cluster.run("kubectl get events -A --field-selector reason=ConfigRejected");
        events.contains("node/node-1") && events.contains("configmap/shardgate ")
    });

    // The repair that `doctor` advises must win over the edit by hand.
    let report = cluster.try_run("kubectl shardgate doctor", "").unwrap_err();
    assert_says(&report, &["--force-conflicts"]);
    cluster.run(&format!("{HELM} --force-conflicts"));
    await_words(cluster, "doctor", &["ok    configuration: accepted"]);
}

/// Appends the time and some fields to a file on the node, at each change to these objects.
fn record(cluster: &Cluster, objects: &str, fields: &str, file: &str) {
    cluster.run(&format!(
        r#"(kubectl get {objects} --watch -o jsonpath='{fields}{{"\n"}}' |
            while read -r line; do echo "$EPOCHREALTIME $line"; done) >>{file} 2>/dev/null &"#
    ));
}

fn plugins(cluster: &Cluster) -> String {
    cluster.run(&format!("{OURS} get pods {PLUGIN} -o name"))
}

fn replace_plugin(cluster: &Cluster, command: &str) {
    let old = plugins(cluster);
    cluster.run(command);
    await_true("a new plugin, alone", || {
        let now = plugins(cluster);
        now.lines().count() == 1 && now != old
    });
}

fn seconds(cluster: &Cluster, time: &str) -> f64 {
    cluster.run(&format!("date --date '{time}' +%s.%N")).parse().unwrap()
}

/// For how long the node has had a taint since the last call.
fn seconds_tainted(cluster: &Cluster) -> f64 {
    let log = cluster.run("cat /run/taints; : >/run/taints");
    let changes = Vec::from_iter(log.lines().map(|line| {
        let (time, taint) = line.split_once(' ').unwrap_or((line, ""));
        (time.parse::<f64>().unwrap(), !taint.is_empty())
    }));
    assert!(changes.last().is_none_or(|(_, is_tainted)| !is_tainted), "the taint was left");
    changes.windows(2).filter(|pair| pair[0].1).map(|pair| pair[1].0 - pair[0].0).sum()
}
