//! The configuration file, which both binaries read.
//!
//! A [`Config`] is valid by construction: every check that needs no device happens in
//! [`Config::parse`], where the line is still known.

mod admission;
mod blanks;
mod classes;
mod matcher;
mod preset;
mod rule;
mod size;
#[cfg(test)]
mod tests;
mod written;
mod xids;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Deserialize;

pub use self::admission::{
    Admission, AdmissionMode, DeviceNames, DeviceSelection, Dialect, GracePeriod, Namespace,
    Privilege, PrivilegeAction, PrivilegeScope, ReclaimIdle, Rules, Spread, VisibilityGuard,
};
pub use self::classes::{ClassChoice, RuntimeClasses};
pub use self::matcher::{Candidate, Matcher};
use self::preset::Preset;
pub use self::rule::{
    Allocation, Enforcer, Mode, ModeName, Naming, Placement, Policy, Rule, SameDevice, Scheduler,
    Scheduling, Slicing,
};
pub use self::size::{MemoryAmount, Size};
pub use self::xids::{XidAction, Xids};
use crate::keywords;
use crate::text::{self, FileError};
use crate::vendor::Vendor;
use crate::yaml::{self, Located, or_default};

/// The only format version so far.
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub admission: Admission,
    pub node: NodeSettings,
    /// In order; the first that matches a device applies.
    pub devices: Vec<Rule>,
    configured_vendors: BTreeSet<Vendor>,
}

/// Settings of the plugin that apply to every device.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeSettings {
    /// How long a healed device must pass its probes before it returns.
    pub quiet_period: Period,
    /// How long an ID must have been free before its part of a device is offered anew.
    pub settle_period: Period,
    pub generate_cdi: bool,
    /// Whether the plugin labels its Node with what devices it has.
    pub labels: bool,
    pub xids: Xids,
    /// How much of the host's memory counts as an integrated device's own.
    pub integrated_memory: Option<MemoryAmount>,
    pub overrun: OverrunPolicy,
}

