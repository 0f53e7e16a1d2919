//! Which nodes a pod may run on, by the pods that are there: its required affinity, anti-affinity
//! and spread.
//!
//! Other pods' rules against it are read only before an eviction. Otherwise the pod stalls if one
//! applies, and gets another node.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash as _, Hasher as _};

use k8s_openapi::api::core::v1::{PodAffinityTerm, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use crate::Snapshot;
use crate::constraints::Constraints;
use crate::objects::{Node, Pod};

/// The hashes of a pod's labels, which take a fraction of their memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Labels(Box<[(u64, u64)]>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rule {
    kind: RuleKind,
    selector: LabelSelector,
    /// Empty for all of them.
    namespaces: Vec<String>,
    topology_key: String,
    /// Whether we read all of it. If not, it covers more pods or nodes than it should.
    pub(crate) is_exact: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum RuleKind {
    Near,
    Apart,
    Spread { max_skew: i32 },
}

type Placed<'a> = (&'a Pod, &'a Node);

/// The pods that are bound or expected. Few pods have rules, so most plans need neither index.
pub(crate) struct Neighbours<'a> {
    snapshot: &'a Snapshot,
    by_namespace: OnceCell<BTreeMap<&'a str, Vec<Placed<'a>>>>,
    with_rules: OnceCell<Vec<Placed<'a>>>,
    expected: Vec<Placed<'a>>,
}

/// The domains in which another pod's anti-affinity forbids a pod, by their topology key.
#[derive(Default)]
pub(crate) struct ForbiddenDomains<'a>(BTreeMap<&'a str, BTreeSet<&'a str>>);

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

    pub(crate) fn are_selected_by(&self, selector: &LabelSelector) -> bool {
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
                is_exact: spread.min_domains.is_none_or(|count| count <= 1)
                    && spread.node_affinity_policy.as_deref() != Some("Ignore")
                    && spread.node_taints_policy.as_deref() != Some("Honor"),
            }));
        }
        rules
    }

    /// Whether a pod that has it keeps others away.
    pub(crate) fn repels(&self) -> bool {
        self.kind == RuleKind::Apart
    }

    /// Whether a pod that has it may depend on `other`.
    pub(crate) fn needs(&self, other: &Pod) -> bool {
        self.kind == RuleKind::Near && self.selects(other)
    }

    fn of_term(kind: RuleKind, own_namespace: &str, term: PodAffinityTerm) -> Option<Self> {
        let is_exact = term.namespace_selector.iter().all(|it| *it == LabelSelector::default());
        let namespaces = match term.namespace_selector {
            Some(_) => Vec::new(),
            None => term.namespaces.unwrap_or_else(|| vec![own_namespace.to_owned()]),
        };
        let selector = term.label_selector?;
        Some(Self { kind, selector, namespaces, topology_key: term.topology_key, is_exact })
    }

    fn covers(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|it| it == namespace)
    }

    fn selects(&self, pod: &Pod) -> bool {
        self.covers(&pod.namespace) && pod.labels.are_selected_by(&self.selector)
    }

    fn domain<'n>(&self, node: &'n Node) -> Option<&'n str> {
        node.label(&self.topology_key).map(String::as_str)
    }
}

impl<'a> Neighbours<'a> {
    pub(crate) fn new(snapshot: &'a Snapshot) -> Self {
        let expected = Vec::new();
        Self { snapshot, by_namespace: OnceCell::new(), with_rules: OnceCell::new(), expected }
    }

    pub(crate) fn add(&mut self, pod: &'a Pod, node: &'a Node) {
        self.expected.push((pod, node));
    }

    pub(crate) fn forbidden_to(&self, pod: &Pod) -> ForbiddenDomains<'a> {
        let bound = self.with_rules.get_or_init(|| self.bound(|it| !it.rules.is_empty()).collect());
        let mut forbidden = ForbiddenDomains::default();
        for (other, node) in bound.iter().chain(&self.expected) {
            for rule in other.rules.iter().filter(|rule| rule.repels() && rule.selects(pod)) {
                forbidden.0.entry(&rule.topology_key).or_default().extend(rule.domain(node));
            }
        }
        forbidden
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
        let namespaces = self.by_namespace().iter().filter(|(name, _)| rule.covers(name));
        for (other, node) in namespaces.flat_map(|(_, placed)| placed).chain(&self.expected) {
            if rule.selects(other)
                && counts_on(node)
                && let Some(domain) = rule.domain(node)
            {
                *counts.entry(domain).or_default() += 1;
            }
        }
        let fewest = counts.values().copied().min().unwrap_or(0);
        Census { rule, counts, fewest, selects_own_pod: rule.selects(pod) }
    }

    fn by_namespace(&self) -> &BTreeMap<&'a str, Vec<Placed<'a>>> {
        self.by_namespace.get_or_init(|| {
            let mut all = BTreeMap::<&str, Vec<_>>::new();
            for (pod, node) in self.bound(|_| true) {
                all.entry(&pod.namespace).or_default().push((pod, node));
            }
            all
        })
    }

    fn bound(&self, is_wanted: fn(&Pod) -> bool) -> impl Iterator<Item = Placed<'a>> {
        let Snapshot { nodes, .. } = self.snapshot;
        let pods = self.snapshot.pods().filter(move |pod| is_wanted(pod));
        pods.filter_map(|pod| Some((pod, &**nodes.get(pod.node.as_ref()?)?)))
    }
}

impl ForbiddenDomains<'_> {
    pub(crate) fn include(&self, node: &Node) -> bool {
        let mut keys = self.0.iter();
        keys.any(|(key, domains)| node.label(key).is_some_and(|it| domains.contains(it.as_str())))
    }
}

impl<'a> Census<'a> {
    /// Counts a pod like the rule's own on this node.
    pub(crate) fn add_twin(&mut self, node: &'a Node) {
        if let Some(domain) = self.rule.domain(node).filter(|_| self.selects_own_pod) {
            let count = self.counts.entry(domain).or_default();
            *count += 1;
            if *count == self.fewest + 1 && matches!(self.rule.kind, RuleKind::Spread { .. }) {
                self.fewest = self.counts.values().copied().min().unwrap_or(0);
            }
        }
    }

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
