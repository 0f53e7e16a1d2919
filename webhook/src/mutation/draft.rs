//! A pod in the middle of admission, and the patch that comes of it.
//!
//! Steps edit requests and variables here, so that each sees the work of those before it.
//! Operations on those lists are emitted once, at the end.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use serde::Serialize;
use serde_json::{Value, json};
use shardgate_core::config::Rules;
use shardgate_core::vendor::Vendor;

use super::selection::Cards;
use super::{Change, Mutation, pointer};
use crate::pod::{Container, Place, Pod, Variable, amount};

const CHANGES: &str = "shardgate.dev/changes";
/// The API server's limit for all annotations of an object together.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;

pub(super) struct Draft<'a> {
    pub(super) containers: Vec<ContainerDraft<'a>>,
    pub(super) mutation: Mutation,
    pub(super) annotations: BTreeMap<&'static str, String>,
}

pub(super) struct ContainerDraft<'a> {
    pub(super) place: Place,
    pub(super) original: &'a Container,
    /// Limits and requests of extended resources, as one.
    pub(super) resources: BTreeMap<String, Value>,
    /// The variables that we decide.
    variables: BTreeMap<&'a str, Decision>,
    pub(super) privileged: bool,
    /// Cards that it is given by variable alone, with the annotation that picked them.
    pub(super) selected: BTreeMap<Vendor, (&'static str, Cards)>,
}

struct Decision {
    /// Absent for a variable that is to be absent.
    value: Option<Text>,
    is_change: bool,
}

type Text = Cow<'static, str>;

#[derive(Serialize)]
struct EnvVar<'a> {
    name: &'a str,
    value: &'a str,
}

impl<'a> Draft<'a> {
    pub(super) fn new(containers: impl Iterator<Item = (Place, &'a Container)>) -> Self {
        let draft = |(place, original): (Place, &'a Container)| ContainerDraft {
            place,
            original,
            resources: original.resources(),
            variables: BTreeMap::new(),
            privileged: original.is_privileged(),
            selected: BTreeMap::new(),
        };
        Self {
            containers: containers.map(draft).collect(),
            mutation: Mutation::default(),
            annotations: BTreeMap::new(),
        }
    }

    /// The base names of the accelerators that the pod uses, first one first.
    pub(super) fn families<'r>(&self, rules: &'r Rules) -> Vec<&'r str> {
        let mut families = Vec::new();
        for container in &self.containers {
            let requested =
                container.requests().filter_map(|(name, _)| rules.runtime_class.family_of(name));
            for family in requested.chain(container.selected.keys().map(|it| it.profile().base)) {
                if !families.contains(&family) {
                    families.push(family);
                }
            }
        }
        families
    }

    /// With a `pod`, the changes are also written into an annotation of it.
    pub(super) fn finish(mut self, pod: Option<&Pod>) -> Mutation {
        for container in &self.containers {
            container.emit_resources(&mut self.mutation);
            container.emit_variables(&mut self.mutation);
        }
        if let Some(pod) = pod.filter(|_| !self.mutation.changes.is_empty()) {
            // An earlier pass's list is kept. Nothing reads it, so a forged one does no harm.
            let earlier = pod
                .annotation(CHANGES)
                .filter(|it| it.len() < MAX_ANNOTATION_BYTES / 8)
                .and_then(|it| serde_json::from_str(it).ok());
            let earlier: Vec<Change> = earlier.unwrap_or_default();
            let new = self.mutation.changes.iter().filter(|it| !earlier.contains(it));
            let all = serde_json::to_string(&Vec::from_iter(earlier.iter().chain(new)));
            self.annotations.extend(all.map(|it| (CHANGES, it)));
            self.emit_annotations(pod);
        }
        self.mutation
    }

    fn emit_annotations(&mut self, pod: &Pod) {
        let existing = pod.metadata.as_ref().map(|metadata| &metadata.annotations);
        let mut size: usize = existing
            .into_iter()
            .flatten()
            .flatten()
            .filter(|it| !self.annotations.contains_key(it.0.as_str()))
            .map(|(key, it)| key.len() + it.len())
            .sum();
        let mut by_size = Vec::from_iter(std::mem::take(&mut self.annotations));
        by_size.sort_by_key(|(_, value)| value.len());
        by_size.retain(|(key, value)| {
            size += key.len() + value.len();
            size <= MAX_ANNOTATION_BYTES
        });
        let all = BTreeMap::from_iter(by_size);
        match existing {
            None => self.mutation.patch.add(&pointer(["metadata"]), json!({"annotations": all})),
            Some(None) => self.mutation.patch.add(&pointer(["metadata", "annotations"]), all),
            Some(Some(_)) => all.into_iter().for_each(|(key, it)| {
                self.mutation.patch.add(&pointer(["metadata", "annotations", key]), it)
            }),
        }
    }
}

