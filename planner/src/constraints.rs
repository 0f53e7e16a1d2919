//! Which nodes a pod may run on, by their labels and taints.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, PreferredSchedulingTerm,
    Taint, Toleration,
};

use crate::objects::Node;

/// Each volume multiplies a pod's terms. Past this many, we leave the volume to the scheduler.
const MAX_TERMS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Constraints {
    pub(crate) node_selector: BTreeMap<String, String>,
    pub(crate) required: Option<NodeSelector>,
    pub(crate) preferred: Vec<PreferredSchedulingTerm>,
    pub(crate) tolerations: Vec<Toleration>,
}

impl Constraints {
    pub(crate) fn of(spec: &PodSpec) -> Self {
        let affinity = spec.affinity.as_ref().and_then(|it| it.node_affinity.clone());
        let affinity = affinity.unwrap_or_default();
        let preferred = affinity.preferred_during_scheduling_ignored_during_execution;
        Self {
            node_selector: spec.node_selector.clone().unwrap_or_default(),
            required: affinity.required_during_scheduling_ignored_during_execution,
            preferred: preferred.unwrap_or_default(),
            tolerations: spec.tolerations.clone().unwrap_or_default(),
        }
    }

    /// Also requires the nodes of `selector`. Returns `false` if that takes too many terms.
    pub(crate) fn narrow(&mut self, selector: &NodeSelector) -> bool {
        let Some(NodeSelector { node_selector_terms: terms }) = &mut self.required else {
            self.required = Some(selector.clone());
            return true;
        };
        let others = &selector.node_selector_terms;
        if terms.len() * others.len() > MAX_TERMS {
            return false;
        }
        *terms = terms.iter().flat_map(|a| others.iter().map(|b| both(a, b))).collect();
        true
    }

    pub(crate) fn admit(&self, node: &Node) -> bool {
        self.select(node) && self.untolerated(node).next().is_none()
    }

    /// The taints that keep the pod off this node.
    pub(crate) fn untolerated<'n>(&self, node: &'n Node) -> impl Iterator<Item = &'n Taint> {
        node.taints.iter().filter(|taint| !is_soft(taint) && !self.tolerate(taint))
    }

    /// As [`admit`](Self::admit), whatever the node's taints.
    pub(crate) fn select(&self, node: &Node) -> bool {
        self.node_selector.iter().all(|(key, value)| node.label(key) == Some(value))
            && self.required.as_ref().is_none_or(|required| {
                required.node_selector_terms.iter().any(|term| matches(term, node))
            })
    }

    /// Higher is better. A soft taint outweighs any one preference, as it does in the scheduler.
    pub(crate) fn preference_for(&self, node: &Node) -> i64 {
        let met = self.preferred.iter().filter(|term| matches(&term.preference, node));
        let shunned = node.taints.iter().filter(|taint| is_soft(taint) && !self.tolerate(taint));
        met.map(|term| i64::from(term.weight)).sum::<i64>() - 150 * shunned.count() as i64
    }

    fn tolerate(&self, taint: &Taint) -> bool {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        let allows = |field: &Option<String>, value: &str| {
            field.as_ref().is_none_or(|field| field.is_empty() || field == value)
        };
        self.tolerations.iter().any(|Toleration { key, effect, operator, value, .. }| {
            allows(key, &taint.key)
                && allows(effect, &taint.effect)
                && (operator.as_deref() == Some("Exists") || text(value) == text(&taint.value))
        })
    }
}

fn is_soft(taint: &Taint) -> bool {
    taint.effect == "PreferNoSchedule"
}

fn both(a: &NodeSelectorTerm, b: &NodeSelectorTerm) -> NodeSelectorTerm {
    let join = |a: &Option<Vec<NodeSelectorRequirement>>, b: &Option<Vec<_>>| {
        let all = Vec::from_iter(a.iter().chain(b).flatten().cloned());
        (!all.is_empty()).then_some(all)
    };
    NodeSelectorTerm {
        match_expressions: join(&a.match_expressions, &b.match_expressions),
        match_fields: join(&a.match_fields, &b.match_fields),
    }
}

/// An empty term matches no node. The only field that a term can name is the node's name.
fn matches(term: &NodeSelectorTerm, node: &Node) -> bool {
    let of_labels = term.match_expressions.iter().flatten().map(|it| (it, node.label(&it.key)));
    let of_fields = term.match_fields.iter().flatten().map(|it| (it, Some(&*node.name)));
    let mut tests = of_labels.chain(of_fields).peekable();
    tests.peek().is_some() && tests.all(|(requirement, value)| holds(requirement, value))
}

fn holds(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.contains(value));
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = || number(value).zip(number(values.first()));
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}
