//! Which namespaces an override is for.

use std::borrow::Cow;
use std::collections::BTreeMap;

use kube_core::{Expression, Selector, SelectorExt as _};
use serde::Deserialize;
use wildmatch::WildMatch;

use crate::resource::{is_dns_subdomain, is_name_part};
use crate::text::quoted;
use crate::yaml::or_default;

/// The API server gives every namespace this label.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

#[derive(Clone, Copy, Debug)]
pub struct Namespace<'a> {
    pub name: &'a str,
    /// While they are unknown, the namespace counts as having only the label with its name.
    pub labels: Option<&'a BTreeMap<String, String>>,
}

/// Both parts must hold. No globs means any name.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct NamespaceFilter {
    pub(super) globs: Vec<String>,
    pub(super) selector: Selector,
}

/// A label selector, as in Kubernetes.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct LabelSelector {
    #[serde(deserialize_with = "or_default")]
    match_labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    match_expressions: Vec<Requirement>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Requirement {
    key: String,
    operator: Operator,
    #[serde(default, deserialize_with = "or_default")]
    values: Vec<String>,
}

crate::keywords! {
    pub(in crate::config) enum Operator {
        In = "In",
        NotIn = "NotIn",
        Exists = "Exists",
        DoesNotExist = "DoesNotExist",
    }
}

impl<'a> Namespace<'a> {
    pub fn named(name: &'a str) -> Self {
        Self { name, labels: None }
    }

    fn all_labels(&self) -> Cow<'a, BTreeMap<String, String>> {
        let mut labels = self.labels.map(Cow::Borrowed).unwrap_or_default();
        if !labels.contains_key(NAME_LABEL) {
            labels.to_mut().insert(NAME_LABEL.to_owned(), self.name.to_owned());
        }
        labels
    }
}

impl NamespaceFilter {
    pub(super) fn covers(&self, namespace: Namespace<'_>) -> bool {
        let is_named = |glob: &String| WildMatch::new(glob).matches(namespace.name);
        (self.globs.is_empty() || self.globs.iter().any(is_named))
            && (self.selector.selects_all() || self.selector.matches(&namespace.all_labels()))
    }
}

impl LabelSelector {
    /// Refuses a selector that Kubernetes would refuse, since it could only match by accident.
    pub(super) fn parse(&self) -> Result<Selector, String> {
        let expressions = self.match_expressions.iter();
        let mut keys = self.match_labels.keys().chain(expressions.clone().map(|it| &it.key));
        let is_key = |key: &str| match key.split_once('/') {
            Some((domain, name)) => is_dns_subdomain(domain) && is_name_part(name),
            None => is_name_part(key),
        };
        if let Some(key) = keys.find(|key| !is_key(key)) {
            return Err(format!("{} is no label; write it like example.com/team", quoted(key)));
        }
        let mut values = self.match_labels.values().chain(expressions.flat_map(|it| &it.values));
        if let Some(value) = values.find(|value| !value.is_empty() && !is_name_part(value)) {
            return Err(format!(
                "{} is no label's value; selectors have no wildcards",
                quoted(value)
            ));
        }
        let mut selector = Selector::from_iter(self.match_labels.clone());
        for requirement in &self.match_expressions {
            selector.extend(requirement.expression()?);
        }
        Ok(selector)
    }
}

impl Requirement {
    fn expression(&self) -> Result<Expression, String> {
        let key = self.key.clone();
        let values = self.values.iter().cloned().collect();
        let operator = self.operator;
        match (operator, self.values.is_empty()) {
            (Operator::In, false) => Ok(Expression::In(key, values)),
            (Operator::NotIn, false) => Ok(Expression::NotIn(key, values)),
            (Operator::Exists, true) => Ok(Expression::Exists(key)),
            (Operator::DoesNotExist, true) => Ok(Expression::DoesNotExist(key)),
            (_, true) => Err(format!("`operator: {operator}` needs `values`")),
            (_, false) => Err(format!("`operator: {operator}` takes no `values`")),
        }
    }
}
