//! The commands in the README and the manual, as a new user would type them.

use std::process::Command;

use shardgate_tests::{Cluster, Example, Hardware, assert_says, await_true, piped, repository};
use wildmatch::WildMatch;

use super::operator::await_words;
use super::{OURS, with_driver};

/// `library/` is where an image without a registry is. The only node must keep its webhook.
const PRELUDE: &str = r#"cd /run/user; NODE=node-1 REGISTRY=library
kubectl() { if [[ $1 == drain ]]; then command kubectl "$@" --pod-selector=none; else command kubectl "$@"; fi; }"#;

/// How the output of a command that fails shows it.
const FAILURES: [&str; 3] = ["FAIL ", ": failed", "exceeded quota"];

const FIRST_STEPS: &str = "docs/first-steps.md";

/// A node as its owner has it before Shardgate: a driver, two cards and a RuntimeClass.
fn bare_node() -> Cluster {
    let cluster = with_driver();
    cluster.run("mkdir /run/user; ln -s $PWD/manifests /run/user");
    cluster
}

fn follow(cluster: &Cluster, page: &str) {
    for Example { kind, text, .. } in Example::of(page) {
        match &*kind {
            "sh" => {
                let is_build =
                    |line: &&str| line.starts_with("make ") || line.starts_with("cargo ");
                let (builds, rest): (Vec<_>, Vec<_>) = text.lines().partition(is_build);
                let dry =
                    r#"make() { command make -n "$@"; }; cargo() { command cargo "$@" --help; }"#;
                let mut bash = Command::new("bash");
                let (code, _, said) = piped(
                    bash.arg("-e").current_dir(repository("")),
                    format!("{dry}\n{}", builds.join("\n")),
                );
                assert_eq!(code, 0, "{said}");
                cluster.run(&format!("{PRELUDE}\n{}", rest.join("\n")));
            }
            "console" => {
                for (command, shown) in text[2..].split("\n$ ").filter_map(|it| it.split_once('\n'))
                {
                    try_example(cluster, command, shown);
                }
            }
            "yaml config" => drop(cluster.try_run("cat >/run/user/config.yaml", &text).unwrap()),
            // A pod is meant for the configuration above it, and not for the one that is installed.
            "yaml object" if text.contains("kind: Pod\n") => {
                let explain = "kubectl shardgate explain --config /run/user/config.yaml -f -";
                cluster.try_run(explain, &text).unwrap();
                cluster.try_run(&format!("{OURS} create --dry-run=server -f -"), &text).unwrap();
            }
            "yaml object" => {
                drop(cluster.try_run("kubectl create --dry-run=server -f -", &text).unwrap())
            }
            "yaml values" => drop(cluster.try_run("cat >/run/user/values.yaml", &text).unwrap()),
            _ => {}
        }
    }
}

/// Waits until the command prints what the manual shows. It must fail if that shows a failure, and only then.
fn try_example(cluster: &Cluster, command: &str, shown: &str) {
    if command.contains("clear-fault") {
        cause_a_fault_that_needs_a_reset(cluster);
    }
    let must_fail = FAILURES.iter().any(|words| shown.contains(words));
    await_true(command, || {
        let outcome = cluster.try_run(&format!("{PRELUDE}\n{command}"), "");
        let has_failed = outcome.is_err();
        let said = outcome.unwrap_or_else(|said| said);
        println!("$ {command}\n{said}\n(failed: {has_failed})");
        has_failed == must_fail && WildMatch::new(&shown.replace("...", "*")).matches(&said)
    });
}

fn cause_a_fault_that_needs_a_reset(cluster: &Cluster) {
    let cards = format!("{}.cards", Hardware::of("nvidia").library.0);
    cluster.run(&format!("sed -i 2s/ok/xid119/ {cards}"));
    await_words(cluster, "status", &["Xid 119"]);
    cluster.run(&format!("sed -i s/xid119/ok/ {cards}"));
}

#[test]
#[ignore = "needs a cluster"]
fn every_command_of_the_manual_works() {
    let cluster = bare_node();
    let first = ["README.md", "docs/recipes.md", FIRST_STEPS];
    first[..2].iter().for_each(|page| follow(&cluster, page));
    cluster.run(
        "kubectl -n class delete statefulset notebook; kubectl -n vision delete quota gpu-memory
        for ns in default class models; do kubectl -n $ns delete pods --all --grace-period=1; done",
    );
    follow(&cluster, FIRST_STEPS);
    // The sample values in install.md select nodes by this label, and name this image.
    cluster.run("kubectl label node node-1 accelerator=true");
    cluster.run("ctr -n k8s.io images tag $(ctr -n k8s.io images ls -q | grep library/shardgate: | sed 'p;s|.*/|example.com/|')");
    // These take something away that the others need.
    let last = ["docs/kubectl.md", "docs/changes.md", "docs/platforms.md", "docs/install.md"];
    let mut pages = Example::pages();
    pages.retain(|page| !first.contains(&page.as_str()));
    pages.sort_by_key(|page| last.iter().position(|it| it == page));
    pages.iter().for_each(|page| follow(&cluster, page));
}

#[test]
#[ignore = "needs a cluster"]
fn doctor_names_each_of_four_things_that_a_new_user_breaks() {
    let cluster = bare_node();
    follow(&cluster, FIRST_STEPS);
    let edit = r#"{"data": {"config.yaml": "version: 1\ndevices: [{shard: 4}]"}}"#;
    let breakages = [
        (
            "kubectl delete runtimeclass nvidia".to_owned(),
            "FAIL  runtime classes: the RuntimeClass nvidia does not exist",
        ),
        (
            format!("{OURS} scale deployment/shardgate-webhook --replicas=0"),
            "FAIL  webhook: no replica runs, so accelerator pods are refused",
        ),
        (
            format!("sed -i 2s/ok/xid79/ {}.cards", Hardware::of("nvidia").library.0),
            "FAIL  devices (node-1): nvidia 1 is unhealthy: Xid 79",
        ),
        (
            // The webhook would refuse this edit, but its replicas are gone by now.
            format!("until {OURS} patch configmap shardgate -p '{edit}'; do sleep 1; done"),
            "FAIL  configuration: configmap/shardgate:2: unknown key \"shard\"; did you mean `shards`?",
        ),
    ];
    for (before, (breakage, finding)) in breakages.iter().enumerate() {
        cluster.run(breakage);
        await_true(finding, || {
            let report = cluster.try_run("kubectl shardgate doctor", "").err().unwrap_or_default();
            println!("{report}\n");
            // Classes are not checked against a configuration that cannot be read.
            let standing = (before + 1).min(3);
            let count = |text| report.matches(text).count();
            report.contains(finding)
                && count("FAIL") == standing
                && count("   -> ") == standing + count("note  usage")
        });
    }
    let status = cluster.try_run("kubectl shardgate status", "").unwrap_err();
    assert_says(&status, &["1/10   default/plain", "unhealthy   ░", "node-1, nvidia 1: Xid 79"]);
    assert_says(
        &cluster.run("kubectl describe node node-1"),
        &["DeviceUnhealthy", "is unhealthy: Xid 79"],
    );
}
