//! Checks of the webhook, and of what it depends on.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use shardgate_core::config::ClassChoice;
use shardgate_core::vendor::Vendor;

use super::probe::Probe;
use super::survey::{Survey, stock};
use super::{Findings, Level, count};

/// Our own certificates are replaced with 30 days left, and cert-manager's likewise.
const SOON: SignedDuration = SignedDuration::from_hours(7 * 24);

pub(super) fn answers(survey: &Survey, findings: &mut Findings) {
    let kubectl = survey.kubectl();
    let logs = format!("read `{kubectl} logs deployment/shardgate-webhook`");
    let probe = match &survey.probe {
        Some(_) if survey.namespace.is_none() => {
            let remedy = "kubectl delete mutatingwebhookconfiguration shardgate";
            return findings.problem(
                "",
                "the API server still calls it, which blocks accelerator pods",
                remedy,
            );
        }
        Some(probe) => probe,
        None if survey.namespace.is_none() => return,
        None if survey.webhook.is_empty() => return findings.otherwise("switched off"),
        None => {
            return findings.problem(
                "",
                "it runs, but its MutatingWebhookConfiguration is missing",
                "apply the chart again",
            );
        }
    };
    if survey.webhook.is_empty() {
        let effect = if *probe == Probe::Bypassed { "go unchecked" } else { "are refused" };
        let remedy = format!("{kubectl} scale deployment/shardgate-webhook --replicas=2");
        return findings.problem(
            "",
            format!("no replica runs, so accelerator pods {effect}"),
            remedy,
        );
    }
    for replica in &survey.webhook {
        let waiting = replica.status.as_ref().map(|it| it.waiting_for.as_ref());
        match waiting {
            Err(_) if survey.is_down(&replica.node) => findings.note(
                &replica.pod,
                "its node is not ready",
                "wait for Kubernetes to replace it",
            ),
            Err(silence) => {
                findings.problem(&replica.pod, format!("it {silence}"), silence.remedy(&kubectl))
            }
            Ok(Some(cause)) => {
                findings.problem(&replica.pod, format!("it is not ready: {cause}"), &logs)
            }
            Ok(None) => {}
        }
    }
    let path = "check that the Service shardgate-webhook has endpoints, and that firewalls and NetworkPolicies let the API server reach their port, which is webhook.port; webhook.hostNetwork helps where it cannot reach pods at all";
    match probe {
        Probe::Answered => {
            let replicas = count(survey.webhook.len(), "replica");
            findings.otherwise(format!("{replicas}; the API server reaches and trusts it"));
        }
        Probe::Failed(cause) if cause.contains("x509") || cause.contains("certificate") => {
            let remedy =
                format!("with webhook.tls, give the chart the CA that signed it; otherwise {logs}");
            findings.problem("", format!("the API server does not trust it: {cause}"), remedy);
        }
        Probe::Failed(cause) => {
            findings.problem("", format!("the API server cannot reach it: {cause}"), path)
        }
        Probe::Bypassed => findings.problem(
            "",
            "a test pod got past it, so the API server cannot reach or does not trust it",
            path,
        ),
        Probe::Inconclusive(cause) => findings.note(
            "",
            format!("it could not be tried: {cause}"),
            "run this as someone who may create pods in a namespace that it applies to",
        ),
    }
}

pub(super) fn certificate(survey: &Survey, findings: &mut Findings) {
    let expiries = survey.webhooks().filter_map(|(_, it)| it.certificate_expires.parse().ok());
    let Some(first): Option<Timestamp> = expiries.min() else { return };
    let left = first.duration_since(survey.now);
    if left < SOON {
        let tense = if left.is_negative() { "expired" } else { "expires" };
        let remedy = format!(
            "renew the Secret that webhook.tls names; without one, `{} logs deployment/shardgate-webhook` says why it was not replaced",
            survey.kubectl()
        );
        findings.problem("", format!("it {tense} at {first}"), remedy);
    }
    findings.otherwise(format!("valid for {} more days", left.as_hours() / 24));
}

pub(super) fn classes(survey: &Survey, findings: &mut Findings) {
    // With an error, the webhook has a configuration that we cannot see.
    if survey.probe.is_none() || survey.namespace.is_none() || survey.config_error.is_some() {
        return;
    }
    // A Node's status is up to ten seconds behind its plugin.
    let served = survey.plugins().flat_map(|(_, it)| it.resources.keys().map(String::as_str));
    let offered =
        BTreeSet::from_iter(survey.nodes.iter().flat_map(|it| stock(it).into_keys()).chain(served));
    let mut needed = BTreeSet::new();
    for classes in survey.config.admission.all_rules().map(|rules| &rules.runtime_class) {
        for family in offered.iter().filter_map(|name| classes.family_of(name)) {
            if let ClassChoice::Mapped(class) | ClassChoice::Fallback(class) =
                classes.choice_for(family)
            {
                needed.insert((class, family));
            }
        }
    }
    for (class, family) in needed.iter().filter(|it| !survey.classes.contains(it.0)) {
        let level = if needs_no_runtime(survey, family) { Level::Note } else { Level::Problem };
        findings.add(
            level,
            "",
            format!("the RuntimeClass {class} does not exist, so {family} pods run without it"),
            Some(format!("create it, as the vendor's toolkit does; if they need none, map {family} to \"\" in admission.runtimeClass.map")),
        );
    }
    for (pod, _) in
        survey.webhooks().filter(|(_, it)| it.runtime_classes.is_none() && it.waiting_for.is_none())
    {
        findings.problem(
            pod,
            "the webhook may not list them",
            "apply the chart again, for its ClusterRole",
        );
    }
    let present = needed.iter().map(|it| it.0).filter(|it| survey.classes.contains(*it));
    let names = Vec::from_iter(BTreeSet::from_iter(present)).join(", ");
    findings.otherwise(if names.is_empty() { "none is needed" } else { &names });
}

/// Only a variable needs the vendor's runtime to act on it.
fn needs_no_runtime(survey: &Survey, family: &str) -> bool {
    let devices = survey.plugins().flat_map(|(_, it)| &it.devices);
    let mut ours = devices.filter(|it| it.known_vendor() == Vendor::of_resource(family)).peekable();
    ours.peek().is_some() && ours.all(|it| it.allocation.as_deref() != Some("env"))
}
