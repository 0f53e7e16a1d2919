//! Validation refuses what breaks a guard, and takes any route that mutation could have chosen.

use super::claims::{DYNAMIC, MIXED, annotated, node, usual};
use super::*;

#[test]
fn it_does_not_trust_the_annotation_of_changes() {
    let cluster = with_nodes(&["nvidia.com/gpu.shared"]);
    let is_admitted = |pod: &Value| validated(&cluster, "", pod).is_ok();
    let stored = admit_in(&cluster, "", gpu_pod()).unwrap().pod;

    let mut open = stored.clone();
    let env = open["spec"]["containers"][0]["env"].as_array_mut().unwrap();
    env.retain(|variable| variable["value"] != "");
    assert!(!is_admitted(&open));
    open["metadata"]["annotations"] = json!({});
    assert!(!is_admitted(&open));

    let mut unmutated = stored.clone();
    unmutated["spec"]["runtimeClassName"] = Value::Null;
    assert!(is_admitted(&unmutated), "a later webhook may choose the class");
    unmutated["metadata"]["annotations"] = json!({});
    assert!(!is_admitted(&unmutated), "the mutating call failed open");
}

#[test]
fn another_view_of_the_nodes_refuses_no_route() {
    let offering = node(&["nvidia.com/gpu"], &["nvidia"], &[16384]);
    for (by, then) in [(&offering, &usual()), (&usual(), &offering)] {
        let config = MIXED.replace("[hami]", "[hami], visibilityGuard: none");
        let stored = admit_in(by, &config, asking("nvidia.com/gpu=1")).unwrap().pod;
        assert_eq!(validated(then, &config, &stored), Ok(()));
    }
}

#[test]
fn a_charge_may_exceed_the_cost_and_not_fall_short() {
    let stored = admit_in(&usual(), DYNAMIC, asking("nvidia.com/gpumem=9000")).unwrap().pod;
    let charged = |mib| {
        let pod = serde_json::from_str(&stored.to_string().replace("\"9000\"", mib)).unwrap();
        validated(&usual(), DYNAMIC, &pod)
    };
    assert_eq!(charged("\"9001\""), Ok(()));
    assert!(charged("\"8999\"").unwrap_err().contains("charged 9000 MiB"));
}

#[test]
fn a_request_that_no_mutation_leaves_is_refused() {
    let config = "
admission: {dialects: [hami], visibilityGuard: none, rewrite: {amd.com/gpu: amd.com/gpu.shared}}
devices: [{mode: dynamic}]";
    let cases = [
        ("amd.com/gpu=1", "is served as amd.com/gpu.shared"),
        ("nvidia.com/gpumem=1", "read HAMi's names"),
        (".sliced=1 .sliced.memory-mib=1", "served the request for \"nvidia.com/gpu.sliced\""),
    ];
    for (limits, words) in cases {
        let forged = annotated(asking(limits), "shardgate.dev/changes", "[]");
        let said = validated(&usual(), config, &forged).unwrap_err();
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn audit_mode_names_what_a_later_webhook_added() {
    let config = "admission: {mode: audit}";
    let validation = |context: &Context<'_>| validate(context, Subject::NewPod).unwrap();
    let warnings = in_context(&usual(), config, &gpu_pod(), validation).unwrap().join("\n");
    assert!(
        warnings.contains("audit: would change /spec/containers/0/securityContext"),
        "{warnings}"
    );
}
