//! The shards that the configuration wants of one device.

use shardgate_core::config::{Mode, Rule};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::text::FileError;

use super::device::Device;
use super::files::{DeviceFiles, Missing};
use super::shard::Shard;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layout {
    pub(crate) device: Device,
    pub(crate) files: Result<DeviceFiles, Missing>,
    pub(crate) rule: Rule,
    pub(crate) shards: Result<Vec<Shard>, Obstacle>,
    /// It is kept apart from `shards`, so that a cordoned device still shows a mistake in its rule.
    pub(crate) cordoned: bool,
}

/// Why a device does not offer what its rule says.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Obstacle {
    /// The node is not ready for the rule, which can change: for example, MIG is off.
    Withheld(Problem),
    /// The rule can never work on this device: for example, its slices are too large.
    Mistake(Problem),
}

impl Obstacle {
    pub(crate) fn mistake(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Mistake(Problem::new(Code::InvalidRule, cause, remedy))
    }
}

impl Layout {
    /// The layout of a device that has disappeared while its IDs are still listed.
    pub(crate) fn gone(mut device: Device) -> Self {
        device.fault = Some(Problem::usual(Code::DeviceGone, "the device is gone"));
        let rule = Rule { mode: Mode::Hidden, ..Rule::default() };
        let files = Err(Missing::Node(device.to_string()));
        Self { device, files, rule, shards: Ok(Vec::new()), cordoned: false }
    }

    /// The shards that should be listed. After a mistake there is no answer, and the list stays.
    pub(crate) fn wanted(&self) -> Option<&[Shard]> {
        match &self.shards {
            _ if self.cordoned => Some(&[]),
            Ok(shards) => Some(shards),
            Err(Obstacle::Withheld(_)) => Some(&[]),
            Err(Obstacle::Mistake(_)) => None,
        }
    }

    pub(crate) fn mistake(&self) -> Option<FileError> {
        let Err(Obstacle::Mistake(problem)) = &self.shards else { return None };
        Some(FileError::at(self.rule.line, problem.to_string()))
    }

    /// Why it does not offer what its rule says.
    pub(crate) fn withheld(&self) -> Option<Problem> {
        match &self.shards {
            _ if self.cordoned => Some(Problem::usual(Code::Cordoned, "it is cordoned")),
            Ok(_) => None,
            Err(Obstacle::Withheld(problem) | Obstacle::Mistake(problem)) => Some(problem.clone()),
        }
    }
}
