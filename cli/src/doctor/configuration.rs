//! Checks that the configuration parses, and that every server has accepted it.

use super::findings::{CLUSTER, Findings};
use super::survey::Survey;

pub(super) fn check(survey: &Survey, findings: &mut Findings) {
    if survey.namespace.is_none() {
        let remedy = "install it, or see --context and --shardgate-namespace";
        return findings.problem(CLUSTER, "Shardgate is not installed here", remedy);
    }
    let remedy = format!(
        "correct it with `helm upgrade` or `{} edit configmap shardgate`. Running pods keep the last valid configuration, but a pod that restarts may lose it",
        survey.kubectl()
    );
    if let Some(error) = &survey.config_error {
        return findings.problem(CLUSTER, error, &remedy);
    }
    for resource in &survey.unmatched {
        let message =
            format!("the ConfigMap names {resource}, but such pods are not sent to the webhook");
        findings.problem(CLUSTER, &message, "make the same edit with `helm upgrade`");
    }
    for (pod, status) in survey.webhooks() {
        status.config_error.iter().for_each(|error| findings.problem(pod, error, &remedy));
    }
    for (node, status) in survey.plugins() {
        let errors = status.config_error.iter().chain(&status.inventory_error);
        errors.for_each(|error| findings.problem(node, error, &remedy));
    }
    findings.otherwise_ok("accepted");
}
