//! `doctor` finds what is wrong with the webhook's registration, and its remedies work.

use serde_json::json;
use shardgate_tests::{Cluster, await_some, await_true};

use crate::operator::await_words;
use crate::{OURS, SHARED, dry_run, installed, pod, simulated};

const APPLY: &str =
    "helm -n shardgate-system upgrade shardgate manifests/chart --reuse-values --force-conflicts";
const VALIDATING: &str = "validatingwebhookconfiguration shardgate";

#[test]
#[ignore = "needs a cluster"]
fn each_remedy_for_the_registration_works_when_it_is_followed() {
    let cluster = &installed(&simulated());
    let misdirect = |webhook| {
        let path = format!("/webhooks/{webhook}/clientConfig/service/name");
        let patch = json!([{"op": "replace", "path": path, "value": "elsewhere"}]);
        format!("kubectl patch {VALIDATING} --type json -p '{patch}'")
    };
    let cases = [
        (
            misdirect(0),
            "ValidatingWebhookConfiguration does not work, so accelerator pods are refused",
        ),
        (misdirect(1), "has another caBundle or Service"),
        (format!("kubectl delete {VALIDATING}"), "ValidatingWebhookConfiguration is missing"),
        (
            "kubectl delete mutatingwebhookconfiguration shardgate".into(),
            "MutatingWebhookConfiguration is missing",
        ),
        (format!("{OURS} scale deployment shardgate-webhook --replicas=0"), "no replica runs"),
    ];
    for (fault, finding) in cases {
        cluster.run(&fault);
        follow_remedy(cluster, finding);
        await_words(cluster, "doctor", &["ok    webhook: 2 replicas"]);
        await_admission(cluster);
    }

    // All that is left of an installation is its validating configuration.
    let stored = cluster.run(&format!("kubectl get {VALIDATING} -o yaml"));
    cluster.run("helm -n shardgate-system uninstall shardgate --no-hooks --wait");
    cluster.try_run("kubectl create -f -", &stored).unwrap();
    follow_remedy(cluster, "the API server still calls the webhook");
    await_admission(cluster);
}

#[track_caller]
fn follow_remedy(cluster: &Cluster, finding: &str) {
    let remedy = await_some(finding, || {
        let report = cluster.try_run("kubectl shardgate doctor", "").err()?;
        let remedy = report.split_once(finding)?.1.split_once("-> ")?.1.lines().next()?;
        Some(remedy.to_owned())
    });
    cluster.run(if remedy.starts_with("apply the chart again") { APPLY } else { &remedy });
}

#[track_caller]
fn await_admission(cluster: &Cluster) {
    await_true("admission", || dry_run(cluster, &pod("p", json!({SHARED: 1}))).is_ok());
}
