//! A rule as it stands in the file, where the keys of all modes are side by side.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use serde::Deserialize;

use super::matcher::Matcher;
use super::rule::{
    Allocation, DEFAULT_SHARDS, Enforcer, Mode, ModeName, Naming, Placement, Policy, Rule,
    SameDevice, Scheduler, Scheduling, Slicing,
};
use super::size::{MemoryAmount, Size, WHOLE};
use crate::keyword::unknown;
use crate::resource;
use crate::text::FileError;
use crate::vendor::{Partitions, Vendor, templates};
use crate::yaml::Located;

const MAX_SHARDS: u16 = 1000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct WrittenRule {
    #[serde(rename = "match", deserialize_with = "crate::yaml::or_default")]
    matcher: Matcher,
    mode: Option<ModeName>,
    /// How many pods can share a device.
    #[cfg_attr(test, schemars(range(min = 1, max = MAX_SHARDS)))]
    shards: RuleKey<u64>,
    /// Which resources the IDs are offered in.
    naming: RuleKey<Naming>,
    /// Whether a container may get two shards of one device.
    same_device: RuleKey<SameDevice>,
    /// Another name of the vendor's family, such as nvidia.com/gpu.
    resource: RuleKey<String>,
    /// How a device is injected into a container.
    allocation: RuleKey<Allocation>,
    placement: RuleKey<Placement>,
    /// The sizes to cut each device into.
    slices: RuleKey<Vec<Located<String>>>,
    enforcer: RuleKey<EnforcerKeys>,
    /// For `mode: scheduled`.
    scheduler: RuleKey<SchedulerKeys>,
    /// Ascend's vNPU templates.
    partitions: RuleKey<Vec<Located<String>>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct EnforcerKeys {
    /// A host path.
    #[cfg_attr(test, schemars(pattern("^/")))]
    library: Option<String>,
    /// If false, slices are offered without it, as accounting only.
    required: Option<bool>,
    /// Ascend only.
    policy: Option<Scheduling>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct SchedulerKeys {
    name: Option<String>,
    slicing: Option<Slicing>,
}

type RuleKey<T> = Option<Located<T>>;

pub(super) fn rule(
    written: Located<WrittenRule>,
    sizes: &BTreeMap<String, Size>,
) -> Result<Rule, FileError> {
    let (line, written) = (written.line, written.value);
    let names_mode = written.mode.is_some();
    let name = written.mode.unwrap_or(ModeName::Shared);
    written.reject_keys_foreign_to(name)?;
    let mode = match name {
        ModeName::Whole => Mode::Whole,
        ModeName::Shared => {
            Mode::Shared { shards: written.shards()?, naming: or_default(&written.naming) }
        }
        ModeName::Sliced => written.sliced(line, sizes)?,
        ModeName::Partitioned => written.partitioned(line)?,
        ModeName::Scheduled => written.scheduled(line)?,
        ModeName::Dynamic => {
            Mode::Dynamic { holders: written.shards()?, enforcer: written.enforcer()? }
        }
        ModeName::Hidden => Mode::Hidden,
    };
    let resource = written.resource(&mode)?;
    let policy = Policy {
        allocation: or_default(&written.allocation),
        placement: or_default(&written.placement),
        same_device: or_default(&written.same_device),
    };
    Ok(Rule { line, matcher: written.matcher, mode, names_mode, resource, policy })
}

impl WrittenRule {
    fn reject_keys_foreign_to(&self, mode: ModeName) -> Result<(), FileError> {
        use ModeName::{Dynamic, Partitioned, Scheduled, Shared, Sliced, Whole};
        let vendor_naming = or_default(&self.naming) == Naming::Vendor;
        let offering = &[Whole, Shared, Sliced, Partitioned, Scheduled, Dynamic];
        let keys: [(&str, Option<u64>, &[ModeName]); 11] = [
            ("shards", line(&self.shards), &[Shared, Scheduled, Dynamic]),
            ("naming: vendor", line(&self.naming).filter(|_| vendor_naming), &[Partitioned]),
            ("naming", line(&self.naming).filter(|_| !vendor_naming), &[Shared, Partitioned]),
            ("sameDevice", line(&self.same_device), &[Shared]),
            ("resource", line(&self.resource), &[Whole, Shared]),
            ("allocation", line(&self.allocation), offering),
            ("placement", line(&self.placement), &[Whole, Shared, Sliced, Partitioned]),
            ("slices", line(&self.slices), &[Sliced]),
            ("enforcer", line(&self.enforcer), &[Sliced, Scheduled, Dynamic]),
            ("scheduler", line(&self.scheduler), &[Scheduled]),
            ("partitions", line(&self.partitions), &[Partitioned]),
        ];
        for (key, line, modes) in keys {
            if let Some(line) = line.filter(|_| !modes.contains(&mode)) {
                let advice = format!("remove it, or set `mode: {}`", modes[0]);
                let cause = format!("`{key}` means nothing under `mode: {mode}`; {advice}");
                return Err(FileError::at(line, cause));
            }
        }
        Ok(())
    }

    fn shards(&self) -> Result<NonZeroU16, FileError> {
        let Some(written) = &self.shards else { return Ok(DEFAULT_SHARDS) };
        let shards = u16::try_from(written.value).ok().filter(|count| *count <= MAX_SHARDS);
        match shards.and_then(NonZeroU16::new) {
            None => Err(written.error(format!("`shards` must be from 1 to {MAX_SHARDS}"))),
            Some(NonZeroU16::MIN) if or_default(&self.naming) == Naming::Both => {
                Err(written.error("`naming: both` splits the shards, so it needs at least 2"))
            }
            Some(shards) => Ok(shards),
        }
    }

    fn enforcer(&self) -> Result<Enforcer, FileError> {
        let EnforcerKeys { library, required, policy } = or_default(&self.enforcer);
        if let Some(written) = &self.enforcer
            && library.as_deref().is_some_and(|path| !is_plain_path(path))
        {
            let cause = "`library` must be an absolute host path without spaces or colons";
            return Err(written.error(cause));
        }
        let (required, policy) = (required.unwrap_or(true), policy.unwrap_or_default());
        Ok(Enforcer { library, required, policy })
    }

    fn scheduled(&self, line: u64) -> Result<Mode, FileError> {
        let (SchedulerKeys { name, slicing }, enforcer) =
            (or_default(&self.scheduler), self.enforcer()?);
        let scheduler = Scheduler {
            name: name.unwrap_or("volcano".to_owned()),
            slicing: slicing.unwrap_or(Slicing::Soft),
        };
        let cause = if self.matcher.vendor.is_some_and(|vendor| vendor != Vendor::Ascend) {
            "only Ascend can be scheduled; use `mode: sliced`"
        } else if !resource::is_dns_subdomain(&scheduler.name) {
            "the scheduler's `name` takes lower-case letters, digits, `-` and `.`"
        } else if enforcer.policy != Scheduling::default() {
            "each pod chooses its own `policy` in this mode; remove it"
        } else {
            return Ok(Mode::Scheduled { shards: self.shards()?, scheduler, enforcer });
        };
        Err(FileError::at(line, cause))
    }

    fn sliced(&self, line: u64, sizes: &BTreeMap<String, Size>) -> Result<Mode, FileError> {
        let Some(names) = self.slices.as_ref().filter(|names| !names.value.is_empty()) else {
            let cause = "`mode: sliced` needs `slices`, a list of sizes like [half, half]";
            return Err(FileError::at(line, cause));
        };
        let known = Vec::from_iter(sizes.keys().map(String::as_str));
        let (mut slices, mut memory, mut cores) = (Vec::new(), 0, 0);
        for name in &names.value {
            let Some(size) = sizes.get(&name.value) else {
                let hint = "sizes are defined under the top-level `slices`";
                return Err(
                    name.error(format!("{} ({hint})", unknown("size", &name.value, &known)))
                );
            };
            // A size in MiB can only be checked against a real device, which the plugin does.
            if let MemoryAmount::Part(part) = size.memory {
                memory += u64::from(part);
            }
            cores += u64::from(size.cores) * 100;
            slices.push(size.clone());
        }
        for (what, total) in [("memory", memory), ("cores", cores)] {
            if total > u64::from(WHOLE) {
                let taken = format!("{}% of a device's {what}", total as f64 / 100.0);
                return Err(names.error(format!("these slices take {taken}; remove or shrink one")));
            }
        }
        Ok(Mode::Sliced { slices, enforcer: self.enforcer()? })
    }

    fn partitioned(&self, line: u64) -> Result<Mode, FileError> {
        let naming = or_default(&self.naming);
        let listed = self.partitions.iter().flat_map(|list| &list.value);
        let known = templates::names();
        if let Some(name) = listed.clone().find(|name| !known.contains(&name.value.as_str())) {
            let cause = unknown("Ascend template", &name.value, &known);
            return Err(name.error(format!("{cause} (MIG instances are found, and not listed)")));
        }
        let templates = Vec::from_iter(listed.map(|name| name.value.clone()));
        let cause = match self.matcher.vendor.map(|vendor| vendor.profile().partitions) {
            _ if matches!(naming, Naming::PerDevice | Naming::Both) => {
                "partitions take `naming: pooled` or `vendor`"
            }
            _ if naming == Naming::Vendor && !templates.is_empty() => {
                "`naming: vendor` is for MIG instances; remove it"
            }
            Some(None) => "only NVIDIA and Ascend have partitions; use `mode: sliced`",
            Some(Some(Partitions::Templates)) if templates.is_empty() => {
                "Ascend needs `partitions`, a list of templates"
            }
            _ => return Ok(Mode::Partitioned { templates, naming }),
        };
        Err(FileError::at(line, cause))
    }

    fn resource(&self, mode: &Mode) -> Result<Option<String>, FileError> {
        let Some(written) = &self.resource else { return Ok(None) };
        let name = &written.value;
        resource::validate(name).map_err(|cause| written.error(cause))?;
        let cause = match (Vendor::of_resource(name), self.matcher.vendor) {
            _ if matches!(mode, Mode::Shared { naming: Naming::PerDevice, .. }) => {
                "`resource` renames the pool, and `naming: perDevice` has none; remove one".into()
            }
            (owner, Some(vendor)) if owner != Some(vendor) => {
                let base = vendor.profile().base;
                format!("{name} is not in {vendor}'s family; use {base} or {base}.<anything>")
            }
            (None, _) => format!(
                "{name} is in no vendor's family; use a name like nvidia.com/gpu.<anything>"
            ),
            _ => return Ok(Some(name.clone())),
        };
        Err(written.error(cause))
    }
}

/// `ld.so.preload` splits its entries at spaces and colons, so a path may contain neither.
fn is_plain_path(path: &str) -> bool {
    path.starts_with('/')
        && !path.contains(|c: char| c.is_whitespace() || c.is_control() || c == ':')
}

fn line<T>(key: &RuleKey<T>) -> Option<u64> {
    key.as_ref().map(|it| it.line)
}

fn or_default<T: Clone + Default>(key: &RuleKey<T>) -> T {
    key.as_ref().map(|it| it.value.clone()).unwrap_or_default()
}
