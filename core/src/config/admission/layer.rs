//! The `admission` section as it is written, and how an override is merged over it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kube_core::Selector;
use serde::Deserialize;

use super::selector::{LabelSelector, NamespaceFilter};
use super::{
    Admission, AdmissionMode, DeviceNames, DeviceSelection, Dialect, GracePeriod, Privilege,
    PrivilegeAction, PrivilegeScope, ReclaimIdle, Rules, Spread, VisibilityGuard,
};
use crate::config::classes::{ResourceName, RuntimeClasses};
use crate::config::{ModeName, Period};
use crate::keyword::unknown;
use crate::resource::{self, Kind};
use crate::text::{FileError, quoted};
use crate::vendor::{DeviceAccess, Vendor};
use crate::yaml::{Located, or_default};

/// Each override copies the base's maps and lists, so memory grows with the product of these two.
const MAX_OVERRIDES: usize = 1000;
const MAX_ENTRIES: usize = 64;

/// The section as it stands in the file, or one of its overrides.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(in crate::config) struct Layer {
    /// Names, with * and ? as wildcards.
    #[serde(deserialize_with = "or_default")]
    namespaces: Vec<Located<String>>,
    /// Selects namespaces by their labels.
    namespace_selector: Option<Located<LabelSelector>>,
    /// Exact names of namespaces that are left alone.
    #[serde(deserialize_with = "or_default")]
    exempt_namespaces: Vec<Located<String>>,
    /// The first entry that matches is merged over the rest.
    #[serde(deserialize_with = "or_default")]
    overrides: Vec<Located<Layer>>,
    /// `audit` warns of what would change, and changes and refuses nothing.
    mode: Option<AdmissionMode>,
    #[serde(deserialize_with = "or_default")]
    runtime_class: RuntimeClasses,
    #[serde(deserialize_with = "or_default")]
    privilege: PrivilegeLayer,
    grace_period: Option<Located<GraceLayer>>,
    /// Whose visibility variables are overruled.
    visibility_guard: Option<VisibilityGuard>,
    /// What annotations that pick devices become. `env` is outside all accounting.
    device_selection: Option<DeviceSelection>,
    /// How NVIDIA's devices are spelt in the variables that the webhook writes.
    device_names: Option<DeviceNames>,
    /// Whether accelerator pods tolerate the taint named after their vendor's resource.
    tolerate_vendor_taints: Option<bool>,
    /// The feature variables that pods may set, such as NVIDIA_IMEX_CHANNELS.
    #[cfg_attr(test, schemars(with = "Option<Vec<Feature>>"))]
    allowed_variables: Option<BTreeSet<Feature>>,
    /// Other projects' ways of asking for devices that are understood.
    pub(in crate::config) dialects: Option<Vec<Dialect>>,
    /// Whether accelerator containers are charged shardgate.dev/gpu-memory-mib, for quotas.
    memory_quota: Option<bool>,
    /// Whether pods on dynamic devices are evicted for a waiting pod of higher priority.
    preemption: Option<bool>,
    /// How long a holder must be idle before it is evicted for a waiting pod: never, or such as 2h.
    reclaim_idle: Option<IdleTime>,
    /// `replicas` puts a workload's slices on different devices, where there are enough.
    spread: Option<Spread>,
    /// Requested resource to served resource.
    #[serde(deserialize_with = "or_default")]
    rewrite: BTreeMap<ResourceName, Located<ResourceName>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct PrivilegeLayer {
    /// What happens to a privileged container that holds a device.
    action: Option<PrivilegeAction>,
    /// `pod` treats its neighbours alike.
    scope: Option<PrivilegeScope>,
    /// Granted in place of privilege, such as IPC_LOCK.
    capabilities: Option<Vec<Capability>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct GraceLayer {
    /// Seconds, for pods that set none.
    default: Option<u32>,
    /// The least seconds.
    min: Option<u32>,
    /// The most seconds.
    max: Option<u32>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Capability(String);

#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Feature(String);

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(with = "String"))]
struct IdleTime(Option<ReclaimIdle>);