keywords! {
    /// What happens to a pod whose slice keeps using more memory than it asked for.
    #[derive(Default)]
    pub enum OverrunPolicy { #[default] Warn = "warn", Evict = "evict", }
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self, FileError> {
        let text = text::decode(bytes)?;
        blanks::refuse(&yaml::parse(&text)?.unwrap_or_default())?;
        Self::parse_stored(&text)
    }

    /// Reads a configuration that a server has stored as its last good one. It is in force, so its
    /// empty conditions count as absent, as they did for the release that accepted it.
    pub fn parse_stored(text: &str) -> Result<Self, FileError> {
        let mut file: ConfigFile = yaml::parse(text)?.unwrap_or_default();
        if let Some(version) = file.version.filter(|version| version.value != VERSION) {
            let cause = format!("this release reads `version: {VERSION}`, not {}", version.value);
            return Err(version.error(cause));
        }
        let mut sizes = BTreeMap::new();
        for (name, written) in file.slices {
            let size = written.value.named(&name).map_err(|cause| written.error(cause))?;
            sizes.insert(name, size);
        }
        let devices = file.devices.into_iter().map(|it| written::rule(it, &sizes));
        let mut devices: Vec<Rule> = devices.collect::<Result<_, _>>()?;
        let mut configured_vendors =
            BTreeSet::from_iter(devices.iter().filter_map(|rule| rule.matcher.vendor));
        if let Some(Located { value: preset, line }) = file.preset {
            devices.extend(preset.rules(line));
            configured_vendors.insert(Vendor::Nvidia);
            file.admission.dialects.get_or_insert(preset.dialects());
        }
        let admission = Admission::new(&file.admission)?;
        Ok(Self { admission, node: file.node.into(), devices, configured_vendors })
    }

    /// The vendors that the administrator's own rules name. A preset has a rule for every vendor,
    /// which says nothing of this cluster, so it counts only for NVIDIA.
    pub fn configured_vendors(&self) -> BTreeSet<Vendor> {
        self.configured_vendors.clone()
    }

    /// Whether some rule has `mode: dynamic`.
    pub fn has_dynamic_rule(&self) -> bool {
        self.devices.iter().any(|rule| rule.mode.is_dynamic())
    }

    /// Whether a rule with `mode: dynamic` can match a device of this vendor.
    pub fn is_dynamic_for(&self, vendor: Vendor) -> bool {
        let covers = |rule: &&Rule| rule.matcher.vendor.is_none_or(|it| it == vendor);
        self.devices.iter().filter(covers).any(|rule| rule.mode.is_dynamic())
    }

    /// The resource under which a vendor's `dynamic` devices are offered whole. That is its plain
    /// name, unless a rule gives that name to replicas.
    pub fn dynamic_resource(&self, vendor: Vendor) -> String {
        let base = vendor.profile().base;
        let is_replica =
            |rule: &Rule| rule.resource.as_deref() == Some(base) && rule.mode != Mode::Whole;
        if self.devices.iter().any(is_replica) { format!("{base}.dynamic") } else { base.into() }
    }

    pub fn matches_node_labels(&self) -> bool {
        self.devices.iter().any(|rule| !rule.matcher.node_labels.is_empty())
    }

    /// The rule that a device is offered by: the first that matches, or the built-in one.
    pub fn rule_for(&self, device: &Candidate<'_>) -> Rule {
        let found = self.devices.iter().find(|rule| rule.matcher.matches(device));
        let mut rule = found.cloned().unwrap_or_default();
        if device.mig && !rule.names_mode {
            rule.mode = Mode::Partitioned { templates: Vec::new(), naming: Naming::Pooled };
        }
        // A pod that asks for a GPU must not get the processor's small one by chance.
        if device.is_secondary && !rule.matcher.names_devices() {
            rule.mode = Mode::Hidden;
        }
        rule
    }
}

impl Default for NodeSettings {
    fn default() -> Self {
        NodeKeys::default().into()
    }
}

impl From<NodeKeys> for NodeSettings {
    fn from(keys: NodeKeys) -> Self {
        Self {
            quiet_period: keys.quiet_period.unwrap_or(Period(Duration::from_secs(60))),
            settle_period: keys.settle_period.unwrap_or(Period(Duration::from_secs(10))),
            generate_cdi: keys.generate_cdi.unwrap_or(true),
            labels: keys.labels.unwrap_or(false),
            xids: keys.xids.unwrap_or_default(),
            integrated_memory: keys.integrated_memory,
            overrun: keys.overrun.unwrap_or_default(),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct NodeKeys {
    /// How long a healed device must pass its probes, such as 60s or 5m.
    quiet_period: Option<Period>,
    /// How long a retired ID must have been free, such as 60s or 5m.
    settle_period: Option<Period>,
    /// Whether the plugin may write CDI specs.
    generate_cdi: Option<bool>,
    /// Whether the plugin labels its Node with vendor, model, memory and count.
    labels: Option<bool>,
    /// Changes to what NVIDIA's Xid catalogue advises.
    xids: Option<Xids>,
    /// For devices that share the host's memory: a part of it such as 75%, or an amount such as 96Gi.
    integrated_memory: Option<MemoryAmount>,
    /// For a slice that keeps using more memory than it asked for.
    overrun: Option<OverrunPolicy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(extend("pattern" = "^[0-9]+ *[a-z]+")))]
pub struct Period(pub Duration);

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const LONGEST: Duration = Duration::from_secs(7 * 86_400);
        let period = humantime::parse_duration(&text).ok().filter(|period| *period <= LONGEST);
        period.map(Self).ok_or_else(|| {
            format!("{} is not a period of up to 7d; write it like 60s or 5m", text::quoted(&text))
        })
    }
}

/// The file as it is written. The doc comments of its fields become the schema's descriptions.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct ConfigFile {
    #[cfg_attr(test, schemars(extend("const" = VERSION)))]
    version: Option<Located<u32>>,
    /// Offers each vendor's devices under its plain name, by rules that follow those of `devices`.
    preset: Option<Located<Preset>>,
    /// What the webhook does.
    #[serde(deserialize_with = "or_default")]
    admission: admission::Layer,
    #[serde(deserialize_with = "or_default")]
    node: NodeKeys,
    /// The sizes that the cluster offers, by name.
    #[serde(deserialize_with = "or_default")]
    slices: BTreeMap<String, Located<size::WrittenSize>>,
    /// Rules. The first that matches a device applies; with none, it is shared ten ways.
    #[serde(deserialize_with = "or_default")]
    devices: Vec<Located<written::WrittenRule>>,
}
