//! The codes beside each reason, which programs may rely on.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};
use shardgate_core::problem::Code;
use shardgate_tests::{CARDS, Machine, await_true, repository};

use super::check::report;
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
    assert_eq!(status["devices"][0]["fault"], "uncorrectable memory errors");
    assert_says(&status["devices"][0]["faultRemedy"].to_string(), &["repair the device"]);
    let remedy = status["devices"][1]["withheldRemedy"].as_str().unwrap();
    assert!(remedy.starts_with("install the enforcer") && status["warningRemedies"][1] == remedy);
    assert_says(
        &plugin.get("/metrics"),
        &["code=\"memory-errors\"} 1", "code=\"enforcer-missing\"} 1", "code=\"unknown-id\"} 1"],
    );
}

#[test]
fn check_gives_each_problem_a_remedy_that_fits_it() {
    let sliced = "{match: {index: 0}, mode: sliced, slices: [half], enforcer: {required: false}}";
    let config =
        format!("{{preset: dynamic, slices: {{half: {{memory: 50%}}}}, devices: [{sliced}]}}");
    let machine = Machine::new(&config);
    machine.install("nvidia", "", CARDS);
    let (_, report) = report(&machine, &["--container-runtime", "containerd://1.7.27"]);
    let remedy_for = |words: &str| {
        let mut problems = report["problems"].as_array().unwrap().iter();
        let found = problems.find(|problem| problem["message"].to_string().contains(words));
        found.unwrap_or_else(|| panic!("{report}"))["remedy"].to_string()
    };
    assert_says(&remedy_for("accounting only"), &["install an enforcer"]);
    assert_says(&remedy_for("DRA injects by CDI"), &["turn CDI on"]);
}
