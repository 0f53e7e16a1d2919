//! Reads our own names: a vendor's plain one, and those that start with it.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_core::resource::{self, Kind};
use shardgate_core::vendor::Vendor;

use super::{ContainerRequests, Unread};
use crate::context::Context;
use crate::denial::Flaw;
use crate::offered::OfferedShards;
use crate::request::{
    Amounts, AsWritten, CORES_PERCENT, Demand, DeviceRequest, MEMORY_MIB, MEMORY_PERCENT, Resource,
};

pub(super) fn read<'a>(
    context: &Context<'a>,
    unread: &mut Unread<'a>,
    parsed: &mut ContainerRequests<'a>,
) -> Result<(), Flaw> {
    let mut by_vendor = BTreeMap::<Vendor, Vec<Resource<'a>>>::new();
    for name in unread.requested() {
        let resource = context.resource(name, unread.count_of(name).unwrap_or(0));
        match resource.vendor {
            Some(vendor) => by_vendor.entry(vendor).or_default().push(resource),
            None => {
                unread.take(name);
                parsed.foreign.push(resource);
            }
        }
    }
    for (vendor, resources) in by_vendor {
        let offered = OfferedShards::of(context, vendor);
        let request = read_vendor(context, vendor, offered.is_some(), resources, unread, parsed);
        let request = request.map_err(|flaw| match offered {
            Some(offered) if !context.can_claim(vendor) => offered.listed_in(flaw),
            _ => flaw,
        })?;
        parsed.add(request)?;
    }
    Ok(())
}

fn read_vendor<'a>(
    context: &Context<'a>,
    vendor: Vendor,
    is_divided: bool,
    mut resources: Vec<Resource<'a>>,
    unread: &mut Unread<'a>,
    parsed: &mut ContainerRequests<'a>,
) -> Result<DeviceRequest<'a>, Flaw> {
    let base = vendor.profile().base;
    let states_amounts =
        resources.iter().all(|it| matches!(it.kind, Some(Kind::AnySlice | Kind::Need(_))));
    let amounts = if states_amounts && (is_divided || context.can_claim(vendor)) {
        Some(read_amounts(base, unread)?)
    } else {
        None
    };
    let stated = resources.iter().filter_map(|resource| unread.take(&resource.name));
    let as_written = AsWritten::from_iter(stated.flat_map(|stated| stated.as_written));
    let demand = match (&resources[..], amounts) {
        (_, Some(slice)) => slice,
        ([only], _) if only.name == base && only.kind == Some(Kind::Whole) => {
            Demand::Whole { count: only.count }
        }
        _ => {
            if is_divided {
                check_combination(base, &resources)?;
                drop_descriptions(&mut resources, parsed);
            }
            Demand::Named(resources)
        }
    };
    Ok(DeviceRequest::new(vendor, demand, as_written))
}

fn read_amounts<'a>(base: &str, unread: &Unread<'a>) -> Result<Demand<'a>, Flaw> {
    let stated = |key| unread.get(&resource::sliced(base, key));
    let cores = stated(CORES_PERCENT).map(|cores| cores.percent()).transpose()?;
    let count = unread.count_of(&format!("{base}.sliced")).unwrap_or(0);
    let memory = match (stated(MEMORY_PERCENT), stated(MEMORY_MIB)) {
        (Some(percent), None) if count > 0 => percent.part_of_memory()?,
        (None, Some(mib)) if count > 0 => mib.memory(1)?,
        _ => return Err(no_size(base)),
    };
    Ok(Demand::Slice { count, amounts: Amounts { memory, cores } })
}

fn no_size(base: &str) -> Flaw {
    let amounts = format!("either .sliced.{MEMORY_PERCENT} or .sliced.{MEMORY_MIB}");
    Flaw::new("must name a size or its amounts", format!("give {base}.sliced: 1 and {amounts}"))
}

/// A container may use one mode of a vendor's devices, and only one slice or partition.
fn check_combination(base: &str, resources: &[Resource<'_>]) -> Result<(), Flaw> {
    let kinds = || resources.iter().filter_map(|resource| resource.kind);
    let modes = BTreeSet::from_iter(kinds().map(Kind::mode));
    if modes.len() > 1 {
        let modes = Vec::from_iter(modes.iter().map(|mode| mode.as_str())).join(" and ");
        return Err(Flaw::new(format!("mixes {modes} devices of one vendor"), "keep one kind"));
    }
    let specific = resources.iter().filter(|resource| resource.is_specific()).count();
    let states_amounts = kinds().any(|kind| matches!(kind, Kind::Need(key) if key != "units"));
    let has_wrong_count = resources.iter().any(|resource| match resource.kind {
        None | Some(Kind::Whole | Kind::Shared | Kind::Need(_) | Kind::AnyPartition("units")) => {
            false
        }
        Some(_) => resource.count != 1,
    });
    // NVIDIA's own names for MIG, such as `nvidia.com/mig-1g.10gb`, have always allowed any number.
    let uses_our_names = resources.iter().any(|resource| resource.name.starts_with(base));
    if uses_our_names && (has_wrong_count || specific + usize::from(states_amounts) > 1) {
        return Err(Flaw::several_shards());
    }
    match kinds().next() {
        _ if specific > 0 => Ok(()),
        Some(Kind::AnyPartition(_)) => {
            Err(Flaw::new("asks for a partition and names no profile", "add one"))
        }
        Some(Kind::AnySlice | Kind::Need(_)) => Err(no_size(base)),
        _ => Ok(()),
    }
}

/// No node offers the keys that only describe a size or profile, so the pod could not run with them.
fn drop_descriptions(resources: &mut Vec<Resource<'_>>, parsed: &mut ContainerRequests<'_>) {
    let before = resources.len();
    resources.retain(|resource| {
        !matches!(resource.kind, Some(Kind::AnySlice | Kind::Need(_) | Kind::AnyPartition(_)))
    });
    if resources.len() < before {
        parsed.translated("dropped keys that no node offers");
    }
}
