//! One entry of `devices`: how the devices that it matches are offered.

use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};

use super::matcher::Matcher;
use super::size::Size;
use crate::keywords;
use crate::vendor::InjectionMethod;

pub(super) const DEFAULT_SHARDS: NonZeroU16 = NonZeroU16::new(10).unwrap();

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// Where the rule starts in its file; 0 for the built-in one.
    pub line: u64,
    pub matcher: Matcher,
    pub mode: Mode,
    /// Whether the rule has a `mode` key. If not, a device that has MIG on is partitioned.
    pub names_mode: bool,
    /// Replaces the usual name of the whole or pooled resource.
    pub resource: Option<String>,
    pub policy: Policy,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Mode {
    Whole,
    Shared {
        shards: NonZeroU16,
        naming: Naming,
    },
    Sliced {
        slices: Vec<Size>,
        enforcer: Enforcer,
    },
    /// The templates are for Ascend. MIG instances are offered as they are found.
    Partitioned {
        templates: Vec<String>,
        naming: Naming,
    },
    /// Volcano sizes each pod's vNPU.
    Scheduled {
        shards: NonZeroU16,
        scheduler: Scheduler,
        enforcer: Enforcer,
    },
    /// The device is published through DRA, and each claim takes the amounts that it names.
    Dynamic {
        /// How many claims may share the device. The file calls this `shards`.
        holders: NonZeroU16,
        enforcer: Enforcer,
    },
    Hidden,
}

/// The scheduler that assigns vNPUs.
#[derive(Clone, Debug, PartialEq)]
pub struct Scheduler {
    pub name: String,
    pub slicing: Slicing,
}

keywords! {
    pub enum Slicing {
        Soft = "soft",
        Hard = "hard",
    }
}

/// What holds a slice to its quota.
#[derive(Clone, Debug, PartialEq)]
pub struct Enforcer {
    /// A host path, in place of the usual one.
    pub library: Option<String>,
    /// Whether to offer no slices rather than unenforced ones.
    pub required: bool,
    pub policy: Scheduling,
}

keywords! {
    /// How Ascend's enforcer shares out the compute.
    #[derive(Default)]
    pub enum Scheduling {
        #[default]
        FixedShare = "fixed-share",
        Elastic = "elastic",
        BestEffort = "best-effort",
    }
}

/// How a device's shards are chosen for a container, and injected into it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    pub allocation: Allocation,
    pub placement: Placement,
    pub same_device: SameDevice,
}

keywords! {
    #[derive(Default)]
    pub enum Naming {
        #[default]
        Pooled = "pooled",
        PerDevice = "perDevice",
        Both = "both",
        Vendor = "vendor",
    }
}

keywords! {
    #[derive(Default)]
    pub enum Allocation {
        #[default]
        Auto = "auto",
        Env = "env",
        Cdi = "cdi",
        Opaque = "opaque",
    }
}

keywords! {
    #[derive(Default)]
    pub enum Placement {
        #[default]
        Spread = "spread",
        Pack = "pack",
    }
}

keywords! {
    /// What to do when a container is assigned two shards of one device.
    #[derive(Default)]
    pub enum SameDevice {
        #[default]
        Allow = "allow",
        Refuse = "refuse",
    }
}

keywords! {
    pub enum ModeName {
        Whole = "whole",
        Shared = "shared",
        Sliced = "sliced",
        Partitioned = "partitioned",
        Scheduled = "scheduled",
        Dynamic = "dynamic",
        Hidden = "hidden",
    }
}

impl Mode {
    pub fn name(&self) -> ModeName {
        match self {
            Self::Whole => ModeName::Whole,
            Self::Shared { .. } => ModeName::Shared,
            Self::Sliced { .. } => ModeName::Sliced,
            Self::Partitioned { .. } => ModeName::Partitioned,
            Self::Scheduled { .. } => ModeName::Scheduled,
            Self::Dynamic { .. } => ModeName::Dynamic,
            Self::Hidden => ModeName::Hidden,
        }
    }

    /// Whether the device is served through DRA.
    pub fn is_dynamic(&self) -> bool {
        matches!(self, Self::Dynamic { .. })
    }

    /// What holds this mode's slices to their quotas, if it has slices.
    pub fn enforcer(&self) -> Option<&Enforcer> {
        match self {
            Self::Sliced { enforcer, .. }
            | Self::Scheduled { enforcer, .. }
            | Self::Dynamic { enforcer, .. } => Some(enforcer),
            _ => None,
        }
    }
}

impl Default for Mode {
    fn default() -> Self {
        Self::Shared { shards: DEFAULT_SHARDS, naming: Naming::default() }
    }
}

impl Allocation {
    /// The injection that the rule names, or `None` for `auto`.
    pub fn explicit(self) -> Option<InjectionMethod> {
        match self {
            Self::Auto => None,
            Self::Env => Some(InjectionMethod::Env),
            Self::Cdi => Some(InjectionMethod::Cdi),
            Self::Opaque => Some(InjectionMethod::Opaque),
        }
    }
}
