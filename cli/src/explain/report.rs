//! What has happened to one pod that was submitted. This does no I/O.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStatus, Event, Pod};
use kube::ResourceExt as _;
use serde::Serialize;
use shardgate_core::pod::{
    CANNOT_FIT, CHANGES, DEVICES, HeldDevice, ListedChange, NO_ROOM, NOT_EVICTING, PLANNER_REASONS,
    SHORTAGE, STUCK, WARNINGS,
};
use shardgate_core::problem::Problem;
use shardgate_planner::fit::Verdict;

use super::diff::dotted;
use crate::output::{BAD, BOLD, GOOD, ODD, PLAIN, Page};
use crate::own::{Budget, annotation};
use crate::scheduling;

const NOT_CREATED: &str = "NotCreated";
const TIME_TO_END: SignedDuration = SignedDuration::from_secs(10);
/// A container that waits for one of these reasons has no problem of its own.
const USUAL_WAITS: [&str; 2] = ["ContainerCreating", "PodInitializing"];

#[derive(Debug, Default, Serialize)]
pub(super) struct Report {
    pub(super) pod: String,
    pub(super) namespace: String,
    /// The pod's phase, or `NotCreated`.
    state: String,
    node: Option<String>,
    /// Why it does not run.
    pub(super) cause: Option<String>,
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

impl Report {
    /// `events` are the pod's own. There is a `verdict` if the pod waits, and the user may read the Nodes.
    pub(super) fn of_pod(pod: &Pod, events: &[&Event], verdict: Option<Verdict>) -> Self {
        let json = serde_json::json!(pod);
        let mut changes: Vec<ListedChange> = annotation(pod, CHANGES);
        changes.iter_mut().for_each(|change| change.path = dotted(&json, &change.path));
        let shortage = pod.annotations().get(SHORTAGE);
        let is_news = |line: &&str| {
            shortage.is_none_or(|it| !line.ends_with(it))
                && changes.iter().all(|it| it.reason != *line)
        };
        let warnings = pod.annotations().get(WARNINGS).into_iter().flat_map(|text| text.lines());
        let warnings = warnings.filter(is_news).map(str::to_owned).collect();
        let devices: Vec<HeldDevice> = annotation(pod, DEVICES);
        let node = scheduling::node_of(pod).map(str::to_owned);
        let (problem, planner) = match (scheduling::lost_claim(pod), &node) {
            (Some(problem), _) => (Some(problem), None),
            (None, None) => why_unscheduled(pod, events, verdict),
            (None, Some(_)) => (why_not_running(pod, &devices, events), None),
        };
        Self {
            pod: pod.name_any(),
            namespace: pod.namespace().unwrap_or_default(),
            state: phase(pod).to_owned(),
            node,
            cause: problem.as_ref().map(|problem| problem.cause.clone()),
            remedy: problem.map(|problem| problem.remedy),
            planner,
            devices,
            changes,
            warnings,
            quotas: Vec::new(),
        }
    }

    /// For a pod that was never stored, such as one that is over quota.
    pub(super) fn of_missing(
        namespace: &str,
        name: &str,
        problem: Problem<()>,
        budgets: &[Budget],
    ) -> Self {
        Self {
            pod: name.to_owned(),
            namespace: namespace.to_owned(),
            state: NOT_CREATED.to_owned(),
            cause: Some(problem.cause),
            remedy: Some(problem.remedy),
            quotas: budgets.iter().map(Budget::to_string).collect(),
            ..Self::default()
        }
    }

    /// Whether one text serves for two pods that do not run.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        (&self.state, &self.node) == (&other.state, &other.node)
            && (&self.cause, &self.planner) == (&other.cause, &other.planner)
    }

