//! The codes beside each reason, which programs may rely on.

use serde_json::{Value, json};
use shardgate_core::problem::Code;
use shardgate_tests::{CARDS, Machine, await_true};

use crate::assert_says;

#[test]
fn no_code_changes_its_spelling() {
    let released = "xid reset-needed memory-errors device-fault unreadable device-gone node-missing \
        held-by-other-plugin injection-unavailable spec-unusable file-unwritable cordoned \
        invalid-rule enforcer-missing memory-unknown mig-on mig-off mig-empty unknown-id same-device \
        several-quotas scheduler-decision driver-missing not-offered advice";
    for word in released.split(' ') {
        assert_eq!(Code::known(Some(word)).map(Code::as_str), Some(word));
    }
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
