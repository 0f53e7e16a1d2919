//! The configuration and state that earlier releases wrote, in `tests/stored`.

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
    ids.sort_by_key(Value::to_string);
    assert!(!plugin.process.log().contains("damaged"));
    let status = plugin.status();
    // Without a cluster, a dynamic device cannot be published.
    let is_faulty = |it: &&Value| it["healthy"] == false && it["faultCode"] != "dra-unavailable";
    let faults = status["devices"].as_array().unwrap().iter().filter(is_faulty);
    json!({"ids": ids, "faulty": Value::from_iter(faults.map(|it| it["device"].clone()))})
}

/// Drops what an answer has gained since it was recorded, so that the rest must be the same.
/// NVIDIA's have gained its nodes beside the variable, and the variable and the quota beside CDI
/// names. Its slices and AMD's have gained our library. `injection.rs` and `slices.rs` pin those.
fn as_recorded(mut served: Value, recorded: &Value) -> Value {
    let entries = served["ids"].as_array_mut().unwrap().iter_mut();
    for (now, then) in entries.zip(recorded["ids"].as_array().unwrap()) {
        let resource = now[0].as_str().unwrap();
        if resource.starts_with("nvidia.com/") || resource.starts_with("amd.com/gpu.sliced") {
            let old = Vec::from_iter(then[2].as_str().unwrap().split(' '));
            // HAMi-core's accounting file and the preload file have moved.
            let as_then = |word| {
                let moved = ["CUDA_DEVICE_MEMORY_SHARED_CACHE=", "ro:/etc/ld.so.preload<-"];
                let start = moved.into_iter().find(|start| str::starts_with(word, start));
                let then = start.and_then(|start| old.iter().find(|old| old.starts_with(start)));
                then.copied().unwrap_or(word)
            };
            let words = now[2].as_str().unwrap().split(' ').map(as_then);
            let kept = words.filter(|word| old.contains(word) || word.starts_with("cdi:"));
            now[2] = json!(Vec::from_iter(kept).join(" "));
        }
    }
    served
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
        assert_eq!(as_recorded(served(&fresh), &expected), expected, "by the configuration alone");

        // Now only the state knows of the fault, and of what the held IDs stand for.
        let machine = machine("{node: {quietPeriod: 1h}, devices: [{mode: hidden}]}", "ok");
        copy(&release.join("state"), &machine.path("/state"));
        machine.set_claims(&claims);
        assert_eq!(as_recorded(served(&machine), &expected), expected, "by the state alone");
        assert_eq!(machine.json("/state/format.json")["version"], 1);
        assert_says(machine.json("/state/config.json")["text"].as_str().unwrap(), &["hidden"]);
    }
}
