//! Finds out why an accelerator pod fits on no node.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use shardgate_core::problem::Problem;
use shardgate_core::text::some_of;
use shardgate_k8s::watch::namespaced_key;
use shardgate_planner::fit::{Misfit, Subject, Verdict};

use super::findings::{Findings, Severity};
use super::survey::Survey;
use crate::scheduling;

pub(super) fn check(survey: &Survey, findings: &mut Findings) {
    report(survey, findings, |pod| !scheduling::has_our_claims(pod));
    // The check `dynamic` reports the pods with claims.
    if !survey.unscheduled.iter().any(scheduling::has_our_claims) {
        findings.otherwise_ok("no accelerator pod is stuck");
    }
}

pub(super) fn report(survey: &Survey, findings: &mut Findings, is_meant: fn(&Pod) -> bool) {
    let pods = Vec::from_iter(survey.unscheduled.iter().filter(|pod| is_meant(pod)));
    let verdicts = survey.snapshot.as_ref().map(|snapshot| scheduling::verdicts(snapshot, &pods));
    let mut verdicts = verdicts.into_iter().flatten();
    for pod in pods {
        let verdict = verdicts.next();
        let name = namespaced_key(pod);
        if let Some(problem) = scheduling::lost_claim(pod) {
            findings.report(Severity::Problem, &name, problem);
            continue;
        }
        if let Some(problem) = scheduling::why_untried(pod) {
            let is_lost =
                scheduling::other_scheduler(pod).is_some() && scheduling::message(pod).is_none();
            findings.report(
                if is_lost { Severity::Problem } else { Severity::Note },
                &name,
                problem,
            );
            continue;
        }
        let misfit = match verdict {
            Some(Verdict::Misfit(misfit)) => {
                Some(stranded(survey, pod, &misfit).unwrap_or(misfit.problem.uncoded()))
            }
            Some(Verdict::Fits(_)) => None,
            Some(Verdict::Unknown) | None => scheduling::shortage(pod),
        };
        findings.report(Severity::Problem, &name, scheduling::why_unschedulable(pod, misfit));
    }
}

/// The scheduler counts the holders of a withdrawn device against the node's healthy shards, so
/// they keep pods off the shards that are free.
fn stranded(survey: &Survey, pod: &Pod, misfit: &Misfit) -> Option<Problem<()>> {
    let Some(Subject::Resource(resource)) = &misfit.subject else { return None };
    let asked = scheduling::limits(pod).filter(|(name, _)| name == resource);
    let count = asked.map(|(_, count)| count).max().filter(|_| misfit.is_for_lack_of_room())?;
    survey.plugins().find_map(|(node, plugin)| {
        let mut free = 0u64;
        let mut counted = 0;
        let mut pods = BTreeSet::new();
        for device in &plugin.devices {
            let holders = device.holders.iter().filter(|it| it.resource == *resource);
            let held: u64 = holders.clone().map(|it| it.ids.len() as u64).sum();
            match device.resources.get(resource) {
                Some(shards) if device.healthy => free += (*shards as u64).saturating_sub(held),
                _ => {
                    counted += held;
                    pods.extend(holders.map(|it| format!("{}/{}", it.namespace, it.pod)));
                }
            }
        }
        (free >= count && free.saturating_sub(counted) < count).then(|| {
            let cause = format!(
                "{node} has {free} of {resource} free, but the scheduler counts the pods on a \
                 withdrawn device against that"
            );
            Problem::new((), cause, format!("move or delete {}", some_of(&pods)))
        })
    })
}
