//! The configuration and state that earlier releases wrote, in `tests/stored`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use shardgate_tests::{CARDS, Machine, Webhook, await_true, repository, yaml};

use super::summary;
use crate::assert_says;

/// The machine that they were all written on. It has a card in every mode.
fn machine(config: &str, amd: &str) -> Machine {
    let machine = Machine::new(config);
    machine.install("nvidia", "", &CARDS.replace("24576 ok", "24576 mig"));
    machine.install("ascend", "", "c1 11 5 65536 ok\nc2 12 4 65536 ok\nc3 13 6 65536 ok\n");
    machine.install("amd", "", &format!("d1 21 5 65536 ok\nd2 22 4 65536 {amd}\n"));
    machine.add_nodes("/lib/libvgpu.so /opt/xpu/lib/libvruntime.so");
    machine
}

/// Every listed ID with its resource and its answer, and every fault.
fn served(machine: &Machine) -> Value {
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    await_true("readiness", || plugin.is_ready());
    let mut ids = Vec::new();
    for resource in kubelet.resources() {
        let registered = kubelet.plugin(&resource);
        let answer = |id: &String| registered.allocate(&[id]).map(|it| summary(Ok(it))).ok();
        ids.extend(registered.ids().iter().map(|id| json!([resource, id, answer(id)])));
    }
    let status = plugin.status();
    ids.sort_by_key(Value::to_string);
    assert!(!plugin.process.log().contains("damaged"));
    let is_faulty = |it: &&Value| it["healthy"] == false;
    let faults = status["devices"].as_array().unwrap().iter().filter(is_faulty);
    json!({"ids": ids, "faulty": Value::from_iter(faults.map(|it| it["device"].clone()))})
}

/// The IDs and faults must be as recorded. Returns each word that an answer has gained or lost.
fn changes(served: &Value, recorded: &Value) -> String {
    assert_eq!(served["faulty"], recorded["faulty"]);
    let [today, then] = [served, recorded].map(|it| it["ids"].as_array().unwrap());
    let id = |entry: &Value| json!([entry[0], entry[1]]);
    // 0.2.0 listed no ID of its dynamic device, so no pod can have stored one.
    let dynamic = json!(["huawei.com/npu", "5::1"]);
    let was_listed = then.iter().any(|entry| id(entry) == dynamic);
    let today = today.iter().filter(|entry| was_listed || id(entry) != dynamic);
    assert_eq!(Value::from_iter(today.clone().map(id)), Value::from_iter(then.iter().map(id)));
    let mut changes = String::new();
    for (today, then) in today.zip(then) {
        let resource = today[0].as_str().unwrap();
        let [new, old] = [today, then]
            .map(|entry| BTreeSet::from_iter(entry[2].as_str().unwrap_or("refused").split(' ')));
        changes.extend(old.difference(&new).map(|word| format!("{resource} - {word}\n")));
        let gained = new.difference(&old).map(|word| without_hash(word));
        changes.extend(gained.map(|word| format!("{resource} + {word}\n")));
    }
    changes
}

/// A new file's name may end in a hash that differs with each build or run.
fn without_hash(word: &str) -> &str {
    let stem = word.trim_end_matches(".so").trim_end_matches(|it: char| it.is_ascii_hexdigit());
    if stem.ends_with('-') && word.contains('/') && !word.starts_with("cdi:") { stem } else { word }
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-rT").args([from, to]).status().unwrap().success());
}

#[test]
fn what_a_release_stored_means_the_same_today() {
    let releases = fs::read_dir(repository("tests/stored")).unwrap().map(|it| it.unwrap().path());
    let releases = Vec::from_iter(releases.filter(|it| it.is_dir()));
    assert!(!releases.is_empty());
    for release in releases {
        let config = fs::read_to_string(release.join("config.yaml")).unwrap();
        if std::env::var_os("RECORD").as_deref() == release.file_name() {
            let machine = machine(&config, "sick");
            fs::write(release.join("served.json"), format!("{:#}\n", served(&machine))).unwrap();
            copy(&machine.path("/state"), &release.join("state"));
        }
        let expected = yaml(&fs::read_to_string(release.join("served.json")).unwrap());
        let claims = expected["ids"].as_array().unwrap().iter();
        let claims = Vec::from_iter(
            claims.map(|it| ("pod", it[0].as_str().unwrap(), it[1].as_str().unwrap())),
        );
        assert!(Webhook::start(&config, None, &[]).is_ready());
        let fresh = machine(&config, "sick");
        let changed = changes(&served(&fresh), &expected);
        let name = release.file_name().unwrap().display();
        let listing = repository(&format!("tests/blackbox/plugin/answers-since-{name}.txt"));
        if std::env::var_os("UPDATE_ANSWERS").is_some() {
            fs::write(&listing, &changed).unwrap();
        }
        let intended = fs::read_to_string(listing).unwrap_or_default();
        assert_eq!(changed, intended, "by the configuration alone; UPDATE_ANSWERS=1 accepts this");

        // Now only the state knows of the fault, and of what the held IDs stand for.
        let machine = machine("{node: {quietPeriod: 1h}, devices: [{mode: hidden}]}", "ok");
        copy(&release.join("state"), &machine.path("/state"));
        machine.set_claims(&claims);
        assert_eq!(changes(&served(&machine), &expected), intended, "by the state alone");
        assert_eq!(machine.json("/state/format.json")["version"], 1);
        assert_says(machine.json("/state/config.json")["text"].as_str().unwrap(), &["hidden"]);
    }
}
