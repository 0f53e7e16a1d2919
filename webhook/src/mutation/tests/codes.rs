use super::*;
use crate::review::answer;

fn respond(config: &str, pod: Value) -> Value {
    let review = json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "request": {"uid": "u", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": pod},
    });
    let config = Config::parse(config.as_bytes()).unwrap();
    let reply = answer(&config, &with_nodes(&[]), review.to_string().as_bytes()).unwrap();
    serde_json::from_slice::<Value>(&reply.json).unwrap()["response"].take()
}

#[test]
fn the_codes_never_change() {
    let s = String::new;
    let cases = [
        (Denial::Privileged(s()), "privileged"),
        (Denial::BidirectionalMount { container: s(), mount: s() }, "bidirectional-mount"),
        (Denial::GraceAnnotation(s()), "invalid-grace-period"),
        (
            Denial::SleepBeyondGrace { container: s(), hook: "", seconds: 2, max: 1 },
            "sleep-beyond-grace-period",
        ),
        (Denial::Request { container: s(), problem: s(), on_offer: s() }, "invalid-request"),
        (Denial::VnpuInInitContainer(s()), "vnpu-in-init-container"),
        (Denial::Crowded, "too-many-containers"),
        (Denial::Selection { annotation: "", problem: s() }, "invalid-selection"),
    ];
    for (denial, code) in cases {
        assert_eq!(denial.code(), code);
    }
}

#[test]
fn a_refusal_carries_its_code_to_the_client_and_the_audit_log() {
    let cases = [(gpu_pod(), 403, "privileged"), (json!({"spec": 3}), 400, "unreadable-review")];
    for (pod, status, code) in cases {
        let response = respond("admission: {privilege: {action: deny}}", pod);
        assert_eq!(response["allowed"], false);
        assert_eq!(response["status"]["code"], status);
        assert_eq!(response["status"]["details"]["causes"][0]["reason"], code);
        assert_eq!(response["auditAnnotations"], json!({"refusal-code": code}));
    }
}

#[test]
fn audit_mode_reports_the_code_that_it_waives() {
    let response = respond("admission: {mode: audit, privilege: {action: deny}}", gpu_pod());
    assert_eq!(response["allowed"], true);
    assert_eq!(response["auditAnnotations"]["would-refuse-code"], "privileged");
}
