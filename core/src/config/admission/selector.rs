//! Which namespaces an override is for.

use std::collections::BTreeMap;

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
    pub(super) selector: LabelSelector,
}

/// A label selector, as in Kubernetes.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct LabelSelector {
    #[serde(deserialize_with = "or_default")]
    match_labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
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

    fn label(&self, key: &str) -> Option<&'a str> {
        let found = self.labels.and_then(|labels| labels.get(key)).map(String::as_str);
        found.or((key == NAME_LABEL).then_some(self.name))
    }
}

impl NamespaceFilter {
    pub(super) fn covers(&self, namespace: Namespace<'_>) -> bool {
        let LabelSelector { match_labels, match_expressions } = &self.selector;
        let is_named = |glob: &String| WildMatch::new(glob).matches(namespace.name);
        (self.globs.is_empty() || self.globs.iter().any(is_named))
            && match_labels.iter().all(|(key, value)| namespace.label(key) == Some(value))
            && match_expressions.iter().all(|it| it.holds_for(namespace.label(&it.key)))
    }
}

impl LabelSelector {
    pub(super) fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    /// Refuses a selector that Kubernetes would refuse, since it could only match by accident.
    pub(super) fn validate(&self) -> Result<(), String> {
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
        self.match_expressions.iter().try_for_each(|Requirement { operator, values, .. }| {
            match (matches!(operator, Operator::In | Operator::NotIn), values.is_empty()) {
                (true, true) => Err(format!("`operator: {operator}` needs `values`")),
                (false, false) => Err(format!("`operator: {operator}` takes no `values`")),
                _ => Ok(()),
            }
        })
    }
}

impl Requirement {
    fn holds_for(&self, value: Option<&str>) -> bool {
        let is_listed = self.values.iter().any(|listed| Some(listed.as_str()) == value);
        match self.operator {
            Operator::In => is_listed,
            Operator::NotIn => !is_listed,
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}
