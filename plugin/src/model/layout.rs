//! The offer that the configuration wants of one device.

use shardgate_core::config::{Mode, Placement, Rule};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::text::FileError;

use super::device::Device;
use super::files::{DeviceFiles, Missing};
use super::offer::{CapacityTerms, Offer};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layout {
    pub(crate) device: Device,
    pub(crate) files: Result<DeviceFiles, Missing>,
    pub(crate) rule: Rule,
    pub(crate) offer: Result<Offer, Obstacle>,
    /// It is kept apart from `offer`, so that a cordoned device still shows a mistake in its rule.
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
        Self { device, files, rule, offer: Ok(Offer::NOTHING), cordoned: false }
    }

    /// What should be listed. After a mistake there is no answer, and the list stays.
    pub(crate) fn wanted(&self) -> Option<&Offer> {
        static NOTHING: Offer = Offer::NOTHING;
        match &self.offer {
            _ if self.cordoned => Some(&NOTHING),
            Ok(offer) => Some(offer),
            Err(Obstacle::Withheld(_)) => Some(&NOTHING),
            Err(Obstacle::Mistake(_)) => None,
        }
    }

    /// What claims could take of it, were it not cordoned.
    pub(crate) fn cordoned_capacity(&self) -> Option<&CapacityTerms> {
        self.offer.as_ref().ok()?.capacity.as_ref().filter(|_| self.cordoned)
    }

    /// Absent where there are no shards to place.
    pub(crate) fn placement(&self) -> Option<Placement> {
        let has_shards = !matches!(self.rule.mode, Mode::Hidden | Mode::Dynamic { .. });
        has_shards.then_some(self.rule.policy.placement)
    }

    pub(crate) fn mistake(&self) -> Option<FileError> {
        let Err(Obstacle::Mistake(problem)) = &self.offer else { return None };
        Some(FileError::at(self.rule.line, problem.to_string()))
    }

    /// Why it does not offer what its rule says.
    pub(crate) fn withheld(&self) -> Option<Problem> {
        match &self.offer {
            _ if self.cordoned => Some(Problem::usual(Code::Cordoned, "it is cordoned")),
            Ok(_) => None,
            Err(Obstacle::Withheld(problem) | Obstacle::Mistake(problem)) => Some(problem.clone()),
        }
    }
}
