//! Checks that the cluster can serve slices of `dynamic` devices, and finds the pods that wait for one.

use shardgate_core::config::AdmissionMode;
use shardgate_core::problem::Problem;
use shardgate_core::text::count;
use shardgate_k8s::dra::Unsupported;

use super::findings::{CLUSTER, Findings, Severity};
use super::pending;
use super::survey::Survey;
use crate::scheduling;

pub(super) fn check(survey: &Survey, findings: &mut Findings) {
    for pod in &survey.stranded {
        let message = "the pod has a claim on a node without the plugin, so it cannot end";
        let remedy =
            "let the plugin run there again until the pod has ended, or delete it with --force";
        findings.problem(pod, message, remedy);
    }
    if !survey.config.has_dynamic_rule() {
        return;
    }
    // Our own test is the fresher. But it needs a permission that the webhook is sure to have.
    let own = survey.dra.as_ref().filter(|it| !matches!(it, Unsupported::Unknown(_)));
    let lack = own.cloned().map(Problem::from);
    let failure = survey.webhooks().find_map(|(_, status)| status.dra_problem());
    if let Some(lack) = &lack {
        findings.report(
            Severity::Note,
            CLUSTER,
            lack.clone().context("only whole devices are served"),
        );
    } else if let Some(failure) = failure {
        findings.report(Severity::Problem, CLUSTER, failure);
    } else {
        check_reservations(survey, findings);
    }
    if survey.config.admission.all_rules().any(|rules| rules.mode == AdmissionMode::Audit) {
        let message = "under `mode: audit`, no request becomes a claim, so those pods get no slice";
        findings.note(CLUSTER, message, "set `mode: enforce` for the namespaces that need one");
    }
    pending::report(survey, findings, scheduling::has_our_claims);
    if lack.is_none() {
        let reserved = survey.devices().filter(|(_, device)| device.reserved).count();
        let reserved = count(reserved, "device");
        findings
            .otherwise_ok(&format!("the cluster can serve slices; {reserved} reserved for them"));
    }
}

fn check_reservations(survey: &Survey, findings: &mut Findings) {
    for (pod, status) in survey.webhooks() {
        if let Some(error) = &status.planner_error {
            let remedy = "apply the chart again, and let no other admission rule change or refuse \
                          the pods shardgate-reservation-*";
            findings.problem(pod, &format!("the planner fails: {error}"), remedy);
        }
    }
    for (node, device) in survey.devices() {
        if let Some(problem) = device.claim_problem() {
            findings.report(Severity::Problem, node, problem.context("no slice can be served"));
        }
    }
}
