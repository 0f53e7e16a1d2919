//! Which nodes a pod may run on, by the pods that are there: its required affinity, anti-affinity
//! and spread.
//!
//! Other pods' rules against it are not read. If one applies, the pod stalls, and gets another node.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash as _, Hasher as _};

use k8s_openapi::api::core::v1::{PodAffinityTerm, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use crate::Snapshot;
use crate::constraints::Constraints;
use crate::objects::{Node, Pod};

/// The hashes of a pod's labels, which take a fraction of their memory.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Labels(Box<[(u64, u64)]>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rule {
    kind: RuleKind,
    selector: LabelSelector,
    /// Empty for all of them.
    namespaces: Vec<String>,
    topology_key: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum RuleKind {
    Near,
    Apart,
    Spread { max_skew: i32 },
}

/// The pods that are bound or expected, by namespace.
pub(crate) struct Neighbours<'a> {
    snapshot: &'a Snapshot,
    placed: BTreeMap<&'a str, Vec<(&'a Pod, &'a Node)>>,
}

/// One rule of a pod, with the number of pods that it selects in each domain.
pub(crate) struct Census<'a> {
    rule: &'a Rule,
    counts: BTreeMap<&'a str, i32>,
    fewest: i32,
    selects_own_pod: bool,
}

impl Labels {
    pub(crate) fn new<'a>(labels: impl Iterator<Item = (&'a String, &'a String)>) -> Self {
        Self(labels.map(|(key, value)| (hash(key), hash(value))).collect())
    }

    fn are_selected_by(&self, selector: &LabelSelector) -> bool {
        let value = |key: &str| {
            let key = hash(key);
            self.0.iter().find(|(other, _)| *other == key).map(|(_, value)| *value)
        };
        let holds = |LabelSelectorRequirement { key, operator, values }: &_| {
            let value = value(key);
            let is_listed = values.iter().flatten().any(|listed| Some(hash(listed)) == value);
            match operator.as_str() {
                "In" => is_listed,
                "NotIn" => !is_listed,
                "Exists" => value.is_some(),
                _ => value.is_none(),
            }
        };
        selector.match_labels.iter().flatten().all(|(key, wanted)| value(key) == Some(hash(wanted)))
            && selector.match_expressions.iter().flatten().all(holds)
    }
}

impl Rule {
    pub(crate) fn of(namespace: &str, spec: &PodSpec) -> Vec<Self> {
        let affinity = spec.affinity.clone().unwrap_or_default();
        let near = affinity.pod_affinity.unwrap_or_default();
        let apart = affinity.pod_anti_affinity.unwrap_or_default();
        let mut rules = Vec::new();
        for (kind, terms) in [
            (RuleKind::Near, near.required_during_scheduling_ignored_during_execution),
            (RuleKind::Apart, apart.required_during_scheduling_ignored_during_execution),
        ] {
            let terms = terms.into_iter().flatten();
            rules.extend(terms.filter_map(|term| Self::of_term(kind, namespace, term)));
        }
        let spreads = spec.topology_spread_constraints.iter().flatten();
        for spread in spreads.filter(|it| it.when_unsatisfiable == "DoNotSchedule") {
            rules.extend(spread.label_selector.clone().map(|selector| Self {
                kind: RuleKind::Spread { max_skew: spread.max_skew },
                selector,
                namespaces: vec![namespace.to_owned()],
                topology_key: spread.topology_key.clone(),
            }));
        }
        rules
    }

    /// A term that selects namespaces by their labels is left to the scheduler.
    fn of_term(kind: RuleKind, own_namespace: &str, term: PodAffinityTerm) -> Option<Self> {
        let namespaces = match term.namespace_selector {
            Some(selector) if selector == LabelSelector::default() => Vec::new(),
            Some(_) => return None,
            None => term.namespaces.unwrap_or_else(|| vec![own_namespace.to_owned()]),
        };
        let selector = term.label_selector?;
        Some(Self { kind, selector, namespaces, topology_key: term.topology_key })
    }

    fn covers(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|it| it == namespace)
    }

    fn domain<'n>(&self, node: &'n Node) -> Option<&'n str> {
        node.labels.get(&self.topology_key).map(String::as_str)
    }
}

impl<'a> Neighbours<'a> {
    pub(crate) fn new(snapshot: &'a Snapshot) -> Self {
        let mut neighbours = Self { snapshot, placed: BTreeMap::new() };
        for (_, pod) in snapshot.pods.iter() {
            if let Some(node) = pod.node.as_ref().and_then(|name| snapshot.nodes.get(name)) {
                neighbours.add(pod, node);
            }
        }
        neighbours
    }

    pub(crate) fn add(&mut self, pod: &'a Pod, node: &'a Node) {
        self.placed.entry(&pod.namespace).or_default().push((pod, node));
    }

    pub(crate) fn census(
        &self,
        pod: &Pod,
        rule: &'a Rule,
        constraints: &Constraints,
    ) -> Census<'a> {
        let is_spread = matches!(rule.kind, RuleKind::Spread { .. });
        let counts_on = |node: &Node| !is_spread || constraints.select(node);
        let mut counts = BTreeMap::new();
        if is_spread {
            let nodes = self.snapshot.nodes.iter().filter(|(_, node)| counts_on(node));
            counts.extend(nodes.filter_map(|(_, node)| Some((rule.domain(node)?, 0))));
        }
        let namespaces = self.placed.iter().filter(|(namespace, _)| rule.covers(namespace));
        for (other, node) in namespaces.flat_map(|(_, placed)| placed) {
            if other.labels.are_selected_by(&rule.selector)
                && counts_on(node)
                && let Some(domain) = rule.domain(node)
            {
                *counts.entry(domain).or_default() += 1;
            }
        }
        let selects_own_pod =
            rule.covers(&pod.namespace) && pod.labels.are_selected_by(&rule.selector);
        let fewest = counts.values().copied().min().unwrap_or(0);
        Census { rule, counts, fewest, selects_own_pod }
    }
}

impl Census<'_> {
    pub(crate) fn admits(&self, node: &Node) -> bool {
        let Some(domain) = self.rule.domain(node) else { return self.rule.kind == RuleKind::Apart };
        let count = self.counts.get(domain).copied().unwrap_or(0);
        match self.rule.kind {
            // The first pod of a group may start anywhere.
            RuleKind::Near => count > 0 || self.counts.is_empty() && self.selects_own_pod,
            RuleKind::Apart => count == 0,
            RuleKind::Spread { max_skew } => {
                count + i32::from(self.selects_own_pod) - self.fewest <= max_skew
            }
        }
    }
}

fn hash(text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    hasher.finish()
}
