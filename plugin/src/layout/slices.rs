//! Cuts a device into soft slices.

use shardgate_core::reason::Code;
use std::collections::BTreeSet;

use shardgate_core::config::{Enforcer, Rule, Size, Slicing};
use shardgate_core::vendor::{Slicer, Vendor};
use shardgate_core::{resource, shard};

use super::partitions;
use crate::model::Obstacle::{Mistake, Withheld};
use crate::model::{
    Device, Enforcement, HAMI_LIBRARY, Obstacle, Quota, Shard, ShardKind, VCANN_LIBRARY, Vnpu,
};

pub(super) fn cut(
    libraries: &BTreeSet<String>,
    device: &Device,
    rule: &Rule,
    sizes: &[Size],
    enforcer: &Enforcer,
) -> Result<Vec<Shard>, Obstacle> {
    let device_mib = memory_mib(device)?;
    let total: u64 = sizes.iter().map(|size| size.memory.mib_of(device_mib)).sum();
    if total > device_mib {
        return Err(Mistake(format!(
            "the slices take {total} MiB, and {device} has {device_mib}; remove or shrink one"
        )));
    }
    let mut enforcers = Enforcers { libraries, device, enforcer, next_unit: 0 };
    let shard = |(number, size): (u16, &Size)| {
        let memory_mib = size.memory.mib_of(device_mib);
        // To an enforcer, a limit of zero is no limit.
        if memory_mib == 0 {
            return Err(Mistake(format!(
                "{} is less than 1 MiB of {device}; enlarge it",
                size.name
            )));
        }
        let is_all = memory_mib == device_mib && size.cores == 100;
        let quota = Quota {
            memory_mib,
            cores: size.cores,
            enforcement: enforcers.enforcement(size, number, is_all)?,
        };
        let id = shard::cut_id(&device.name(), number, &quota.description());
        let resource = resource::sliced(device.vendor.profile().base, &size.name);
        Ok(Shard::new(id, resource, ShardKind::Slice(quota), rule.policy))
    };
    (1..).zip(sizes).map(shard).collect()
}

/// Replicas that stand for the slices which Volcano will cut.
pub(super) fn scheduled(
    libraries: &BTreeSet<String>,
    device: &Device,
    rule: &Rule,
    count: u16,
    slicing: Slicing,
    enforcer: &Enforcer,
) -> Result<Vec<Shard>, Obstacle> {
    if device.vendor != Vendor::Ascend {
        return Err(Mistake(format!(
            "{device} cannot be scheduled; add `vendor: ascend` to the rule's `match`"
        )));
    }
    memory_mib(device)?;
    let (library, policy) = match slicing {
        Slicing::Soft => (
            Enforcers { libraries, device, enforcer, next_unit: 0 }.library(VCANN_LIBRARY)?,
            rule.policy,
        ),
        Slicing::Hard => (None, partitions::by_runtime(rule.policy)?),
    };
    let shard = |number| {
        let kind = ShardKind::Scheduled(Vnpu { slicing, library: library.clone() });
        Shard::new(
            shard::id(&device.name(), number),
            resource::VNPU_NUMBER.to_owned(),
            kind,
            policy,
        )
    };
    Ok((1..=count).map(shard).collect())
}

fn memory_mib(device: &Device) -> Result<u64, Obstacle> {
    device.memory_mib.ok_or(Withheld(Code::MemoryUnknown.with("its memory size is unknown")))
}

/// Picks the enforcement of each slice of one device.
struct Enforcers<'a> {
    libraries: &'a BTreeSet<String>,
    device: &'a Device,
    enforcer: &'a Enforcer,
    /// The first compute unit that no slice has yet.
    next_unit: u32,
}

impl Enforcers<'_> {
    fn enforcement(
        &mut self,
        size: &Size,
        number: u16,
        is_all: bool,
    ) -> Result<Enforcement, Obstacle> {
        Ok(match (self.device.vendor.profile().slicer, self.device.cores) {
            (Some(Slicer::HamiCore), _) => {
                Enforcement::Hami { library: self.library(HAMI_LIBRARY)? }
            }
            (Some(Slicer::Vcann), _) if is_all => Enforcement::WholeNpu,
            (Some(Slicer::Vcann), _) => {
                self.library(VCANN_LIBRARY)?.map_or(Enforcement::None, |library| {
                    Enforcement::Vcann {
                        library,
                        virtual_id: number - 1,
                        policy: self.enforcer.policy,
                    }
                })
            }
            (Some(Slicer::CuMask), Some(units)) => self.mask(size, units)?,
            (Some(Slicer::CuMask), None) => {
                self.unenforced("its number of compute units is unknown")?
            }
            (None, _) => self.unenforced("no enforcer is known for this vendor")?,
        })
    }

    fn library(&self, usual: &str) -> Result<Option<String>, Obstacle> {
        let path = self.enforcer.library.as_deref().unwrap_or(usual);
        if self.libraries.contains(path) {
            return Ok(Some(path.to_owned()));
        }
        self.unenforced(&format!("the host has no {path} to enforce its slices")).map(|_| None)
    }

    fn unenforced(&self, why: &str) -> Result<Enforcement, Obstacle> {
        if self.enforcer.required {
            return Err(Withheld(Code::EnforcerMissing.with(format!(
                "{why}; `enforcer: {{required: false}}` offers them as accounting only"
            ))));
        }
        Ok(Enforcement::None)
    }

    /// ROCm takes an invalid mask for the whole device. So units come in the pairs that RDNA
    /// needs, and never so few that a die or shader engine would be left without one.
    fn mask(&mut self, size: &Size, units: u32) -> Result<Enforcement, Obstacle> {
        let fewest = if units > 128 { 8 } else { 6 };
        let count = (u64::from(units) * u64::from(size.cores) / 200 * 2) as u32;
        if count < fewest {
            let (name, device, percent) =
                (&size.name, self.device, (fewest * 100).div_ceil(units.max(1)));
            return Err(Mistake(format!(
                "{name} is too few compute units of {device}; give it at least {percent}% cores"
            )));
        }
        let first = self.next_unit;
        self.next_unit += count;
        Ok(Enforcement::CuMask { first, last: self.next_unit - 1 })
    }
}
