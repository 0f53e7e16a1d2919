//! The limits of one slice, and what enforces them.

use serde::{Deserialize, Serialize};
use shardgate_core::config::Scheduling;
use shardgate_core::problem::Problem;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Quota {
    pub(crate) memory_mib: u64,
    /// Percent.
    pub(crate) cores: u8,
    pub(crate) enforcement: Enforcement,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(crate) enum Enforcement {
    None,
    /// Without a library the variables are still set, because the image may bring its own.
    Hami {
        library: Option<String>,
    },
    CuMask {
        first: u32,
        last: u32,
    },
    Vcann {
        library: String,
        virtual_id: u16,
        policy: Scheduling,
    },
    WholeNpu,
}

impl Quota {
    /// The text whose hash is part of the slice's ID. Rewording it would retire every slice at an upgrade.
    pub(crate) fn description(&self) -> String {
        let enforcement = match &self.enforcement {
            Enforcement::None | Enforcement::WholeNpu => String::new(),
            Enforcement::Hami { library } => library.clone().unwrap_or_default(),
            Enforcement::CuMask { first, last } => format!("{first}-{last}"),
            Enforcement::Vcann { library, policy, .. } => format!("{library} {policy}"),
        };
        format!("{} {} {enforcement}", self.memory_mib, self.cores)
    }

    /// A warning about the part of this quota that nothing enforces.
    pub(crate) fn caveat(&self) -> Option<Problem> {
        match self.enforcement {
            Enforcement::None | Enforcement::Hami { library: None } => Some(Problem::advice(
                "slices are accounting only, since nothing enforces them",
                "install an enforcer, or give them only to pods that keep to their limits",
            )),
            Enforcement::CuMask { .. } => Some(Problem::advice(
                "a slice's compute is enforced, and its memory is not",
                "give slices only to pods that keep to their memory",
            )),
            _ => None,
        }
    }
}
