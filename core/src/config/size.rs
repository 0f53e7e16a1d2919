//! The `slices` section: the sizes that a cluster offers.

use std::fmt;

use serde::Deserialize;

use crate::problem::{Code, Problem};
use crate::text::quoted;
use crate::{quantity, resource};

/// Percentages are kept in hundredths, so that an eighth is exact.
pub(super) const WHOLE: u32 = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size {
    // Sizes sort by these fields in this order, so the smallest memory comes first.
    pub memory: MemoryAmount,
    /// Percent of the compute, from 1.
    pub cores: u8,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[cfg_attr(test, schemars(extend("pattern" = "^[0-9.]+ ?(%|[KMGT]iB?)$")))]
pub enum MemoryAmount {
    /// Hundredths of a percent, so 1250 is an eighth.
    Part(u32),
    Mib(u32),
}

impl Size {
    /// Fails if slices of these sizes need more memory than the device has.
    pub fn check_fit(
        sizes: &[Self],
        device_mib: u64,
        device: &impl fmt::Display,
    ) -> Result<(), Problem> {
        let total: u64 = sizes.iter().map(|size| size.memory.mib_of(device_mib)).sum();
        if total > device_mib {
            let cause = format!("the slices take {total} MiB, and {device} has {device_mib}");
            return Err(Problem::new(Code::InvalidRule, cause, "remove or shrink one"));
        }
        Ok(())
    }
}

impl MemoryAmount {
    /// Rounds down, so that the slices of a device never add up to more than it has.
    pub fn mib_of(self, device_mib: u64) -> u64 {
        match self {
            Self::Part(part) => device_mib.saturating_mul(part.into()) / u64::from(WHOLE),
            Self::Mib(mib) => mib.into(),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} memory, {}% cores)", self.name, self.memory, self.cores)
    }
}

impl fmt::Display for MemoryAmount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Part(part) => write!(f, "{}%", f64::from(*part) / 100.0),
            Self::Mib(mib) => write!(f, "{mib} MiB"),
        }
    }
}

impl TryFrom<String> for MemoryAmount {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let compact = text.replace(' ', "");
        let memory = match compact.strip_suffix('%') {
            Some(percent) => quantity::parse(percent)
                .map(|percent| (percent * 100.0).round())
                .filter(|part| (1.0..=WHOLE.into()).contains(part))
                .map(|part| Self::Part(part as u32)),
            // We refuse decimal units, because someone who writes 4G here most likely means 4Gi.
            None => Some(compact.trim_end_matches('B'))
                .filter(|it| it.ends_with('i'))
                .and_then(quantity::parse)
                .map(|bytes| bytes / f64::from(1 << 20))
                .filter(|mib| (1.0..=u32::MAX.into()).contains(mib))
                .map(|mib| Self::Mib(mib as u32)),
        };
        memory.ok_or_else(|| {
            format!("{} is no amount of memory; write up to 100%, or 512Mi or 4Gi", quoted(&text))
        })
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct WrittenSize {
    /// A part such as 12.5%, or an amount such as 4Gi.
    memory: MemoryAmount,
    /// A whole 1% to 100%.
    cores: Option<Cores>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(extend("pattern" = "^[0-9]+ ?%$")))]
struct Cores(u8);

impl TryFrom<String> for Cores {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let percent = text.trim().strip_suffix('%').and_then(|it| it.trim().parse().ok());
        percent.filter(|percent| (1..=100).contains(percent)).map(Self).ok_or_else(|| {
            format!("{} is no share of the cores; write a whole 1% to 100%", quoted(&text))
        })
    }
}

impl WrittenSize {
    pub(super) fn named(self, name: &str) -> Result<Size, String> {
        if name == "units" || name.starts_with("memory-") || name.starts_with("cores-") {
            return Err(format!("{} is reserved for requests; rename the size", quoted(name)));
        }
        if !resource::is_name_part(name) || name.len() > 52 {
            let rule = "up to 52 letters, digits, `-`, `_` and `.`";
            return Err(format!("{} cannot name a size; use {rule}", quoted(name)));
        }
        let cores = match (self.cores, self.memory) {
            (Some(Cores(cores)), _) => cores,
            (None, MemoryAmount::Part(part)) => (part / 100).max(1) as u8,
            (None, MemoryAmount::Mib(_)) => {
                return Err(format!("{name} needs `cores`, such as 10%"));
            }
        };
        Ok(Size { memory: self.memory, cores, name: name.to_owned() })
    }
}