    /// `subject` names the pod, or all that are like it, and ends with its verb.
    pub(super) fn describe(&self, subject: (&str, &str), is_full: bool, page: &mut Page) {
        let (names, verb) = subject;
        let state = match (&*self.state, &self.node) {
            (NOT_CREATED, _) => " was not created".to_owned(),
            (state, Some(node)) => format!(" {verb} {state} on {node}"),
            (state, None) => format!(" {verb} {state}"),
        };
        page.line([(BOLD, names), (PLAIN, &state)]);
        let mut line = |style, label, text: &str| page.line([(style, label), (PLAIN, text)]);
        self.cause.iter().for_each(|cause| line(BAD, "  because  ", cause));
        self.planner.iter().for_each(|planner| line(PLAIN, "  planner  ", planner));
        self.remedy.iter().for_each(|remedy| line(PLAIN, "  ->       ", remedy));
        self.quotas.iter().for_each(|quota| line(PLAIN, "  quota    ", quota));
        let has_ended = ["Succeeded", "Failed"].contains(&&*self.state);
        for held @ HeldDevice { resource, uuid, model, .. } in &self.devices {
            let label = if has_ended { "  held     " } else { "  holds    " };
            line(GOOD, label, &format!("{held} ({model}, {uuid}) as {resource}"));
        }
        if is_full {
            for ListedChange { path, reason } in &self.changes {
                line(PLAIN, "  changed  ", &format!("{path}: {reason}"));
            }
        }
        self.warnings.iter().for_each(|warning| line(ODD, "  warning  ", warning));
    }
}

pub(super) fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

/// Old and new reporters keep the time in different fields.
pub(super) fn time_of(event: &Event) -> Option<Timestamp> {
    let of_series = event.series.as_ref().and_then(|it| it.last_observed_time.as_ref());
    let precise = of_series.or(event.event_time.as_ref()).map(|time| time.0);
    precise.or(event.last_timestamp.as_ref().map(|time| time.0))
}

/// Returns the problem, and what the planner does about it.
fn why_unscheduled(
    pod: &Pod,
    events: &[&Event],
    verdict: Option<Verdict>,
) -> (Option<Problem<()>>, Option<String>) {
    let word = latest(events, &PLANNER_REASONS);
    if let Some(untried) = scheduling::why_untried(pod) {
        let unmade = latest_event(events, &["FailedResourceClaimCreation"]).map(|event| {
            let cause =
                format!("its claim cannot be made: {}", event.message.as_deref().unwrap_or(""));
            Problem::new((), cause, "create the template first, and then the pod again")
        });
        let stuck = word.filter(|word| word.code == STUCK).map(Problem::uncoded);
        return (stuck.or(unmade).or(Some(untried)), None);
    }
    let misfit = match verdict {
        Some(Verdict::Misfit(misfit)) => Some(misfit.problem),
        Some(Verdict::Fits(_)) => None,
        Some(Verdict::Unknown) | None => latest(events, &[NO_ROOM, CANNOT_FIT]),
    };
    let is_hopeless = misfit.as_ref().is_some_and(|misfit| misfit.code == CANNOT_FIT);
    let word = word.filter(|word| !is_hopeless || word.code == STUCK);
    let misfit = match misfit {
        Some(misfit) => Some(misfit.uncoded()),
        None if word.is_none() => scheduling::shortage(pod),
        None => None,
    };
    let has_figures = misfit.is_some();
    let mut problem = scheduling::why_unschedulable(pod, misfit);
    let nominated = pod.status.as_ref().and_then(|status| status.nominated_node_name.as_ref());
    if let Some(node) = nominated.filter(|node| !node.is_empty()) {
        problem.remedy = format!("wait while the scheduler makes room on {node}");
    }
    // That the planner evicts nothing does not change what the author can do.
    if let Some(word) = word.as_ref().filter(|word| word.code != NOT_EVICTING || !has_figures) {
        problem.remedy.clone_from(&word.remedy);
    }
    (Some(problem), word.map(|word| word.cause))
}

