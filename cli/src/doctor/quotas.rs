//! Finds the ResourceQuotas on accelerators that count nothing.
//!
//! A quota sees the pod after the webhook, so it misses every name that the webhook removes.

use kube::ResourceExt as _;
use shardgate_admission::cluster::Cluster;
use shardgate_admission::quota::{self, Fate};
use shardgate_core::config::Namespace;
use shardgate_core::resource::MEMORY_COUNTER;

use super::findings::Findings;
use super::lapses;
use super::survey::{Survey, capacities};
use crate::output::count;

pub(super) fn check(survey: &Survey, findings: &mut Findings) {
    if survey.dry_run.is_none() || survey.config_error.is_some() {
        return;
    }
    let dra_problem = survey.dra.clone().map(Into::into);
    let cluster = Cluster { dra_problem, ..Cluster::of(Vec::new(), &survey.nodes) };
    let mut checked = 0;
    for quota in &survey.quotas {
        let name = &quota.namespace().unwrap_or_default();
        let namespace = Namespace { name, labels: survey.namespaces.get(name) };
        let subject = format!("{name}/{}", quota.name_any());
        let mut is_on_accelerators = false;
        for key in quota.spec.iter().flat_map(|spec| &spec.hard).flat_map(|hard| hard.keys()) {
            if let Some(fate) = quota::fate(&survey.config, &cluster, namespace, resource_of(key)) {
                is_on_accelerators = true;
                report(survey, &subject, key, fate, findings);
            }
        }
        checked += usize::from(is_on_accelerators);
    }
    if survey.config.admission.charges_memory() {
        let message = format!("the node lacks {MEMORY_COUNTER}, so it takes no accelerator pod");
        let remedy = "read the webhook's log; it adds the counter";
        for node in survey.nodes.iter().filter(|it| !capacities(it).contains_key(MEMORY_COUNTER)) {
            findings.problem(&node.name_any(), &message, remedy);
        }
    }
    lapses::charges(survey, findings);
    if checked > 0 {
        findings.otherwise_ok(&format!("{} on accelerators", count(checked, "quota")));
    }
}

fn resource_of(key: &str) -> &str {
    key.strip_prefix("requests.").or(key.strip_prefix("limits.")).unwrap_or(key)
}

fn report(survey: &Survey, subject: &str, key: &str, fate: Fate, findings: &mut Findings) {
    let name = resource_of(key);
    let charges_memory = survey.config.admission.charges_memory();
    let setting = if charges_memory { "" } else { " with `admission.memoryQuota: true`" };
    let budget = format!("requests.{MEMORY_COUNTER}{setting}");
    let mut counts_nothing = |cause: &str, remedy: &str| {
        findings.problem(subject, &format!("{key} counts nothing, because {cause}"), remedy);
    };
    match fate {
        Fate::Renamed(served) => counts_nothing(
            &format!("the webhook renames it to {served}"),
            &format!("write requests.{served}"),
        ),
        Fate::Claim => counts_nothing(
            "the webhook turns such requests into claims",
            &format!("write {budget}"),
        ),
        Fate::Size => counts_nothing(
            "the webhook turns such requests into sizes",
            &format!("write a quota for each size, or {budget}"),
        ),
        _ if name == MEMORY_COUNTER && !charges_memory => {
            counts_nothing("no pod is charged it", "set `admission.memoryQuota: true`")
        }
        _ if !key.starts_with("requests.") => counts_nothing(
            "Kubernetes counts such resources only by their requests",
            &format!("write requests.{name}"),
        ),
        Fate::ClaimIfPicked => {
            let cause =
                format!("{key} does not count pods that pick devices, since they get claims");
            findings.note(subject, &cause, &format!("also write {budget}"));
        }
        Fate::Kept => {}
    }
}