impl Admission {
    pub(in crate::config) fn new(written: &Layer) -> Result<Self, FileError> {
        if let Some(misplaced) = written.namespaces.first() {
            return Err(misplaced.error("`namespaces` belongs in an entry of `overrides`"));
        }
        if let Some(misplaced) = &written.namespace_selector {
            return Err(misplaced.error("`namespaceSelector` belongs in an entry of `overrides`"));
        }
        if let Some(excess) = written.overrides.get(MAX_OVERRIDES) {
            let cause = format!("there may be {MAX_OVERRIDES} overrides; join some with wildcards");
            return Err(excess.error(cause));
        }
        // The chart turns these names into a label selector, which has no wildcards.
        let exempt = names(&written.exempt_namespaces, "exact names", resource::is_dns_subdomain)?;
        let base = written.over(&Rules::default())?;
        let overrides = written.overrides.iter().map(|entry| read_override(entry, &base));
        Ok(Self {
            exempt,
            overrides: overrides.collect::<Result<_, _>>()?,
            base,
            device_names: written.device_names.unwrap_or_default(),
            skips_tolerations: written.tolerate_vendor_taints == Some(false),
            never_preempts: written.preemption == Some(false),
            dialects: written.dialects.clone().unwrap_or_default(),
            memory_quota: written.memory_quota.unwrap_or(false),
        })
    }
}

impl Layer {
    /// Merges the keys that this layer sets over the rules below it.
    fn over(&self, below: &Rules) -> Result<Rules, FileError> {
        let PrivilegeLayer { action, scope, capabilities } = &self.privilege;
        let sizes = [
            ("rewrite", self.rewrite.len()),
            ("runtimeClass.map", self.runtime_class.families().count()),
            ("privilege.capabilities", capabilities.as_ref().map_or(0, Vec::len)),
        ];
        if let Some((key, _)) = sizes.iter().find(|(_, size)| *size > MAX_ENTRIES) {
            let cause = format!("`{key}` may have {MAX_ENTRIES} entries; remove some");
            return Err(FileError::at(0, cause));
        }
        let capabilities =
            capabilities.as_ref().map(|all| all.iter().map(|it| it.0.clone()).collect());
        Ok(Rules {
            mode: self.mode.unwrap_or(below.mode),
            runtime_class: self.runtime_class.over(&below.runtime_class),
            privilege: Privilege {
                action: action.unwrap_or(below.privilege.action),
                scope: scope.unwrap_or(below.privilege.scope),
                capabilities: capabilities.unwrap_or_else(|| below.privilege.capabilities.clone()),
            },
            grace_period: self.grace_period(below.grace_period)?,
            visibility_guard: self.visibility_guard.unwrap_or(below.visibility_guard),
            device_selection: self.device_selection.unwrap_or(below.device_selection),
            reclaim_idle: self.reclaim_idle.map_or(below.reclaim_idle, |time| time.0),
            spread: self.spread.unwrap_or(below.spread),
            rewrite: self.rewrite(below.rewrite.clone())?,
            allowed_variables: match &self.allowed_variables {
                Some(features) => features.iter().map(|feature| feature.0.clone()).collect(),
                None => below.allowed_variables.clone(),
            },
        })
    }

    fn grace_period(&self, below: GracePeriod) -> Result<GracePeriod, FileError> {
        let Some(written) = &self.grace_period else { return Ok(below) };
        let GraceLayer { default, min, max } = written.value;
        let (default, min, max) =
            (default.unwrap_or(below.default), min.unwrap_or(below.min), max.or(below.max));
        if let Some(max) = max.filter(|max| *max < min) {
            let cause = format!("gracePeriod has min {min} above max {max}; change one");
            return Err(written.error(cause));
        }
        Ok(GracePeriod { default, min, max })
    }

