//! `make demo`: runs the example pods on simulated cards, and says what happened to each.
#![allow(clippy::unwrap_used)]

mod real;
mod stand_in;

use std::fs;

use serde_json::Value;
use shardgate_tests::{Cluster, repository, yaml};

const EXAMPLES: [&str; 3] = ["shared", "whole", "amd"];

fn main() {
    let values = fs::read_to_string(repository("manifests/examples/simulated.yaml")).unwrap();
    match Cluster::possible() {
        Ok(()) => real::run(&values),
        Err(reason) => {
            println!("No cluster can start here: {reason}.");
            println!("Running both binaries against a stand-in API server and kubelet instead.");
            stand_in::run(&yaml(&values));
            println!("\nSlices of any size need a real scheduler, so they are not shown.");
        }
    }
}

fn example(name: &str) -> Value {
    yaml(&fs::read_to_string(repository(&format!("manifests/examples/pods/{name}.yaml"))).unwrap())
}

/// The resource that an example asks for, and how much.
fn request(pod: &Value) -> (&str, &Value) {
    let limits = pod["spec"]["containers"][0]["resources"]["limits"].as_object().unwrap();
    limits.iter().map(|(resource, amount)| (resource.as_str(), amount)).next().unwrap()
}

fn report(written: &Value, stored: &Value, (verb, devices): (&str, &str)) {
    let (resource, amount) = request(written);
    println!("\npod/{}", written["metadata"]["name"].as_str().unwrap());
    println!("  asked for  {resource}: {amount}");
    let fields = [
        ("runtimeClassName", "/spec/runtimeClassName"),
        ("privileged", "/spec/containers/0/securityContext/privileged"),
        ("terminationGracePeriodSeconds", "/spec/terminationGracePeriodSeconds"),
    ];
    for (name, pointer) in fields {
        let [before, after] = [written, stored].map(|pod| match pod.pointer(pointer) {
            Some(value) => value.to_string(),
            None => "unset".to_owned(),
        });
        if before != after {
            println!("  changed    {name}: {before} -> {after}");
        }
    }
    println!("  {verb:<10} {devices}");
}
