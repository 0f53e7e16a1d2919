//! Why an accelerator pod fits on no node.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Pod, PodSpec};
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
        match shortage(&needs, &stocks, classes) {
            Some((cause, remedy)) => findings.problem(&name, cause, remedy),
            None => by_the_scheduler(pod, &needs, &name, findings),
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

fn by_the_scheduler(pod: &Pod, needs: &BTreeMap<&str, u64>, name: &str, findings: &mut Findings) {
    let mut conditions = pod.status.iter().flat_map(|it| it.conditions.iter().flatten());
    let verdict = conditions.find(|it| it.type_ == "PodScheduled");
    let message = verdict.and_then(|it| it.message.as_deref()).unwrap_or_default();
    let message = message.split(" preemption:").next().unwrap_or_default();
    let is_short = |name: &&&str| {
        [",", ". "]
            .iter()
            .any(|end| format!("{message} ").contains(&format!("Insufficient {name}{end}")))
    };
    match (verdict.and_then(|it| it.reason.as_deref()), needs.keys().find(is_short)) {
        (None, _) => {
            let scheduler = pod.spec.as_ref().and_then(|it| it.scheduler_name.as_deref());
            findings.note(
                name,
                format!("{} has not looked at it yet", scheduler.unwrap_or("its scheduler")),
                "if this lasts, check that this scheduler runs",
            );
        }
        (Some("SchedulingGated"), _) => findings.note(
            name,
            "a scheduling gate holds it",
            "wait for the queue or controller that set the gate",
        ),
        (_, Some(resource)) => findings.problem(
            name,
            format!("too little of {resource} is free on the nodes that it may use"),
            "wait for the pods that `kubectl shardgate status` shows, or add shards or nodes",
        ),
        (_, None) => findings.problem(
            name,
            format!("the cards exist, but the scheduler says: {message}"),
            "change the pod's tolerations, selectors or other requests to suit those nodes",
        ),
    }
}
