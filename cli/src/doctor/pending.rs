//! Finds out why an accelerator pod fits on no node.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::ResourceExt as _;
use shardgate_core::config::RuntimeClasses;
use shardgate_core::keyword;
use shardgate_core::resource::{VNPU_CORES, VNPU_MEMORY};

use super::findings::Findings;
use super::survey::{Capacity, Survey, amount, capacities};

/// How many shards a pod needs of each resource.
type Requests<'a> = BTreeMap<&'a str, u64>;

pub(super) fn check(survey: &Survey, findings: &mut Findings) {
    let nodes = Vec::from_iter(survey.nodes.iter().map(capacities).filter(|it| !it.is_empty()));
    let default_classes = RuntimeClasses::default();
    for pod in &survey.unscheduled {
        let namespace = pod.namespace().unwrap_or_default();
        let rules = survey.config.admission.rules_for(&namespace);
        let classes = rules.map_or(&default_classes, |it| &it.runtime_class);
        let mut requests = pod.spec.as_ref().map(requests).unwrap_or_default();
        requests.retain(|name, count| *count > 0 && classes.family_of(name).is_some());
        requests.retain(|name, _| ![VNPU_CORES, VNPU_MEMORY].contains(name));
        if requests.is_empty() {
            continue;
        }
        let name = format!("{namespace}/{}", pod.name_any());
        // A queue may hold a pod until the nodes for it exist.
        if pod.spec.iter().flat_map(|it| &it.scheduling_gates).any(|it| !it.is_empty()) {
            let remedy = "wait for the queue or controller that set the gate";
            findings.note(&name, "a scheduling gate holds the pod", remedy);
        } else if let Some((cause, remedy)) = shortage(&requests, &nodes, classes) {
            findings.problem(&name, &cause, &remedy);
        } else if let Some(message) = scheduler_message(pod) {
            let (cause, remedy) = contention(survey, &requests, message);
            findings.problem(&name, &cause, remedy);
        } else {
            let scheduler = pod.spec.as_ref().and_then(|it| it.scheduler_name.as_deref());
            let message =
                format!("{} has not seen the pod yet", scheduler.unwrap_or("the scheduler"));
            findings.note(&name, &message, "if this lasts, check that this scheduler runs");
        }
    }
    findings.otherwise_ok("no accelerator pod is stuck");
}

/// Counts as the scheduler does: sidecars add to the containers, while init containers run in turn.
fn requests(spec: &PodSpec) -> Requests<'_> {
    let (mut running, mut peak) = (Requests::new(), Requests::new());
    let init = spec.init_containers.iter().flatten().map(|it| (it, it.restart_policy.is_some()));
    for (container, stays) in init.chain(spec.containers.iter().map(|it| (it, true))) {
        for (name, quantity) in container.resources.iter().flat_map(|it| &it.limits).flatten() {
            let held = running.entry(name).or_default();
            let total = held.saturating_add(amount(quantity));
            peak.entry(name).and_modify(|it| *it = total.max(*it)).or_insert(total);
            *held = if stays { total } else { *held };
        }
    }
    peak
}

/// Returns a cause and a remedy if the pod would not fit even in an empty cluster.
fn shortage(
    requests: &Requests<'_>,
    nodes: &[BTreeMap<&str, Capacity>],
    classes: &RuntimeClasses,
) -> Option<(String, String)> {
    for (name, count) in requests {
        let having = nodes.iter().filter_map(|node| node.get(name));
        let Some(most) = having.clone().map(|it| it.listed).max() else {
            let offered = BTreeSet::from_iter(nodes.iter().flat_map(BTreeMap::keys).copied());
            let accelerators = offered.into_iter().filter(|it| classes.family_of(it).is_some());
            let nearest = keyword::nearest(name, accelerators);
            let other = nearest.map(|(_, it)| format!("ask for {it}, or ")).unwrap_or_default();
            let remedy = format!("{other}add a rule or a node that offers it");
            return Some((format!("no node offers {name}"), remedy));
        };
        if most < *count {
            let cause =
                format!("the pod needs {count} of {name}, and no node has more than {most}");
            return Some((cause, "ask for fewer, or spread the work over several pods".to_owned()));
        }
        if having.into_iter().all(|it| it.healthy < *count) {
            let cause = format!("too many shards of {name} are unhealthy or being retired");
            return Some((cause, "see the devices above".to_owned()));
        }
    }
    let fits = |node: &BTreeMap<&str, Capacity>| {
        requests.iter().all(|(name, count)| node.get(name).is_some_and(|it| it.healthy >= *count))
    };
    (!nodes.iter().any(fits)).then(|| {
        let names = Vec::from_iter(requests.keys().copied()).join(" and ");
        (format!("no one node has enough of {names}"), "ask for one kind of device".to_owned())
    })
}

fn scheduler_message(pod: &Pod) -> Option<&str> {
    let mut conditions = pod.status.iter().flat_map(|it| &it.conditions).flatten();
    let message = &conditions.find(|it| it.type_ == "PodScheduled")?.message;
    message.as_deref().unwrap_or_default().split(" preemption:").next()
}

/// Returns a cause and a remedy for a pod that the scheduler rejects although the shards exist.
fn contention(survey: &Survey, requests: &Requests<'_>, message: &str) -> (String, &'static str) {
    match requests.iter().find(|(resource, count)| is_used_up(survey, message, resource, **count)) {
        Some((resource, _)) => (
            format!("too little of {resource} is free on the nodes that the pod may use"),
            "wait for the pods that `kubectl shardgate status` shows, or add shards or nodes",
        ),
        None => (
            format!("the devices exist, but the scheduler says: {message}"),
            "change the pod's tolerations, selectors or other requests to suit those nodes",
        ),
    }
}

/// The scheduler also says `Insufficient` of nodes that lack the resource, so those are discounted.
fn is_used_up(survey: &Survey, message: &str, resource: &str, count: u64) -> bool {
    let suffix = format!(" Insufficient {resource}");
    let mut reasons = message.split([',', ':']).flat_map(|it| it.split(". "));
    let short = reasons.find_map(|part| part.trim().trim_end_matches('.').strip_suffix(&suffix));
    let Some(short) = short.and_then(|it| it.parse::<usize>().ok()) else { return false };

    let plugins = BTreeMap::from_iter(survey.plugins());
    let held = |node: &Node| -> u64 {
        let devices = plugins.get(&*node.name_any()).into_iter().flat_map(|it| &it.devices);
        let holders = devices.filter(|it| it.is_offered()).flat_map(|it| &it.holders);
        holders.filter(|it| it.resource == resource).map(|it| it.ids.len() as u64).sum()
    };
    let healthy = |node: &Node| capacities(node).get(resource).map_or(0, |it| it.healthy);
    short > survey.nodes.iter().filter(|it| healthy(it) < count).count()
        || survey.nodes.iter().all(|node| healthy(node).saturating_sub(held(node)) < count)
}
