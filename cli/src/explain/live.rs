//! `explain pod/NAME`: what happened to a pod that was submitted.
//!
//! It reads only the pod's own namespace, so the stock `view` role is enough, and a tenant learns
//! nothing of others.

use std::collections::BTreeMap;

use anyhow::{Context as _, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, Pod, ResourceQuota};
use kube::api::ListParams;
use kube::{Api, ResourceExt as _};
use serde::Serialize;
use serde::de::DeserializeOwned;
use shardgate_core::pod::{
    CHANGES, DEVICES, HeldDevice, ListedChange, PLANNER_REASONS, SHORTAGE, STUCK, WARNINGS,
};
use shardgate_core::problem::Problem;
use shardgate_core::resource::{MEMORY_COUNTER, is_dns_subdomain};
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use super::diff::dotted;
use crate::cluster::{ClusterTarget, get, list};
use crate::exit::Exit;
use crate::output::{BAD, BOLD, GOOD, ODD, OutputFormat, PLAIN, Page};
use crate::scheduling::{self, requests};

const NOT_CREATED: &str = "NotCreated";
const TIME_TO_END: SignedDuration = SignedDuration::from_secs(10);

#[derive(Debug, Default, Serialize)]
struct Report {
    pod: String,
    /// The pod's phase, or `NotCreated`.
    state: String,
    node: Option<String>,
    /// Why it does not run.
    cause: Option<String>,
    remedy: Option<String>,
    /// What the planner last said that it does for the pod, or why it does nothing.
    planner: Option<String>,
    devices: Vec<HeldDevice>,
    changes: Vec<ListedChange>,
    /// Those that are neither the cause nor the reason of a change.
    warnings: Vec<String>,
    /// The namespace's quotas on accelerators, if one may be the cause.
    quotas: Vec<String>,
}

pub(super) async fn run(
    typed: &str,
    format: OutputFormat,
    target: &ClusterTarget,
) -> anyhow::Result<Exit> {
    let name = match typed.split_once('/') {
        None => typed,
        Some((kind, name)) if ["pod", "pods", "po"].contains(&&*kind.to_lowercase()) => name,
        Some(_) => bail!("cannot explain {}; write pod/NAME, or -f FILE", quoted(typed)),
    };
    ensure!(is_dns_subdomain(name), "{} is not a pod's name; for a file, use -f", quoted(name));
    let client = target.connect().await?;
    let namespace = target.namespace.as_deref().unwrap_or(client.default_namespace());
    let report = match get(Api::<Pod>::namespaced(client.clone(), namespace), name).await? {
        Some(pod) if !is_pending(&pod) => of_pod(&pod, &[]),
        Some(pod) => {
            let uid = pod.uid().unwrap_or_default();
            let own = ListParams::default().fields(&format!("involvedObject.uid={uid}"));
            of_pod(&pod, &list(Api::namespaced(client.clone(), namespace), own).await?)
        }
        None => {
            let refusals = ListParams::default().fields("reason=FailedCreate");
            let events = list(Api::namespaced(client.clone(), namespace), refusals).await?;
            let quotas =
                list(Api::namespaced(client.clone(), namespace), ListParams::default()).await?;
            let report = of_missing(name, &events, &quotas);
            report
                .with_context(|| format!("there is no pod {name} in the namespace {namespace}"))?
        }
    };
    format.print(&report, Report::describe)?;
    Ok(Exit::finding_if(report.cause.is_some()))
}