impl<'a> ContainerDraft<'a> {
    /// Each resource that is asked for. Validation comes after us, so an amount that cannot
    /// be read counts as a request.
    pub(super) fn requests(&self) -> impl Iterator<Item = (&str, Option<f64>)> + Clone {
        let all = self.resources.iter().map(|(name, quantity)| (name.as_str(), amount(quantity)));
        all.filter(|(_, amount)| *amount != Some(0.0))
    }

    pub(super) fn requests_of(
        &self,
        vendor: Vendor,
    ) -> impl Iterator<Item = (&str, Option<f64>)> + Clone {
        self.requests().filter(move |(name, _)| Vendor::of_resource(name) == Some(vendor))
    }

    pub(super) fn is_holder(&self, rules: &Rules) -> bool {
        self.requests().any(|(name, _)| rules.runtime_class.family_of(name).is_some())
    }

    /// Says whether that is a change. The first decision about a variable stands.
    pub(super) fn decide_variable(&mut self, name: &'a str, value: Option<Text>) -> bool {
        let is_change = !self.original.has_only(name, value.as_deref());
        self.decide(name, Decision { value, is_change })
    }

    /// Likewise, for one of the container's own. It has no need to search `env`, which may be long.
    pub(super) fn remove_variable(&mut self, variable: &'a Variable) -> bool {
        self.decide(&variable.name, Decision { value: None, is_change: true })
    }

    fn decide(&mut self, name: &'a str, decision: Decision) -> bool {
        match self.variables.entry(name) {
            Entry::Vacant(open) => open.insert(decision).is_change,
            Entry::Occupied(_) => false,
        }
    }

    /// Whether the container's own `env` will give this variable a value.
    pub(super) fn is_pinned(&self, name: &str) -> bool {
        self.variables.get(name).is_some_and(|it| it.value.is_some())
    }

    /// Requests and limits of an extended resource must be equal, so both get every edit.
    fn emit_resources(&self, mutation: &mut Mutation) {
        let before = self.original.resources();
        let new = BTreeMap::from_iter(
            self.resources.iter().filter(|(name, it)| before.get(*name) != Some(it)),
        );
        let Some(maps) = self.original.resource_maps() else {
            if !new.is_empty() {
                mutation.patch.add(
                    &self.place.field(&["resources"]),
                    json!({"limits": new, "requests": new}),
                );
            }
            return;
        };
        for (map, amounts) in maps {
            for name in amounts
                .keys()
                .filter(|it| before.contains_key(*it) && !self.resources.contains_key(*it))
            {
                mutation.patch.remove(&self.place.field(&["resources", map, name]));
            }
            if amounts.is_empty() && !new.is_empty() {
                mutation.patch.add(&self.place.field(&["resources", map]), &new);
            } else {
                new.iter().for_each(|(name, it)| {
                    mutation.patch.add(&self.place.field(&["resources", map, name]), it)
                });
            }
        }
    }

    fn emit_variables(&self, mutation: &mut Mutation) {
        let is_changed = |name: &str| self.variables.get(name).is_some_and(|it| it.is_change);
        // From the back, so that no removal moves a later one's target.
        for (index, _) in
            self.original.env.iter().enumerate().rev().filter(|it| is_changed(&it.1.name))
        {
            mutation.patch.remove(&self.place.field(&["env", &index.to_string()]));
        }
        let changed = self.variables.iter().filter(|(_, it)| it.is_change);
        let new = Vec::from_iter(
            changed.filter_map(|(name, it)| Some(EnvVar { name, value: it.value.as_ref()? })),
        );
        if self.original.env.is_empty() && !new.is_empty() {
            mutation.patch.add(&self.place.field(&["env"]), new);
        } else {
            let end = self.place.field(&["env", "-"]);
            new.iter().for_each(|variable| mutation.patch.add(&end, variable));
        }
    }
}
