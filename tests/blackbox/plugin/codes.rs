//! The codes beside each reason, which programs may rely on.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};
use shardgate_core::problem::Code;
use shardgate_tests::{CARDS, Machine, await_true, repository};

use crate::assert_says;

/// The codes in the first column of the manual's tables, and in its sentence on warnings.
fn documented() -> BTreeSet<String> {
    let page = fs::read_to_string(repository("docs/operations.md")).unwrap();
    let section = page.split("\n## ").find(|it| it.starts_with("Reason codes")).unwrap();
    let lists = section.lines().filter_map(|line| match line.strip_prefix('|') {
        Some(row) => row.split('|').next(),
        None => line.strip_prefix("A warning is"),
    });
    lists.flat_map(|list| list.split('`').skip(1).step_by(2)).map(str::to_owned).collect()
}

#[test]
fn the_manual_lists_exactly_the_codes_that_exist() {
    let existing = BTreeSet::from_iter(Code::ALL.iter().map(|code| code.as_str().to_owned()));
    assert_eq!(existing, documented());
}

#[test]
fn status_and_metrics_give_the_code_beside_the_text() {
    let sliced = "{match: {index: 1}, mode: sliced, slices: [half]}";
    let machine =
        Machine::new(&format!("{{slices: {{half: {{memory: 50%}}}}, devices: [{sliced}]}}"));
    machine.install("nvidia", "", &CARDS.replacen("ok", "sick", 1));
    machine.plug_in("metax", "c0 c1 0 1024 ok");
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    await_true("readiness", || plugin.is_ready());
    kubelet.plugin(super::SHARED).allocate(&["junk"]).unwrap_err();

    let status = plugin.status();
    let codes = |device: &Value| json!([device["faultCode"], device["withheldCode"]]);
    let codes = Value::from_iter(status["devices"].as_array().unwrap().iter().map(codes));
    assert_eq!(codes, json!([["memory-errors", null], [null, "enforcer-missing"]]));
    assert_eq!(status["warningCodes"], json!(["driver-missing", "not-offered"]));
    assert_says(
        &plugin.get("/metrics"),
        &["code=\"memory-errors\"} 1", "code=\"enforcer-missing\"} 1", "code=\"unknown-id\"} 1"],
    );
}