    /// Merges the rewrites. A chain such as A to B to C is refused, because a second admission
    /// pass would rename the request again.
    fn rewrite(
        &self,
        mut all: BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, String>, FileError> {
        all.extend(self.rewrite.iter().map(|(from, to)| (from.0.clone(), to.value.0.clone())));
        // Renaming a resource to itself is how an override takes a rewrite back.
        all.retain(|from, to| from != to);
        for (ResourceName(from), to) in
            self.rewrite.iter().filter(|(from, _)| all.contains_key(&from.0))
        {
            let base = Vendor::of_resource(from).map_or("", |vendor| vendor.profile().base);
            let is_ours_to_write = resource::device_index(base, from).is_some()
                || Kind::of(base, from).is_some_and(|kind| kind.mode() == ModeName::Sliced);
            let cause = if is_ours_to_write {
                format!("{from} cannot be rewritten, since the webhook writes such names itself")
            } else if all.contains_key(&to.value.0) || all.values().any(|it| it == from) {
                format!("the rewrite of {from} is part of a chain; name the last resource in each")
            } else {
                continue;
            };
            return Err(to.error(cause));
        }
        Ok(all)
    }
}

impl TryFrom<String> for Capability {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let upper = text.trim().to_ascii_uppercase();
        let name = upper.strip_prefix("CAP_").unwrap_or(&upper);
        let is_word = !name.is_empty() && name.chars().all(|c| c.is_ascii_uppercase() || c == '_');
        is_word
            .then(|| Self(name.to_owned()))
            .ok_or(format!("{} is no capability; write it like IPC_LOCK", quoted(&text)))
    }
}

impl TryFrom<String> for Feature {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let known = Vec::from_iter(DeviceAccess::features());
        let found = known.iter().find(|name| name.eq_ignore_ascii_case(text.trim()));
        found.map(|name| Self(name.to_string())).ok_or(unknown("feature variable", &text, &known))
    }
}

impl TryFrom<String> for IdleTime {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        /// Usage is sampled about every 6 s, and a pause between two steps of work is not idleness.
        const SHORTEST: Duration = Duration::from_secs(30);
        if text.trim().eq_ignore_ascii_case("never") {
            return Ok(Self(None));
        }
        match Period::try_from(text.clone()) {
            Ok(Period(time)) if time >= SHORTEST => Ok(Self(Some(ReclaimIdle(time)))),
            _ => {
                Err(format!("{} is no time from 30s to 7d; write never, or like 2h", quoted(&text)))
            }
        }
    }
}

fn read_override(
    entry: &Located<Layer>,
    base: &Rules,
) -> Result<(NamespaceFilter, Rules), FileError> {
    let layer = &entry.value;
    let selector = match &layer.namespace_selector {
        Some(written) => written.value.parse().map_err(|cause| written.error(cause))?,
        None => Selector::default(),
    };
    let has_section_lists = !layer.exempt_namespaces.is_empty() || !layer.overrides.is_empty();
    let for_all_namespaces = [
        ("deviceNames", layer.device_names.is_some()),
        ("tolerateVendorTaints", layer.tolerate_vendor_taints.is_some()),
        ("dialects", layer.dialects.is_some()),
        ("memoryQuota", layer.memory_quota.is_some()),
        ("preemption", layer.preemption.is_some()),
    ];
    if layer.namespaces.is_empty() && selector.selects_all() || has_section_lists {
        return Err(entry.error(
            "an override needs `namespaces` or `namespaceSelector`, and takes no \
             `exemptNamespaces` or `overrides`",
        ));
    }
    if let Some((key, _)) = for_all_namespaces.iter().find(|(_, is_set)| *is_set) {
        return Err(
            entry.error(format!("`{key}` holds in every namespace; move it out of `overrides`"))
        );
    }
    let is_glob = |glob: &str| resource::is_dns_subdomain(&glob.replace(['*', '?'], "x"));
    let globs = names(&layer.namespaces, "names, with `*` and `?` as wildcards", is_glob)?;
    Ok((NamespaceFilter { globs, selector }, layer.over(base)?))
}

fn names(
    written: &[Located<String>],
    form: &str,
    is_valid: impl Fn(&str) -> bool,
) -> Result<Vec<String>, FileError> {
    match written.iter().find(|name| !is_valid(&name.value)) {
        Some(bad) => Err(bad.error(format!("{} is no namespace; use {form}", quoted(&bad.value)))),
        None => Ok(written.iter().map(|name| name.value.clone()).collect()),
    }
}
