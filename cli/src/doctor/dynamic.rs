//! Checks that the cluster can serve `dynamic` devices, and finds the pods that wait for one.

use kube::ResourceExt as _;
use shardgate_core::config::AdmissionMode;
use shardgate_k8s::dra::Unsupported;

use super::findings::{CLUSTER, Findings, Severity};
use super::survey::Survey;
use crate::scheduling;

pub(super) fn check(survey: &Survey, findings: &mut Findings) {
    if !survey.config.has_dynamic_rule() {
        return;
    }
    // Our own test is the fresher. But it needs a permission that the webhook is sure to have.
    let own = survey.dra.as_ref().filter(|it| !matches!(it, Unsupported::Unknown(_)));
    if let Some(unsupported) = own {
        findings.report(Severity::Problem, CLUSTER, unsupported.clone().into());
    } else if let Some(problem) = survey.webhooks().find_map(|(_, status)| status.dra_problem()) {
        findings.report(Severity::Problem, CLUSTER, problem);
    }
    if survey.config.admission.all_rules().any(|rules| rules.mode == AdmissionMode::Audit) {
        let message =
            "under `mode: audit`, no request becomes a claim, so those pods get no dynamic device";
        findings.note(CLUSTER, message, "set `mode: enforce` for the namespaces that need one");
    }
    for pod in survey.unscheduled.iter().filter(|pod| scheduling::has_our_claims(pod)) {
        let name = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
        if let Some(problem) = scheduling::why_claims_wait(pod) {
            findings.report(Severity::Problem, &name, problem);
        }
    }
    findings.otherwise_ok("the cluster keeps the sizes of claims");
}