fn why_not_running(pod: &Pod, devices: &[HeldDevice], events: &[&Event]) -> Option<Problem<()>> {
    let status = pod.status.as_ref()?;
    if status.reason.as_deref() == Some("UnexpectedAdmissionError") {
        let message = status.message.as_deref().unwrap_or_default();
        let cause = format!("its node could not give it a device: {message}");
        return Some(Problem::new((), cause, "create the pod again"));
    }
    let fault = devices.iter().find_map(HeldDevice::problem);
    match phase(pod) {
        "Succeeded" => None,
        "Failed" => fault,
        "Pending" => why_not_ending(pod).or(fault).or_else(|| why_not_starting(pod, events)),
        _ => why_not_ending(pod).or(fault).or_else(|| why_a_container_waits(pod)),
    }
}

fn why_not_starting(pod: &Pod, events: &[&Event]) -> Option<Problem<()>> {
    // Once a container has started, the Events about the pod's set-up are out of date.
    let is_set_up = containers(pod).any(|container| container.container_id.is_some());
    let events = if is_set_up { &[] } else { events };
    let of_kubelet = || {
        let reasons = ["FailedPrepareDynamicResources", "FailedCreatePodSandBox", "FailedMount"];
        let message = latest_event(events, &reasons)?.message.as_ref()?;
        let cause = format!("it has a node, and the kubelet says: {message}");
        Some(Problem::new((), cause, "correct what the message names, or ask an administrator"))
    };
    let stuck = latest(events, &[STUCK]).map(Problem::uncoded);
    stuck.or_else(|| why_a_container_waits(pod)).or_else(of_kubelet)
}

fn why_a_container_waits(pod: &Pod) -> Option<Problem<()>> {
    containers(pod).find_map(|ContainerStatus { name, state, last_state, .. }| {
        let waiting = state.as_ref()?.waiting.as_ref()?;
        let reason = waiting.reason.as_deref().filter(|it| !USUAL_WAITS.contains(it))?;
        let ended = last_state.as_ref().and_then(|state| state.terminated.as_ref());
        Some(match ended.filter(|_| reason == "CrashLoopBackOff") {
            Some(ended) => Problem::new(
                (),
                format!("container {name} keeps ending with status {}", ended.exit_code),
                format!("read `kubectl logs {} -c {name} --previous`", pod.name_any()),
            ),
            None => Problem::new(
                (),
                format!("container {name} waits: {}", waiting.message.as_deref().unwrap_or(reason)),
                "correct what the message names",
            ),
        })
    })
}

fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let status = pod.status.iter();
    status.flat_map(|it| it.init_container_statuses.iter().chain(&it.container_statuses)).flatten()
}

/// The deletion time is the end of the pod's grace period.
fn why_not_ending(pod: &Pod) -> Option<Problem<()>> {
    let overdue = Timestamp::now().duration_since(pod.metadata.deletion_timestamp.as_ref()?.0);
    (scheduling::has_our_claims(pod) && overdue > TIME_TO_END).then(|| {
        let cause =
            "it was deleted, and cannot release its claim while its node or Shardgate's plugin is away";
        Problem::new((), cause, "ask an administrator to run `kubectl shardgate doctor`")
    })
}

/// The latest of the planner's Events with one of these reasons, which becomes its code.
fn latest(events: &[&Event], reasons: &[&'static str]) -> Option<Problem<&'static str>> {
    let event = latest_event(events, reasons)?;
    let code = reasons.iter().find(|reason| event.reason.as_deref() == Some(reason))?;
    let Problem { cause, remedy, .. } = Problem::parse(event.message.as_deref()?)?;
    Some(Problem::new(*code, cause, remedy))
}

fn latest_event<'e>(events: &[&'e Event], reasons: &[&str]) -> Option<&'e Event> {
    let has_reason =
        |event: &&Event| event.reason.as_deref().is_some_and(|it| reasons.contains(&it));
    events.iter().copied().filter(has_reason).max_by_key(|event| time_of(event))
}