fn of_pod(pod: &Pod, events: &[Event]) -> Report {
    let json = serde_json::json!(pod);
    let status = pod.status.clone().unwrap_or_default();
    let mut changes: Vec<ListedChange> = annotation(pod, CHANGES);
    changes.iter_mut().for_each(|change| change.path = dotted(&json, &change.path));
    let text = |key| pod.annotations().get(key).map_or("", String::as_str);
    let is_news =
        |line: &&str| *line != text(SHORTAGE) && changes.iter().all(|it| it.reason != *line);
    let warnings = text(WARNINGS).lines().filter(is_news).map(str::to_owned).collect();
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
    let mut problem = match (&node, status.reason.as_deref()) {
        (None, _) => Some(why_unscheduled(pod)),
        (_, Some("UnexpectedAdmissionError")) => Some(Problem::new(
            (),
            format!("its node could not give it a device: {}", status.message.unwrap_or_default()),
            "create the pod again",
        )),
        _ => why_not_ending(pod),
    };
    let mut planner = planners_word(events, node.is_some());
    if node.is_some() {
        problem = problem.or(planner.take());
    }
    // The planner knows more than the scheduler's message says, unless the pod never could fit.
    if let (Some(problem), Some(planner), None) =
        (&mut problem, &planner, scheduling::shortage(pod))
    {
        problem.remedy.clone_from(&planner.remedy);
    }
    Report {
        pod: pod.name_any(),
        planner: planner.map(|planner| planner.cause),
        state: status.phase.unwrap_or_default(),
        node,
        cause: problem.as_ref().map(|problem| problem.cause.clone()),
        remedy: problem.map(|problem| problem.remedy),
        devices: annotation(pod, DEVICES),
        changes,
        warnings,
        quotas: Vec::new(),
    }
}

fn is_pending(pod: &Pod) -> bool {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).is_none_or(|it| it == "Pending")
}

/// The deletion time is the end of the pod's grace period.
fn why_not_ending(pod: &Pod) -> Option<Problem<()>> {
    let overdue = Timestamp::now().duration_since(pod.metadata.deletion_timestamp.as_ref()?.0);
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let has_ended = matches!(phase, Some("Succeeded" | "Failed"));
    (scheduling::has_our_claims(pod) && !has_ended && overdue > TIME_TO_END).then(|| {
        let cause =
            "it was deleted, and cannot release its claim while its node or Shardgate's plugin is away";
        Problem::new((), cause, "ask an administrator to run `kubectl shardgate doctor`")
    })
}

fn planners_word(events: &[Event], is_bound: bool) -> Option<Problem<()>> {
    let reasons = if is_bound { &[STUCK][..] } else { &PLANNER_REASONS };
    let is_planners =
        |event: &&Event| event.reason.as_deref().is_some_and(|it| reasons.contains(&it));
    let latest = events.iter().filter(is_planners).max_by_key(|event| &event.event_time)?;
    let (cause, remedy) = latest.message.as_deref()?.split_once("; ")?;
    Some(Problem::new((), cause, remedy))
}

fn why_unscheduled(pod: &Pod) -> Problem<()> {
    let spec = pod.spec.clone().unwrap_or_default();
    if let Some(gate) = spec.scheduling_gates.iter().flatten().next() {
        let cause =
            format!("the scheduling gate {} holds it, as a queue does for its quota", gate.name);
        return Problem::new((), cause, "wait, or end other pods of the same queue");
    }
    let Some(message) = scheduling::message(pod) else {
        let scheduler = spec.scheduler_name.as_deref().unwrap_or("the scheduler");
        return Problem::new((), format!("{scheduler} has not seen it yet"), "wait a moment");
    };
    if let Some(problem) = scheduling::why_claims_wait(pod) {
        return problem;
    }
    let mut asked = requests(&spec).into_iter().filter(|it| Vendor::of_resource(it.0).is_some());
    let short = asked.find(|(name, _)| scheduling::insufficient(message, name).is_some());
    let Some((name, count)) = short else {
        let remedy = "change its tolerations, selectors or other requests";
        return Problem::new((), format!("the scheduler says: {message}"), remedy);
    };
    scheduling::shortage(pod).unwrap_or_else(|| {
        let cause = format!(
            "it needs {count} of {name}, and no node that it may use has that many free. The \
             scheduler says: {message}"
        );
        Problem::new((), cause, "wait for other pods to end, or ask for less")
    })
}

