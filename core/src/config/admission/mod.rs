//! The `admission` section: what the webhook does, namespace by namespace.

mod layer;
mod selector;

use std::collections::BTreeMap;
use std::time::Duration;

pub(super) use self::layer::Layer;
pub use self::selector::Namespace;
use self::selector::NamespaceFilter;
#[cfg(test)]
pub(super) use self::selector::Operator;
use super::classes::RuntimeClasses;
use crate::keywords;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Admission {
    exempt: Vec<String>,
    base: Rules,
    /// Each has the base already merged in.
    overrides: Vec<(NamespaceFilter, Rules)>,
    dialects: Vec<Dialect>,
    memory_quota: bool,
    device_names: DeviceNames,
    skips_tolerations: bool,
    never_preempts: bool,
}

/// The settings that apply in one namespace.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    pub mode: AdmissionMode,
    pub runtime_class: RuntimeClasses,
    pub privilege: Privilege,
    pub grace_period: GracePeriod,
    pub visibility_guard: VisibilityGuard,
    pub device_selection: DeviceSelection,
    /// Maps a requested resource to the served one. No value is also a key, so nothing chains.
    pub rewrite: BTreeMap<String, String>,
    /// The feature variables that pods may set.
    pub allowed_variables: Vec<String>,
    /// Absent for `never`.
    pub reclaim_idle: Option<ReclaimIdle>,
    pub spread: Spread,
}

/// How long a holder must be idle before a waiting pod may have its room.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReclaimIdle(pub Duration);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Privilege {
    pub action: PrivilegeAction,
    pub scope: PrivilegeScope,
    pub capabilities: Vec<String>,
}

/// Seconds, with `min <= max`. The default is clamped like any other value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GracePeriod {
    pub default: u32,
    pub min: u32,
    pub max: Option<u32>,
}

keywords! {
    #[derive(Default)]
    pub enum AdmissionMode { #[default] Enforce = "enforce", Audit = "audit", }
}

keywords! {
    #[derive(Default)]
    pub enum PrivilegeAction { #[default] Drop = "drop", Deny = "deny", Keep = "keep", }
}

keywords! {
    #[derive(Default)]
    pub enum PrivilegeScope { #[default] Container = "container", Pod = "pod", }
}

keywords! {
    #[derive(Default)]
    pub enum VisibilityGuard {
        None = "none" | "off" | "false",
        AcceleratorPods = "acceleratorPods",
        #[default]
        AllPods = "allPods",
    }
}

keywords! {
    #[derive(Default)]
    pub enum DeviceSelection { #[default] Plugin = "plugin", Env = "env", Auto = "auto", }
}

keywords! {
    /// How NVIDIA's devices are spelt in the variables that the webhook writes.
    #[derive(Default)]
    pub enum DeviceNames { #[default] Auto = "auto", Plain = "plain", Qualified = "qualified", }
}

keywords! {
    #[derive(Default)]
    pub enum Spread { #[default] None = "none", Replicas = "replicas", }
}

keywords! {
    /// Another project's way of asking for devices.
    pub enum Dialect { Hami = "hami", }
}

impl Admission {
    /// Returns `None` for a namespace that is exempt.
    pub fn rules_in(&self, namespace: Namespace<'_>) -> Option<&Rules> {
        let found = self.overrides.iter().find(|(filter, _)| filter.covers(namespace));
        let rules = found.map_or(&self.base, |(_, rules)| rules);
        (!self.exempt.iter().any(|exempt| exempt == namespace.name)).then_some(rules)
    }

    /// The base rules, followed by those of each override.
    pub fn all_rules(&self) -> impl Iterator<Item = &Rules> {
        [&self.base].into_iter().chain(self.overrides.iter().map(|(_, rules)| rules))
    }

    /// Whether some override depends on the labels of namespaces.
    pub fn selects_by_label(&self) -> bool {
        self.overrides.iter().any(|(filter, _)| !filter.selector.selects_all())
    }

    pub fn speaks(&self, dialect: Dialect) -> bool {
        self.dialects.contains(&dialect)
    }

    /// Whether accelerator containers are charged [`MEMORY_COUNTER`](crate::resource::MEMORY_COUNTER).
    pub fn charges_memory(&self) -> bool {
        self.memory_quota
    }

    pub fn device_names(&self) -> DeviceNames {
        self.device_names
    }

    /// Whether accelerator pods get a toleration of the taint named after their vendor's resource.
    pub fn tolerates_vendor_taints(&self) -> bool {
        !self.skips_tolerations
    }

    /// Whether the planner evicts pods for one of higher priority.
    pub fn preempts(&self) -> bool {
        !self.never_preempts
    }

    /// The values of `reclaimIdle` other than `never`.
    pub fn reclaim_times(&self) -> impl Iterator<Item = ReclaimIdle> {
        self.all_rules().filter_map(|rules| rules.reclaim_idle)
    }
}

impl ReclaimIdle {
    /// How long a holder is idle before it is warned.
    pub fn warning(self) -> Duration {
        self.0 / 2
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
