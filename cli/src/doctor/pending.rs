//! Finds out why an accelerator pod fits on no node.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt as _;
use shardgate_core::config::RuntimeClasses;
use shardgate_core::problem::Problem;
use shardgate_core::resource::{self, VNPU_CORES, VNPU_MEMORY};

use super::findings::{Findings, Severity};
use super::survey::{ShardCounts, Survey, capacities};
use crate::output::some_of;
use crate::scheduling::{self, Requests, requests};

pub(super) fn check(survey: &Survey, findings: &mut Findings) {
    let nodes = Vec::from_iter(survey.nodes.iter().map(capacities).filter(|it| !it.is_empty()));
    let default_classes = RuntimeClasses::default();
    for pod in &survey.unscheduled {
        let namespace = pod.namespace().unwrap_or_default();
        let rules = survey.rules_in(&namespace);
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
        } else if let Some(problem) = shortage(&requests, &nodes, classes) {
            findings.report(Severity::Problem, &name, problem);
        } else if let Some(message) = scheduling::message(pod) {
            let mut short = requests
                .iter()
                .filter(|(resource, _)| scheduling::insufficient(message, resource).is_some());
            let stranded = short.find_map(|(resource, count)| stranded(survey, resource, *count));
            let problem = stranded.unwrap_or_else(|| contention(survey, &requests, message));
            findings.report(Severity::Problem, &name, problem);
        } else {
            let scheduler = pod.spec.as_ref().and_then(|it| it.scheduler_name.as_deref());
            let message =
                format!("{} has not seen the pod yet", scheduler.unwrap_or("the scheduler"));
            findings.note(&name, &message, "if this lasts, check that this scheduler runs");
        }
    }
    findings.otherwise_ok("no accelerator pod is stuck");
}

/// Says why, if the pod would not fit even in an empty cluster.
fn shortage(
    requests: &Requests<'_>,
    nodes: &[BTreeMap<&str, ShardCounts>],
    classes: &RuntimeClasses,
) -> Option<Problem<()>> {
    for (name, count) in requests {
        let having = nodes.iter().filter_map(|node| node.get(name));
        let Some(most) = having.clone().map(|it| it.listed).max() else {
            let healthy = nodes.iter().flatten().filter(|(_, capacity)| capacity.healthy > 0);
            let offered =
                healthy.map(|(name, _)| *name).filter(|it| classes.family_of(it).is_some());
            let other = resource::closest(name, offered).map(|it| format!("ask for {it}, or "));
            let other = other.unwrap_or_default();
            let remedy = format!("{other}add a rule or a node that offers it");
            return Some(Problem::new((), format!("no node offers {name}"), remedy));
        };
        if most < *count {
            let cause =
                format!("the pod needs {count} of {name}, and no node has more than {most}");
            return Some(Problem::new(
                (),
                cause,
                "ask for fewer, or spread the work over several pods",
            ));
        }
        if having.into_iter().all(|it| it.healthy < *count) {
            let cause = format!("too many shards of {name} are unhealthy or being retired");
            return Some(Problem::new((), cause, "see the devices above"));
        }
    }
    let fits = |node: &BTreeMap<&str, ShardCounts>| {
        requests.iter().all(|(name, count)| node.get(name).is_some_and(|it| it.healthy >= *count))
    };
    if nodes.iter().any(fits) {
        return None;
    }
    let names = Vec::from_iter(requests.keys().copied()).join(" and ");
    Some(Problem::new(
        (),
        format!("no one node has enough of {names}"),
        "ask for one kind of device",
    ))
}

/// The scheduler counts the holders of a withdrawn device against the node's healthy shards, so
/// they keep pods off the shards that are free.
fn stranded(survey: &Survey, resource: &str, count: u64) -> Option<Problem<()>> {
    survey.plugins().find_map(|(node, plugin)| {
        let mut free = 0u64;
        let mut counted = 0;
        let mut pods = BTreeSet::new();
        for device in &plugin.devices {
            let holders = device.holders.iter().filter(|it| it.resource == resource);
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

/// Says why the scheduler rejects a pod although the shards exist.
fn contention(survey: &Survey, requests: &Requests<'_>, message: &str) -> Problem<()> {
    match requests.iter().find(|(resource, count)| is_used_up(survey, message, resource, **count)) {
        Some((resource, _)) => Problem::new(
            (),
            format!("too little of {resource} is free on the nodes that the pod may use"),
            "wait for the pods that `kubectl shardgate status` shows, or add shards or nodes",
        ),
        None => Problem::new(
            (),
            format!("the devices exist, but the scheduler says: {message}"),
            "change the pod's tolerations, selectors or other requests to suit those nodes",
        ),
    }
}

/// The scheduler also says `Insufficient` of nodes that lack the resource, so those are discounted.
fn is_used_up(survey: &Survey, message: &str, resource: &str, count: u64) -> bool {
    let Some(short) = scheduling::insufficient(message, resource) else { return false };
    let plugins = BTreeMap::from_iter(survey.plugins());
    let held = |node: &Node| -> u64 {
        let devices = plugins.get(&*node.name_any()).into_iter().flat_map(|it| &it.devices);
        let holders = devices.clone().filter(|it| it.is_offered()).flat_map(|it| &it.holders);
        let ids: usize = holders.filter(|it| it.resource == resource).map(|it| it.ids.len()).sum();
        let is_taken_from = |vendor| survey.config.dynamic_resource(vendor) == resource;
        let reserved = devices
            .filter(|it| it.reservation.is_some() && it.known_vendor().is_some_and(is_taken_from));
        (ids + reserved.count()) as u64
    };
    let healthy = |node: &Node| capacities(node).get(resource).map_or(0, |it| it.healthy);
    short > survey.nodes.iter().filter(|it| healthy(it) < count).count()
        || survey.nodes.iter().all(|node| healthy(node).saturating_sub(held(node)) < count)
}
