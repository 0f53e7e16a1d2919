//! Finds the ResourceQuotas on accelerators that count nothing, or that keep claims out.
//!
//! A quota sees the pod after the webhook, so it misses every name that the webhook removes.

use std::collections::BTreeSet;

use kube::ResourceExt as _;
use shardgate_admission::cluster::{Cluster, Quotas, UncoveredLimit};
use shardgate_admission::quota::{self, Fate};
use shardgate_core::config::Namespace;
use shardgate_core::resource::MEMORY_COUNTER;
use shardgate_core::text::count;

use super::findings::Findings;
use super::lapses;
use super::survey::{Survey, capacities};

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
    refused_claims(survey, findings);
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

fn refused_claims(survey: &Survey, findings: &mut Findings) {
    let quotas = Quotas::of(survey.quotas.clone());
    let namespaces = BTreeSet::from_iter(survey.quotas.iter().filter_map(|it| it.namespace()));
    for namespace in namespaces.iter().filter(|name| survey.rules_in(name).is_some()) {
        for UncoveredLimit { quota, key, vendor } in quotas.uncovered(&survey.config, namespace) {
            if survey.config.is_dynamic_for(vendor) {
                let cause = format!(
                    "{key} cannot count a claim, so the namespace is refused slices of dynamic \
                     devices, and picks"
                );
                let remedy = format!("also write {}", budget(survey));
                findings.note(&format!("{namespace}/{quota}"), &cause, &remedy);
            }
        }
    }
}

fn budget(survey: &Survey) -> String {
    let is_on = survey.config.admission.charges_memory();
    let setting = if is_on { "" } else { " with `admission.memoryQuota: true`" };
    format!("requests.{MEMORY_COUNTER}{setting}")
}

fn resource_of(key: &str) -> &str {
    key.strip_prefix("requests.").or(key.strip_prefix("limits.")).unwrap_or(key)
}

fn report(survey: &Survey, subject: &str, key: &str, fate: Fate, findings: &mut Findings) {
    let name = resource_of(key);
    let charges_memory = survey.config.admission.charges_memory();
    let budget = budget(survey);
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
        Fate::Kept => {}
    }
}
