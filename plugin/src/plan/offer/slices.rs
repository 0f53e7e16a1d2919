//! Cuts a device into soft slices.

use std::collections::BTreeSet;

use shardgate_core::config::{Enforcer, Rule, Size, Slicing};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::{HAMI_LIBRARY, Slicer, VCANN_LIBRARY, Vendor};
use shardgate_core::{resource, shard};

use super::partitions;
use crate::model::Obstacle::{Mistake, Withheld};
use crate::model::{Device, Enforcement, Obstacle, Quota, Shard, ShardKind, Vnpu};

pub(super) fn cut(
    libraries: &BTreeSet<String>,
    device: &Device,
    rule: &Rule,
    sizes: &[Size],
    enforcer: &Enforcer,
) -> Result<Vec<Shard>, Obstacle> {
    let device_mib = memory_mib(device)?;
    Size::check_fit(sizes, device_mib, device).map_err(Mistake)?;
    let mut next_unit = 0;
    let usable_mib = device.usable_mib().unwrap_or(device_mib);
    let wanted_mib: u64 = sizes.iter().map(|size| size.memory.mib_of(usable_mib)).sum();
    let shard = |(number, size): (u16, &Size)| {
        let mut memory_mib = size.memory.mib_of(usable_mib);
        // Sizes in MiB may add up to the device's total. They then share what the driver reserves.
        if wanted_mib > usable_mib {
            memory_mib = memory_mib.saturating_mul(usable_mib) / wanted_mib;
        }
        // To an enforcer, a limit of zero is no limit.
        if memory_mib == 0 {
            let cause = format!("{} is less than 1 MiB of {device}", size.name);
            return Err(Obstacle::mistake(cause, "enlarge it"));
        }
        let is_all = device.is_taken_whole_by(memory_mib, size.cores);
        let enforcement = match (device.vendor.profile().slicer, device.cores) {
            (Some(Slicer::Vcann), _) if is_all => Enforcement::WholeNpu,
            (Some(Slicer::CuMask), Some(units)) => mask(device, size, units, &mut next_unit)?,
            _ => enforcement(libraries, device, enforcer, number - 1)?,
        };
        let quota = Quota { memory_mib, cores: size.cores, enforcement };
        // What the driver reserves differs between its versions, and must not retire the slice.
        let nominal = Quota { memory_mib: size.memory.mib_of(device_mib), ..quota.clone() };
        let id = shard::cut_id(&device.name(), number, &nominal.description());
        let resource = resource::sliced(device.vendor.profile().base, &size.name);
        Ok(Shard::new(id, resource, ShardKind::Slice(quota), rule.policy))
    };
    (1..).zip(sizes).map(shard).collect()
}

/// Placeholder shards for the slices that Volcano sizes when it schedules a pod.
pub(super) fn scheduled(
    libraries: &BTreeSet<String>,
    device: &Device,
    rule: &Rule,
    count: u16,
    slicing: Slicing,
    enforcer: &Enforcer,
) -> Result<Vec<Shard>, Obstacle> {
    if device.vendor != Vendor::Ascend {
        return Err(Obstacle::mistake(
            format!("{device} cannot be scheduled"),
            "add `vendor: ascend` to the rule's `match`",
        ));
    }
    memory_mib(device)?;
    let (library, policy) = match slicing {
        Slicing::Soft => (library(libraries, enforcer, VCANN_LIBRARY)?, rule.policy),
        Slicing::Hard => (None, partitions::by_runtime(rule.policy)?),
    };
    let shard = |number| {
        let kind = ShardKind::Scheduled(Vnpu { slicing, library: library.clone() });
        Shard::new(shard::id(&device.name(), number), resource::VNPU_NUMBER.into(), kind, policy)
    };
    Ok((1..=count).map(shard).collect())
}

/// The quota of all of a device, if claims can take parts of it.
pub(super) fn whole_quota(
    libraries: &BTreeSet<String>,
    device: &Device,
    enforcer: &Enforcer,
) -> Option<Quota> {
    let enforcement = enforcement(libraries, device, enforcer, 0).ok()?;
    Some(Quota { memory_mib: device.memory_mib?, cores: 100, enforcement })
}

/// What enforces a slice of this device. A mask of compute units covers all of them.
fn enforcement(
    libraries: &BTreeSet<String>,
    device: &Device,
    enforcer: &Enforcer,
    virtual_id: u16,
) -> Result<Enforcement, Obstacle> {
    match (device.vendor.profile().slicer, device.cores) {
        (Some(Slicer::HamiCore), _) => {
            Ok(Enforcement::Hami { library: library(libraries, enforcer, HAMI_LIBRARY)? })
        }
        (Some(Slicer::Vcann), _) => Ok(match library(libraries, enforcer, VCANN_LIBRARY)? {
            Some(library) => Enforcement::Vcann { library, virtual_id, policy: enforcer.policy },
            None => Enforcement::None,
        }),
        (Some(Slicer::CuMask), Some(units @ 1..)) => {
            Ok(Enforcement::CuMask { first: 0, last: units - 1 })
        }
        (Some(Slicer::CuMask), _) => unenforced(enforcer, "its number of compute units is unknown"),
        (None, _) => unenforced(enforcer, "no enforcer is known for this vendor"),
    }
}

fn memory_mib(device: &Device) -> Result<u64, Obstacle> {
    device
        .memory_mib
        .ok_or(Withheld(Problem::usual(Code::MemoryUnknown, "its memory size is unknown")))
}

/// The path of the enforcer's library, or `None` if the host lacks it and the rule allows that.
fn library(
    libraries: &BTreeSet<String>,
    enforcer: &Enforcer,
    usual: &str,
) -> Result<Option<String>, Obstacle> {
    let path = enforcer.library.as_deref().unwrap_or(usual);
    if libraries.contains(path) {
        return Ok(Some(path.to_owned()));
    }
    unenforced(enforcer, &format!("the host has no {path} to enforce its slices")).map(|_| None)
}

fn unenforced(enforcer: &Enforcer, why: &str) -> Result<Enforcement, Obstacle> {
    if enforcer.required {
        let remedy = "install the enforcer, or set `enforcer: {required: false}` to offer them \
                      as accounting only";
        return Err(Withheld(Problem::new(Code::EnforcerMissing, why, remedy)));
    }
    Ok(Enforcement::None)
}

/// How many of a device's compute units a percentage is, and the fewest that a mask may have.
///
/// ROCm treats an invalid mask as the whole device, so units come in the pairs that RDNA needs,
/// with enough for each die or shader engine.
pub(crate) fn compute_units(units: u32, percent: u8) -> (u32, u32) {
    ((u64::from(units) * u64::from(percent) / 200 * 2) as u32, if units > 128 { 8 } else { 6 })
}

/// Takes a slice's compute units, starting at `next`.
fn mask(device: &Device, size: &Size, units: u32, next: &mut u32) -> Result<Enforcement, Obstacle> {
    let (count, fewest) = compute_units(units, size.cores);
    if count < fewest {
        let name = &size.name;
        let percent = (fewest * 100).div_ceil(units.max(1));
        return Err(Obstacle::mistake(
            format!("{name} is too few compute units of {device}"),
            format!("give it at least {percent}% cores"),
        ));
    }
    *next += count;
    Ok(Enforcement::CuMask { first: *next - count, last: *next - 1 })
}
