//! The `admission` section: what the webhook does to accelerator pods.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::resource;
use crate::text::quoted;
use crate::vendor::Vendor;
use crate::yaml::or_default;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Admission {
    #[serde(deserialize_with = "or_default")]
    pub runtime_class: RuntimeClasses,
    #[serde(deserialize_with = "or_default")]
    pub grace_period: GracePeriod,
}

/// Which RuntimeClass each resource family needs.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RuntimeClasses {
    #[serde(deserialize_with = "or_default")]
    map: BTreeMap<Base, ClassName>,
    fallback: Option<ClassName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClassChoice<'a> {
    Mapped(&'a str),
    /// The family maps to no class, so the fallback applies.
    Fallback(&'a str),
    None,
}

/// Seconds, with `min <= max`. The default is clamped like any other value.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "WrittenGracePeriod")]
pub struct GracePeriod {
    pub default: u32,
    pub min: u32,
    pub max: Option<u32>,
}

impl RuntimeClasses {
    /// The base of the family that `name` belongs to, if it is an accelerator at all.
    pub fn family_of(&self, name: &str) -> Option<&str> {
        let configured = self.map.keys().map(|base| base.0.as_str());
        configured
            .filter(|base| resource::in_family(base, name))
            .chain(Vendor::of_resource(name).map(|vendor| vendor.profile().base))
            .max_by_key(|base| base.len())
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

impl GracePeriod {
    /// What the API server writes into a pod that names no period.
    pub const KUBERNETES_DEFAULT: u32 = 30;
}

impl Default for GracePeriod {
    fn default() -> Self {
        Self { default: Self::KUBERNETES_DEFAULT, min: 0, max: None }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenGracePeriod {
    default: Option<u32>,
    min: Option<u32>,
    max: Option<u32>,
}

impl TryFrom<WrittenGracePeriod> for GracePeriod {
    type Error = String;

    fn try_from(written: WrittenGracePeriod) -> Result<Self, String> {
        let min = written.min.unwrap_or(0);
        if let Some(max) = written.max.filter(|max| *max < min) {
            return Err(format!("gracePeriod has min {min} above max {max}; swap or change them"));
        }
        let default = written.default.unwrap_or(Self::KUBERNETES_DEFAULT);
        Ok(Self { default, min, max: written.max })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
struct Base(String);

impl TryFrom<String> for Base {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        resource::validate(&name).map(|()| Self(name))
    }
}

/// The name of a RuntimeClass, or empty for none.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct ClassName(String);

impl TryFrom<String> for ClassName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.is_empty() || resource::is_dns_subdomain(&name) {
            return Ok(Self(name));
        }
        let name = quoted(&name);
        Err(format!(
            "{name} cannot name a RuntimeClass; use lower-case letters, digits, `-` and `.`"
        ))
    }
}
