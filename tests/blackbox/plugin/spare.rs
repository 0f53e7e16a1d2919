//! `supervise` and the spare that it keeps.

use std::fs;
use std::process::Command;

use shardgate_tests::{Plugin, Process, await_some, await_true};

use super::{SHARED, machine};
use crate::assert_says;

/// The IDs of its children, the oldest first.
fn servers(plugin: &Plugin) -> Vec<String> {
    let id = plugin.process.id();
    let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
    children.split_whitespace().map(str::to_owned).collect()
}

fn kill(pid: &str) {
    assert!(Command::new("kill").args(["-KILL", pid]).status().unwrap().success());
}

#[test]
fn the_spare_takes_over_is_replaced_and_ends_with_the_supervisor() {
    let machine = machine("");
    let kubelet = machine.kubelet();
    let mut plugin = Plugin::spawn(&mut machine.command("supervise"));
    let first = kubelet.plugin(SHARED);
    let pair = || await_some("a spare", || <[String; 2]>::try_from(servers(&plugin)).ok());
    let [serving, spare] = pair();
    kill(&serving);
    await_true("its stream to end", || !first.is_streaming());
    assert_eq!(kubelet.plugin(SHARED).healthy(), first.healthy());
    await_true("a new spare", || pair()[0] == spare);

    let lost = pair()[1].clone();
    kill(&lost);
    await_true("another spare", || pair()[1] != lost);
    let last = pair();
    assert_eq!(last[0], spare);
    plugin.process.terminate();
    assert!(plugin.process.wait().success());
    await_true("both to end", || {
        let state = |pid| fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        last.iter().map(state).all(|state| state.is_empty() || state.contains("zombie"))
    });
}

#[test]
fn an_error_and_a_loop_of_crashes_end_the_supervisor() {
    let broken = machine("devices: [{shard: 2}]");
    let said = Process::failure(&mut broken.command("supervise"));
    assert_eq!(said.matches("did you mean `shards`").count(), 1, "{said}");

    let machine = machine("");
    let mut plugin = Plugin::spawn(&mut machine.command("supervise"));
    let mut killed = Vec::new();
    await_true("it to give up", || {
        if let Some(pid) = servers(&plugin).into_iter().next().filter(|it| !killed.contains(it)) {
            kill(&pid);
            killed.push(pid);
        }
        plugin.process.log().contains("error: ")
    });
    assert!(!plugin.process.wait().success());
    assert_says(&plugin.process.log(), &["error: the plugin was killed by signal 9"]);
}
