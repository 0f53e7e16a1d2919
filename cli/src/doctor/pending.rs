//! Why an accelerator pod fits on no node.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::ResourceExt as _;
use shardgate_core::config::RuntimeClasses;
use shardgate_core::keyword;
use shardgate_core::resource::{VNPU_CORES, VNPU_MEMORY};

use super::Findings;
use super::survey::{Stock, Survey, amount, stock};

type Stocks<'a> = [BTreeMap<&'a str, Stock>];

pub(super) fn check(survey: &Survey, findings: &mut Findings) {
    let stocks = Vec::from_iter(survey.nodes.iter().map(stock).filter(|it| !it.is_empty()));
    let usual = RuntimeClasses::default();
    for pod in &survey.unscheduled {
        let namespace = pod.namespace().unwrap_or_default();
        let rules = survey.config.admission.rules_for(&namespace);
        let classes = rules.map_or(&usual, |it| &it.runtime_class);
        let mut needs = pod.spec.as_ref().map(needs).unwrap_or_default();
        needs.retain(|name, count| {
            *count > 0
                && classes.family_of(name).is_some()
                && ![VNPU_CORES, VNPU_MEMORY].contains(name)
        });
        if needs.is_empty() {
            continue;
        }
        let name = format!("{namespace}/{}", pod.name_any());
        // A queue may hold a pod until the nodes for it exist.
        if pod.spec.iter().flat_map(|it| &it.scheduling_gates).any(|it| !it.is_empty()) {
            let remedy = "wait for the queue or controller that set the gate";
            findings.note(&name, "a scheduling gate holds it", remedy);
        } else if let Some((cause, remedy)) = shortage(&needs, &stocks, classes) {
            findings.problem(&name, cause, remedy);
        } else {
            by_the_scheduler(survey, pod, &needs, &name, findings);
        }
    }
    findings.otherwise("no accelerator pod is stuck");
}

/// As the scheduler counts: sidecars add to the containers, and init containers take turns.
fn needs(spec: &PodSpec) -> BTreeMap<&str, u64> {
    let (mut running, mut peak) = (BTreeMap::<&str, u64>::new(), BTreeMap::<&str, u64>::new());
    let early = spec.init_containers.iter().flatten().map(|it| (it, it.restart_policy.is_some()));
    for (container, stays) in early.chain(spec.containers.iter().map(|it| (it, true))) {
        for (name, quantity) in container.resources.iter().flat_map(|it| it.limits.iter().flatten())
        {
            let held = running.entry(name).or_default();
            let total = held.saturating_add(amount(quantity));
            peak.entry(name).and_modify(|it| *it = total.max(*it)).or_insert(total);
            *held = if stays { total } else { *held };
        }
    }
    peak
}

/// Why even an empty cluster would have no room, and the remedy.
fn shortage(
    needs: &BTreeMap<&str, u64>,
    stocks: &Stocks<'_>,
    classes: &RuntimeClasses,
) -> Option<(String, String)> {
    for (name, count) in needs {
        let having = stocks.iter().filter_map(|node| node.get(name));
        let Some(most) = having.clone().map(|it| it.listed).max() else {
            let offered = BTreeSet::from_iter(stocks.iter().flat_map(BTreeMap::keys).copied());
            let nearest = keyword::nearest(
                name,
                offered.into_iter().filter(|it| classes.family_of(it).is_some()),
            );
            let other = nearest.map(|(_, it)| format!("ask for {it}, or ")).unwrap_or_default();
            return Some((
                format!("no node offers {name}"),
                format!("{other}add a rule or a node that offers it"),
            ));
        };
        if most < *count {
            return Some((
                format!("it needs {count} of {name}, and no node has more than {most}"),
                "ask for fewer, or spread the work over several pods".to_owned(),
            ));
        }
        if having.into_iter().all(|it| it.healthy < *count) {
            return Some((
                format!("too many IDs of {name} are unhealthy or being retired"),
                "see the devices above".to_owned(),
            ));
        }
    }
    let fits = |node: &BTreeMap<&str, Stock>| {
        needs.iter().all(|(name, count)| node.get(name).is_some_and(|it| it.healthy >= *count))
    };
    (!stocks.iter().any(fits)).then(|| {
        let names = Vec::from_iter(needs.keys().copied()).join(" and ");
        (format!("no one node has enough of {names}"), "ask for one kind of device".to_owned())
    })
}

fn by_the_scheduler(
    survey: &Survey,
    pod: &Pod,
    needs: &BTreeMap<&str, u64>,
    name: &str,
    findings: &mut Findings,
) {
    let mut conditions = pod.status.iter().flat_map(|it| it.conditions.iter().flatten());
    let Some(verdict) = conditions.find(|it| it.type_ == "PodScheduled") else {
        let scheduler = pod.spec.as_ref().and_then(|it| it.scheduler_name.as_deref());
        return findings.note(
            name,
            format!("{} has not looked at it yet", scheduler.unwrap_or("its scheduler")),
            "if this lasts, check that this scheduler runs",
        );
    };
    let message = verdict.message.as_deref().unwrap_or_default();
    let message = message.split(" preemption:").next().unwrap_or_default();
    match needs.iter().find(|(resource, count)| is_used_up(survey, message, resource, **count)) {
        Some((resource, _)) => findings.problem(
            name,
            format!("too little of {resource} is free on the nodes that it may use"),
            "wait for the pods that `kubectl shardgate status` shows, or add shards or nodes",
        ),
        None => findings.problem(
            name,
            format!("the cards exist, but the scheduler says: {message}"),
            "change the pod's tolerations, selectors or other requests to suit those nodes",
        ),
    }
}

/// The scheduler also says `Insufficient` of every node that has no such cards at all.
fn is_used_up(survey: &Survey, message: &str, resource: &str, count: u64) -> bool {
    let suffix = format!(" Insufficient {resource}");
    let mut reasons = message.split([',', ':']).flat_map(|it| it.split(". "));
    let short = reasons.find_map(|it| it.trim().trim_end_matches('.').strip_suffix(&suffix));
    let Some(short) = short.and_then(|it| it.parse::<usize>().ok()) else { return false };

    let plugins = BTreeMap::from_iter(survey.plugins());
    let held = |node: &Node| -> u64 {
        let devices =
            plugins.get(&*node.name_any()).copied().into_iter().flat_map(|it| &it.devices);
        let holders = devices.filter(|it| it.is_offered()).flat_map(|it| &it.holders);
        holders.filter(|it| it.resource == resource).map(|it| it.ids.len() as u64).sum()
    };
    let healthy = |node: &Node| stock(node).get(resource).map_or(0, |it| it.healthy);
    short > survey.nodes.iter().filter(|it| healthy(it) < count).count()
        || survey.nodes.iter().all(|it| healthy(it).saturating_sub(held(it)) < count)
}
