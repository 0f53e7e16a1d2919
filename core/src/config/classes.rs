//! `admission.runtimeClass`: which class each resource family needs.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::resource;
use crate::text::quoted;
use crate::vendor::Vendor;
use crate::yaml::or_default;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct RuntimeClasses {
    /// Base resource name to class, over the built-in table. "" means no class.
    #[serde(deserialize_with = "or_default")]
    map: BTreeMap<ResourceName, ClassName>,
    /// The class for vendors that map to none.
    fallback: Option<ClassName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClassChoice<'a> {
    Mapped(&'a str),
    /// The family maps to no class, so the fallback applies.
    Fallback(&'a str),
    None,
}

impl RuntimeClasses {
    pub(super) fn over(&self, below: &Self) -> Self {
        let map = below.map.clone().into_iter().chain(self.map.clone()).collect();
        Self { map, fallback: self.fallback.clone().or(below.fallback.clone()) }
    }

    /// The base names that `map` lists.
    pub fn families(&self) -> impl Iterator<Item = &str> {
        self.map.keys().map(|base| base.0.as_str())
    }

    /// The base of the family that `name` belongs to, if it is an accelerator at all.
    pub fn family_of(&self, name: &str) -> Option<&str> {
        self.families()
            .filter(|base| resource::in_family(base, name))
            .chain(Vendor::of_resource(name).map(|vendor| vendor.profile().base))
            .max_by_key(|base| base.len())
    }

    /// Every class that some pod could be given.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let configured = self.map.values().chain(&self.fallback).map(|class| class.0.as_str());
        let built_in = Vendor::ALL.iter().filter_map(|vendor| vendor.profile().runtime_class);
        configured.filter(|name| !name.is_empty()).chain(built_in.map(|name| name as &str))
    }

    pub fn choice_for(&self, base: &str) -> ClassChoice<'_> {
        let configured = self.map.iter().find(|(key, _)| key.0 == base);
        let built_in = || Vendor::of_resource(base)?.profile().runtime_class;
        let fallback = self.fallback.as_ref().map_or("", |class| &class.0);
        match configured.map(|(_, class)| class.0.as_str()).or_else(built_in) {
            Some("") => ClassChoice::None,
            Some(class) => ClassChoice::Mapped(class),
            None if fallback.is_empty() => ClassChoice::None,
            None => ClassChoice::Fallback(fallback),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct ResourceName(pub(super) String);

impl TryFrom<String> for ResourceName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        resource::validate(&name).map(|()| Self(name))
    }
}

/// The name of a RuntimeClass, or empty for none.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct ClassName(String);

impl TryFrom<String> for ClassName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.is_empty() || resource::is_dns_subdomain(&name) {
            return Ok(Self(name));
        }
        let advice = "use lower-case letters, digits, `-` and `.`";
        Err(format!("{} cannot name a RuntimeClass; {advice}", quoted(&name)))
    }
}
