//! The limits of one slice, and what enforces them.

use serde::{Deserialize, Serialize};
use shardgate_core::config::Scheduling;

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
    pub(crate) fn caveat(&self) -> Option<&'static str> {
        match self.enforcement {
            Enforcement::None | Enforcement::Hami { library: None } => {
                Some("slices are accounting only; nothing enforces them")
            }
            Enforcement::CuMask { .. } => {
                Some("a slice's compute is enforced, and its memory is not")
            }
            _ => None,
        }
    }
}
