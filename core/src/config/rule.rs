//! One entry of `devices`: how the devices that it matches are offered.

use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};
use serde_saphyr::Spanned;

use super::Matcher;
use crate::text::FileError;
use crate::vendor::Vendor;
use crate::yaml::error_at;
use crate::{keywords, resource};

const DEFAULT_SHARDS: NonZeroU16 = NonZeroU16::new(10).unwrap();
const MAX_SHARDS: u16 = 1000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// Where the rule starts in its file; 0 for the built-in one.
    pub line: u64,
    pub matcher: Matcher,
    pub mode: Mode,
    /// Replaces the usual name of the whole or pooled resource.
    pub resource: Option<String>,
    pub policy: Policy,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Mode {
    Whole,
    Shared { shards: NonZeroU16, naming: Naming },
    Hidden,
}

/// How the IDs of a device are chosen and handed over.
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
    /// An [`Allocation`] once `auto` has been decided.
    pub enum Handover {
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
    /// What to do when a container is handed two shards of one device.
    #[derive(Default)]
    pub enum SameDevice {
        #[default]
        Allow = "allow",
        Refuse = "refuse",
    }
}

keywords! {
    enum ModeName {
        Whole = "whole",
        Shared = "shared",
        Hidden = "hidden",
    }
}

impl Mode {
    pub fn name(&self) -> &'static str {
        let name = match self {
            Self::Whole => ModeName::Whole,
            Self::Shared { .. } => ModeName::Shared,
            Self::Hidden => ModeName::Hidden,
        };
        name.as_str()
    }
}

impl Default for Mode {
    fn default() -> Self {
        Self::Shared { shards: DEFAULT_SHARDS, naming: Naming::default() }
    }
}

impl Allocation {
    /// The handover that was asked for by name; absent for `auto`.
    pub fn explicit(self) -> Option<Handover> {
        match self {
            Self::Auto => None,
            Self::Env => Some(Handover::Env),
            Self::Cdi => Some(Handover::Cdi),
            Self::Opaque => Some(Handover::Opaque),
        }
    }
}

impl Rule {
    pub(super) fn new(written: Spanned<Written>) -> Result<Self, FileError> {
        let line = written.referenced.line();
        let written = written.value;
        let name = written.mode.unwrap_or(ModeName::Shared);
        written.reject_keys_foreign_to(name)?;
        let mode = match name {
            ModeName::Whole => Mode::Whole,
            ModeName::Shared => written.shared()?,
            ModeName::Hidden => Mode::Hidden,
        };
        let resource = written.resource(&mode)?;
        let policy = Policy {
            allocation: or_default(&written.allocation),
            placement: or_default(&written.placement),
            same_device: or_default(&written.same_device),
        };
        Ok(Self { line, matcher: written.matcher, mode, resource, policy })
    }
}

/// A rule as it stands in the file, where the keys of all modes are side by side.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Written {
    #[serde(rename = "match", deserialize_with = "crate::yaml::or_default")]
    matcher: Matcher,
    mode: Option<ModeName>,
    shards: Key<u64>,
    naming: Key<Naming>,
    same_device: Key<SameDevice>,
    resource: Key<String>,
    allocation: Key<Allocation>,
    placement: Key<Placement>,
}

type Key<T> = Option<Spanned<T>>;

impl Written {
    fn reject_keys_foreign_to(&self, mode: ModeName) -> Result<(), FileError> {
        use ModeName::{Shared, Whole};
        let keys: [(&str, Option<u64>, &[ModeName]); 6] = [
            ("shards", line(&self.shards), &[Shared]),
            ("naming", line(&self.naming), &[Shared]),
            ("sameDevice", line(&self.same_device), &[Shared]),
            ("resource", line(&self.resource), &[Whole, Shared]),
            ("allocation", line(&self.allocation), &[Whole, Shared]),
            ("placement", line(&self.placement), &[Whole, Shared]),
        ];
        for (key, line, modes) in keys {
            if let Some(line) = line.filter(|_| !modes.contains(&mode)) {
                let cause = format!("`{key}` means nothing under `mode: {mode}`; remove it");
                return Err(FileError::at(line, cause));
            }
        }
        Ok(())
    }

    fn shared(&self) -> Result<Mode, FileError> {
        let naming = or_default(&self.naming);
        let Some(written) = &self.shards else {
            return Ok(Mode::Shared { shards: DEFAULT_SHARDS, naming });
        };
        let shards = u16::try_from(written.value).ok().filter(|count| *count <= MAX_SHARDS);
        match shards.and_then(NonZeroU16::new) {
            None => Err(error_at(written, format!("`shards` must be from 1 to {MAX_SHARDS}"))),
            Some(NonZeroU16::MIN) if naming == Naming::Both => {
                Err(error_at(written, "`naming: both` splits the shards, so it needs at least 2"))
            }
            Some(shards) => Ok(Mode::Shared { shards, naming }),
        }
    }

    fn resource(&self, mode: &Mode) -> Result<Option<String>, FileError> {
        let Some(written) = &self.resource else { return Ok(None) };
        let name = &written.value;
        resource::validate(name).map_err(|cause| error_at(written, cause))?;
        let cause = match (Vendor::of_resource(name), self.matcher.vendor) {
            _ if matches!(mode, Mode::Shared { naming: Naming::PerDevice, .. }) => {
                "`resource` renames the pool, and `naming: perDevice` has none; remove one".into()
            }
            (owner, Some(vendor)) if owner != Some(vendor) => {
                let base = vendor.profile().base;
                format!("{name} is not in {vendor}'s family; use {base} or {base}.<anything>")
            }
            (None, _) => {
                format!(
                    "{name} is in no vendor's family; use a name like nvidia.com/gpu.<anything>"
                )
            }
            _ => return Ok(Some(name.clone())),
        };
        Err(error_at(written, cause))
    }
}

fn line<T>(key: &Key<T>) -> Option<u64> {
    key.as_ref().map(|it| it.referenced.line())
}

fn or_default<T: Copy + Default>(key: &Key<T>) -> T {
    key.as_ref().map(|it| it.value).unwrap_or_default()
}