/// A pod that is over quota is never stored. Only a controller's Event can tell of the attempt.
fn of_missing(name: &str, refusals: &[Event], quotas: &[ResourceQuota]) -> Option<Report> {
    let is_about = |event: &&Event| {
        let owner = event.involved_object.name.as_deref().unwrap_or_default();
        // A ReplicaSet's name is its Deployment's and a hash.
        owner == name
            || owner.rsplit_once('-').is_some_and(|(deployment, _)| deployment == name)
            || event.message.as_ref().is_some_and(|it| it.contains(&format!("\"{name}\"")))
    };
    let latest = refusals.iter().filter(is_about).max_by_key(|event| &event.last_timestamp);
    let quotas = Vec::from_iter(quotas.iter().flat_map(accelerator_limits));
    let (cause, remedy) = match latest.and_then(|event| event.message.clone()) {
        Some(refusal) if refusal.contains("exceeded quota") => (
            refusal,
            "ask for no more than the quota has left, or end other pods of this namespace",
        ),
        Some(refusal) => (refusal, "correct the workload's pod template"),
        None if quotas.is_empty() => return None,
        None => (
            "no such pod exists, and no controller has tried to create it".to_owned(),
            "check the name; if you created it yourself, one of these quotas may have refused it",
        ),
    };
    Some(Report {
        pod: name.to_owned(),
        state: NOT_CREATED.to_owned(),
        cause: Some(cause),
        remedy: Some(remedy.into()),
        quotas,
        ..Report::default()
    })
}

fn accelerator_limits(quota: &ResourceQuota) -> Vec<String> {
    let status = quota.status.clone().unwrap_or_default();
    let used: BTreeMap<_, _> = status.used.unwrap_or_default();
    let describe = |(key, hard): (String, _)| {
        let name = key.strip_prefix("requests.")?;
        let used = used.get(&key).map_or(0, scheduling::amount);
        let hard = scheduling::amount(&hard);
        (name == MEMORY_COUNTER || Vendor::of_resource(name).is_some())
            .then(|| format!("{}: {used} of {hard} {name} are in use", quota.name_any()))
    };
    status.hard.into_iter().flatten().filter_map(describe).collect()
}

fn annotation<T: DeserializeOwned + Default>(pod: &Pod, key: &str) -> T {
    pod.annotations().get(key).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

impl Report {
    fn describe(&self, page: &mut Page) {
        let state = match (&*self.state, &self.node) {
            (NOT_CREATED, _) => " was not created".to_owned(),
            (state, Some(node)) => format!(" is {state} on {node}"),
            (state, None) => format!(" is {state}"),
        };
        page.line([(BOLD, "pod/"), (BOLD, &*self.pod), (PLAIN, &state)]);
        let mut line = |style, label, text: &str| page.line([(style, label), (PLAIN, text)]);
        self.cause.iter().for_each(|cause| line(BAD, "  because  ", cause));
        self.planner.iter().for_each(|planner| line(PLAIN, "  planner  ", planner));
        self.remedy.iter().for_each(|remedy| line(PLAIN, "  ->       ", remedy));
        self.quotas.iter().for_each(|quota| line(PLAIN, "  quota    ", quota));
        let label = if ["Succeeded", "Failed"].contains(&&*self.state) {
            "  held     "
        } else {
            "  holds    "
        };
        for HeldDevice { resource, device, uuid, model, memory_mib } in &self.devices {
            let part = memory_mib.map(|mib| format!("{mib} MiB of ")).unwrap_or_default();
            line(GOOD, label, &format!("{part}{device} ({model}, {uuid}) as {resource}"));
        }
        for ListedChange { path, reason } in &self.changes {
            line(PLAIN, "  changed  ", &format!("{path}: {reason}"));
        }
        self.warnings.iter().for_each(|warning| line(ODD, "  warning  ", warning));
    }
}
