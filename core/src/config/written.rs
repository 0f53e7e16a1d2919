//! A rule as it stands in the file, where the keys of all modes are side by side.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use serde::Deserialize;

use super::rule::{DEFAULT_SHARDS, ModeName};
use super::size::WHOLE;
use super::{
    Allocation, Enforcer, Matcher, Memory, Mode, Naming, Placement, Policy, Rule, SameDevice,
    Scheduler, Scheduling, Size, Slicing,
};
use crate::keyword::unknown;
use crate::resource;
use crate::text::FileError;
use crate::vendor::{Partitions, Vendor, templates};
use crate::yaml::{Spanned, error_at};

const MAX_SHARDS: u16 = 1000;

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
    slices: Key<Vec<Spanned<String>>>,
    enforcer: Key<EnforcerKeys>,
    scheduler: Key<SchedulerKeys>,
    partitions: Key<Vec<Spanned<String>>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct EnforcerKeys {
    library: Option<String>,
    required: Option<bool>,
    policy: Option<Scheduling>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct SchedulerKeys {
    name: Option<String>,
    slicing: Option<Slicing>,
}

type Key<T> = Option<Spanned<T>>;

pub(super) fn rule(
    written: Spanned<Written>,
    sizes: &BTreeMap<String, Size>,
) -> Result<Rule, FileError> {
    let (line, written) = (written.referenced.line(), written.value);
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
        ModeName::Hidden => Mode::Hidden,
    };
    let resource = written.resource(&mode)?;
    let policy = Policy {
        allocation: or_default(&written.allocation),
        placement: or_default(&written.placement),
        same_device: or_default(&written.same_device),
    };
    Ok(Rule {
        line,
        matcher: written.matcher,
        mode,
        names_mode: written.mode.is_some(),
        resource,
        policy,
    })
}

impl Written {
    fn reject_keys_foreign_to(&self, mode: ModeName) -> Result<(), FileError> {
        use ModeName::{Partitioned, Scheduled, Shared, Sliced, Whole};
        let vendor_naming = or_default(&self.naming) == Naming::Vendor;
        let keys: [(&str, Option<u64>, &[ModeName]); 11] = [
            ("shards", line(&self.shards), &[Shared, Scheduled]),
            ("naming: vendor", line(&self.naming).filter(|_| vendor_naming), &[Partitioned]),
            ("naming", line(&self.naming).filter(|_| !vendor_naming), &[Shared, Partitioned]),
            ("sameDevice", line(&self.same_device), &[Shared]),
            ("resource", line(&self.resource), &[Whole, Shared]),
            (
                "allocation",
                line(&self.allocation),
                &[Whole, Shared, Sliced, Partitioned, Scheduled],
            ),
            ("placement", line(&self.placement), &[Whole, Shared, Sliced, Partitioned]),
            ("slices", line(&self.slices), &[Sliced]),
            ("enforcer", line(&self.enforcer), &[Sliced, Scheduled]),
            ("scheduler", line(&self.scheduler), &[Scheduled]),
            ("partitions", line(&self.partitions), &[Partitioned]),
        ];
        for (key, line, modes) in keys {
            if let Some(line) = line.filter(|_| !modes.contains(&mode)) {
                let cause = format!(
                    "`{key}` means nothing under `mode: {mode}`; remove it, or set `mode: {}`",
                    modes[0]
                );
                return Err(FileError::at(line, cause));
            }
        }
        Ok(())
    }

    fn shards(&self) -> Result<NonZeroU16, FileError> {
        let Some(written) = &self.shards else { return Ok(DEFAULT_SHARDS) };
        let shards = u16::try_from(written.value).ok().filter(|count| *count <= MAX_SHARDS);
        match shards.and_then(NonZeroU16::new) {
            None => Err(error_at(written, format!("`shards` must be from 1 to {MAX_SHARDS}"))),
            Some(NonZeroU16::MIN) if or_default(&self.naming) == Naming::Both => {
                Err(error_at(written, "`naming: both` splits the shards, so it needs at least 2"))
            }
            Some(shards) => Ok(shards),
        }
    }

    fn enforcer(&self) -> Result<Enforcer, FileError> {
        match &self.enforcer {
            Some(written)
                if written.value.library.as_ref().is_some_and(|it| !is_plain_path(it)) =>
            {
                Err(error_at(
                    written,
                    "`library` must be an absolute host path without spaces or colons",
                ))
            }
            written => {
                let EnforcerKeys { library, required, policy } = or_default(written);
                Ok(Enforcer {
                    library,
                    required: required.unwrap_or(true),
                    policy: policy.unwrap_or_default(),
                })
            }
        }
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
        let names =
            self.slices.as_ref().filter(|names| !names.value.is_empty()).ok_or_else(|| {
                FileError::at(
                    line,
                    "`mode: sliced` needs `slices`, a list of sizes like [half, half]",
                )
            })?;
        let size = |name: &Spanned<String>| {
            sizes.get(&name.value).cloned().ok_or_else(|| {
                let cause =
                    unknown("size", &name.value, &Vec::from_iter(sizes.keys().map(String::as_str)));
                error_at(name, format!("{cause} (sizes are defined under the top-level `slices`)"))
            })
        };
        let slices: Vec<Size> = names.value.iter().map(size).collect::<Result<_, _>>()?;
        let part =
            |size: &Size| if let Memory::Part(part) = size.memory { u64::from(part) } else { 0 };
        let memory: u64 = slices.iter().map(part).sum();
        let cores: u64 = slices.iter().map(|size| u64::from(size.cores) * 100).sum();
        if let Some((what, total)) =
            [("memory", memory), ("cores", cores)].into_iter().find(|it| it.1 > WHOLE.into())
        {
            let percent = total as f64 / 100.0;
            return Err(error_at(
                names,
                format!("these slices take {percent}% of a card's {what}; remove or shrink one"),
            ));
        }
        Ok(Mode::Sliced { slices, enforcer: self.enforcer()? })
    }

    fn partitioned(&self, line: u64) -> Result<Mode, FileError> {
        let naming = or_default(&self.naming);
        let listed = self.partitions.iter().flat_map(|list| &list.value);
        let known = templates::names();
        if let Some(name) = listed.clone().find(|name| !known.contains(&name.value.as_str())) {
            let cause = unknown("Ascend template", &name.value, &known);
            return Err(error_at(
                name,
                format!("{cause} (MIG instances are found, and not listed)"),
            ));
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

/// `ld.so.preload` splits at these characters.
fn is_plain_path(path: &str) -> bool {
    path.starts_with('/')
        && !path.contains(|c: char| c.is_whitespace() || c.is_control() || c == ':')
}

fn line<T>(key: &Key<T>) -> Option<u64> {
    key.as_ref().map(|it| it.referenced.line())
}

fn or_default<T: Clone + Default>(key: &Key<T>) -> T {
    key.as_ref().map(|it| it.value.clone()).unwrap_or_default()
}
