//! The configuration file, which both binaries read.
//!
//! A [`Config`] is valid by construction: every check that needs no device happens in
//! [`Config::parse`], where the line is still known.

mod admission;
mod matcher;
mod rule;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Deserializer, de};
use serde_saphyr::Spanned;

pub use self::admission::{Admission, ClassChoice, GracePeriod, RuntimeClasses};
pub use self::matcher::{Candidate, Matcher};
pub use self::rule::{Allocation, Handover, Mode, Naming, Placement, Policy, Rule, SameDevice};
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
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Node {
    /// How long a healed device must pass its probes before it returns.
    #[serde(deserialize_with = "quiet_period")]
    pub quiet_period: Duration,
    pub generate_cdi: bool,
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self, FileError> {
        let file: File = yaml::parse(&text::decode(bytes)?)?.unwrap_or_default();
        if let Some(version) = file.version.filter(|version| version.value != VERSION) {
            let cause = format!("this release reads `version: {VERSION}`, not {}", version.value);
            return Err(yaml::error_at(&version, cause));
        }
        let devices = file.devices.into_iter().map(Rule::new).collect::<Result<_, _>>()?;
        Ok(Self { admission: file.admission, node: file.node, devices })
    }

    pub fn matches_node_labels(&self) -> bool {
        self.devices.iter().any(|rule| !rule.matcher.node_labels.is_empty())
    }

    /// The first rule that matches, if any.
    pub fn rule_for(&self, device: &Candidate<'_>) -> Option<&Rule> {
        self.devices.iter().find(|rule| rule.matcher.matches(device))
    }
}

impl Default for Node {
    fn default() -> Self {
        Self { quiet_period: Duration::from_secs(60), generate_cdi: true }
    }
}

fn quiet_period<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    const LONGEST: Duration = Duration::from_secs(7 * 86_400);
    let Some(text) = Option::<String>::deserialize(deserializer)? else {
        return Ok(Node::default().quiet_period);
    };
    humantime::parse_duration(&text).ok().filter(|period| *period <= LONGEST).ok_or_else(|| {
        let text = text::quoted(&text);
        de::Error::custom(format!("{text} is not a period of up to 7d; write it like 60s or 5m"))
    })
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    version: Option<Spanned<u32>>,
    #[serde(deserialize_with = "or_default")]
    admission: Admission,
    #[serde(deserialize_with = "or_default")]
    node: Node,
    #[serde(deserialize_with = "or_default")]
    devices: Vec<Spanned<rule::Written>>,
}
