//! Checks of the webhook, its certificate and the RuntimeClasses that it assigns.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use shardgate_core::config::ClassChoice;
use shardgate_core::problem::Code;
use shardgate_core::text::count;
use shardgate_core::vendor::Vendor;

use super::dry_run::DryRun;
use super::findings::{CLUSTER, Findings, Severity};
use super::survey::{Survey, capacities};
use super::validation;

/// Certificates are renewed with 30 days left, so one with less than this has missed its renewal.
const MIN_VALIDITY: SignedDuration = SignedDuration::from_hours(7 * 24);

pub(super) fn availability(survey: &Survey, findings: &mut Findings) {
    let kubectl = survey.kubectl();
    let read_logs = format!("read `{kubectl} logs deployment/shardgate-webhook`");
    let is_registered = survey.dry_run.is_some() || survey.validation.exists();
    let is_leftover =
        survey.namespace.is_none() || survey.dry_run.is_none() && survey.webhook.is_empty();
    let dry_run = match &survey.dry_run {
        _ if is_registered && is_leftover => {
            let message = "the API server still calls the webhook, which blocks accelerator pods";
            let remedy = "kubectl delete mutatingwebhookconfiguration,validatingwebhookconfiguration \
                          shardgate --ignore-not-found";
            return findings.problem(CLUSTER, message, remedy);
        }
        None if survey.namespace.is_none() => return,
        None if survey.webhook.is_empty() => return findings.otherwise_ok("switched off"),
        None => {
            let message = "the webhook runs, but its MutatingWebhookConfiguration is missing";
            return findings.problem(CLUSTER, message, "apply the chart again");
        }
        Some(dry_run) => dry_run,
    };
    validation::check(survey, findings);
    if survey.webhook.is_empty() {
        let effect = if *dry_run == DryRun::Bypassed { "go unchecked" } else { "are refused" };
        let message = format!("no replica runs, so accelerator pods {effect}");
        let remedy = format!("{kubectl} scale deployment/shardgate-webhook --replicas=2");
        return findings.problem(CLUSTER, &message, &remedy);
    }
    for pod in &survey.webhook {
        match pod.status.as_ref().map(|it| it.waiting_for.as_ref()) {
            Err(_) if survey.down_nodes().contains(&pod.node) => {
                findings.note(&pod.name, "the node is not ready", "wait for a replacement pod")
            }
            Err(error) => findings.problem(&pod.name, &error.cause, &error.remedy),
            Ok(Some(cause)) => {
                findings.problem(&pod.name, &format!("the pod is not ready: {cause}"), &read_logs)
            }
            Ok(None) => {}
        }
        for refusal in pod.status.iter().flat_map(|status| &status.refused_watches) {
            findings.problem(&pod.name, refusal, Code::WatchRefused.usual_remedy());
        }
        for problem in pod.status.iter().flat_map(|status| &status.watch_problems) {
            findings.report(Severity::Note, &pod.name, problem.clone());
        }
    }
    let check_network = "check that the Service shardgate-webhook has endpoints, and that firewalls and NetworkPolicies let the API server reach webhook.port on them; if it cannot reach pods at all, set webhook.hostNetwork";
    match dry_run {
        DryRun::Answered => {
            let replicas = count(survey.webhook.len(), "replica");
            findings.otherwise_ok(&format!("{replicas}; the API server reaches and trusts it"));
        }
        DryRun::Failed(cause) if cause.contains("x509") || cause.contains("certificate") => {
            let message = format!("the API server does not trust it: {cause}");
            let remedy = format!(
                "with webhook.tls, give the chart the CA that signed it; otherwise {read_logs}"
            );
            findings.problem(CLUSTER, &message, &remedy);
        }
        DryRun::Failed(cause) => {
            let message = format!("the API server cannot reach it: {cause}");
            findings.problem(CLUSTER, &message, check_network);
        }
        DryRun::Bypassed => {
            let message =
                "a test pod got past it, so the API server cannot reach or does not trust it";
            findings.problem(CLUSTER, message, check_network);
        }
        DryRun::Inconclusive(cause) => {
            let remedy =
                "run this as a user who may create pods in a namespace that the webhook covers";
            findings.note(CLUSTER, &format!("the webhook could not be tested: {cause}"), remedy);
        }
    }
}

pub(super) fn certificate(survey: &Survey, findings: &mut Findings) {
    let expiries =
        survey.webhooks().filter_map(|(_, status)| status.certificate_expires.parse().ok());
    let Some(first): Option<Timestamp> = expiries.min() else { return };
    let left = first.duration_since(survey.now);
    if left < MIN_VALIDITY {
        let tense = if left.is_negative() { "expired" } else { "expires" };
        let remedy = format!(
            "renew the Secret that webhook.tls names; if it names none, `{} logs deployment/shardgate-webhook` says why the renewal failed",
            survey.kubectl()
        );
        findings.problem(CLUSTER, &format!("the certificate {tense} at {first}"), &remedy);
    }
    findings.otherwise_ok(&format!("valid for {} more days", left.as_hours() / 24));
}

pub(super) fn runtime_classes(survey: &Survey, findings: &mut Findings) {
    // While the ConfigMap is invalid, the webhook uses an older configuration that we cannot see.
    if survey.dry_run.is_none() || survey.namespace.is_none() || survey.config_error.is_some() {
        return;
    }
    // A Node's status is up to ten seconds behind its plugin, so both are consulted.
    let served = survey.plugins().flat_map(|(_, plugin)| plugin.resources.keys());
    let listed = survey.nodes.iter().flat_map(|node| capacities(node).into_keys());
    let offered = BTreeSet::from_iter(listed.chain(served.map(String::as_str)));
    let mut present = BTreeSet::new();
    for classes in survey.config.admission.all_rules().map(|rules| &rules.runtime_class) {
        for family in offered.iter().filter_map(|name| classes.family_of(name)) {
            let (ClassChoice::Mapped(class) | ClassChoice::Fallback(class)) =
                classes.choice_for(family)
            else {
                continue;
            };
            if survey.classes.contains(class) {
                present.insert(class);
                continue;
            }
            let level =
                if needs_no_runtime(survey, family) { Severity::Note } else { Severity::Problem };
            let message =
                format!("the RuntimeClass {class} does not exist, so {family} pods run without it");
            let remedy = format!(
                "create it, as the vendor's toolkit does; if they need none, map {family} to \"\" in admission.runtimeClass.map"
            );
            findings.add(level, CLUSTER, &message, Some(&remedy));
        }
    }
    for (pod, status) in survey.webhooks() {
        if status.runtime_classes.is_none() && status.waiting_for.is_none() {
            let remedy = "apply the chart again to restore its ClusterRole";
            findings.problem(pod, "the webhook may not list RuntimeClasses", remedy);
        }
    }
    let names = Vec::from_iter(present).join(", ");
    findings.otherwise_ok(if names.is_empty() { "none is needed" } else { &names });
}

/// Only injection by environment variable depends on the vendor's runtime.
fn needs_no_runtime(survey: &Survey, family: &str) -> bool {
    let devices = survey.devices().map(|(_, device)| device);
    let mut ours = devices.filter(|it| it.known_vendor() == Vendor::of_resource(family)).peekable();
    ours.peek().is_some() && ours.all(|it| it.allocation.as_deref() != Some("env"))
}
