//! The configuration file, which both binaries read.
//!
//! A [`Config`] is valid by construction: every check that needs no device happens in
//! [`Config::parse`], where the line is still known.

mod admission;
mod classes;
mod matcher;
mod rule;
mod size;
#[cfg(test)]
mod tests;
mod written;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_saphyr::Spanned;

pub use self::admission::{
    Action, Admission, DeviceNames, Enforcement, GracePeriod, Guard, Privilege, Rules, Scope,
    Selection,
};
pub use self::classes::{ClassChoice, RuntimeClasses};
pub use self::matcher::{Candidate, Matcher};
pub use self::rule::{
    Allocation, Enforcer, Handover, Mode, Naming, Placement, Policy, Rule, SameDevice, Scheduler,
    Scheduling, Slicing,
};
pub use self::size::{Memory, Size};
use crate::text::{self, FileError};
use crate::yaml::{self, or_default};

/// The only format version so far.
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub admission: Admission,
    pub node: Node,
    /// In order; the first that matches a device applies.
    pub devices: Vec<Rule>,
}

/// Settings of the plugin that apply to every device.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// How long a healed device must pass its probes before it returns.
    pub quiet_period: Period,
    /// How long an ID must have been free before its part of a device is offered anew.
    pub settle_period: Period,
    pub generate_cdi: bool,
    /// Whether the plugin labels its Node with what cards it has.
    pub labels: bool,
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self, FileError> {
        let file: File = yaml::parse(&text::decode(bytes)?)?.unwrap_or_default();
        if let Some(version) = file.version.filter(|version| version.value != VERSION) {
            let cause = format!("this release reads `version: {VERSION}`, not {}", version.value);
            return Err(yaml::error_at(&version, cause));
        }
        let mut sizes = BTreeMap::new();
        for (name, written) in file.slices {
            let size =
                written.value.named(&name).map_err(|cause| yaml::error_at(&written, cause))?;
            sizes.insert(name, size);
        }
        let devices = file.devices.into_iter().map(|it| written::rule(it, &sizes));
        let devices = devices.collect::<Result<_, _>>()?;
        Ok(Self { admission: Admission::new(&file.admission)?, node: file.node.into(), devices })
    }

    pub fn matches_node_labels(&self) -> bool {
        self.devices.iter().any(|rule| !rule.matcher.node_labels.is_empty())
    }

    /// The first rule that matches a device whose MIG is off, if any.
    pub fn rule_for(&self, device: &Candidate<'_>) -> Option<&Rule> {
        self.devices.iter().find(|rule| rule.matcher.matches(device))
    }

    /// Likewise for a device whose MIG is on.
    pub fn rule_for_mig(&self, device: &Candidate<'_>) -> Option<&Rule> {
        self.devices.iter().find(|rule| rule.matcher.matches_with(device, true))
    }
}

impl Default for Node {
    fn default() -> Self {
        NodeKeys::default().into()
    }
}

impl From<NodeKeys> for Node {
    fn from(keys: NodeKeys) -> Self {
        Self {
            quiet_period: keys.quiet_period.unwrap_or(Period(Duration::from_secs(60))),
            settle_period: keys.settle_period.unwrap_or(Period(Duration::from_secs(10))),
            generate_cdi: keys.generate_cdi.unwrap_or(true),
            labels: keys.labels.unwrap_or(false),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct NodeKeys {
    quiet_period: Option<Period>,
    settle_period: Option<Period>,
    generate_cdi: Option<bool>,
    labels: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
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

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    version: Option<Spanned<u32>>,
    #[serde(deserialize_with = "or_default")]
    admission: admission::Layer,
    #[serde(deserialize_with = "or_default")]
    node: NodeKeys,
    #[serde(deserialize_with = "or_default")]
    slices: BTreeMap<String, Spanned<size::Written>>,
    #[serde(deserialize_with = "or_default")]
    devices: Vec<Spanned<written::Written>>,
}
