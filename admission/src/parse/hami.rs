//! Reads HAMi's way of asking for a part of a device, such as `nvidia.com/gpumem: 3000`.

use std::collections::BTreeSet;

use shardgate_core::config::Dialect;
use shardgate_core::hami::{HamiNames, PRIORITY, UNSLICED};
use shardgate_core::problem::Problem;
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use super::{ContainerRequests, Unread, change_of_resources};
use crate::claim::Pick;
use crate::context::Context;
use crate::corrections::Remarks;
use crate::denial::Flaw;
use crate::request::{Amounts, AsWritten, Demand, DeviceRequest};

/// Returns the picks of the names that stand for one chip, such as `huawei.com/Ascend910B3`.
pub(super) fn read<'a>(
    context: &Context<'a>,
    unread: &mut Unread<'a>,
    parsed: &mut ContainerRequests<'a>,
    remarks: &mut Remarks,
) -> Result<Vec<Pick>, Flaw> {
    let mut chips = Vec::new();
    if context.is_for_hami_scheduler() {
        return Ok(chips);
    }
    for names in BTreeSet::from_iter(unread.requested().into_iter().filter_map(HamiNames::with)) {
        let is_read = match names.amounts().find(|name| unread.asks_for(name)) {
            Some(_) if is_on(context) => read_amounts(&names, unread, parsed)?,
            None if is_on(context) => read_count(context, &names, unread, parsed)?,
            Some(amount) => {
                let name = quoted(&parsed.container.name);
                let base = names.vendor.profile().base;
                remarks.warn_of_shortage(Problem::new(
                    (),
                    format!("container {name} asks for HAMi's {amount}, which no node offers"),
                    format!(
                        "ask for {base}.sliced, or an administrator can set \
                         `admission.dialects: [hami]`"
                    ),
                ));
                false
            }
            None => false,
        };
        if is_read && let Some(chip) = &names.chip {
            chips.push(Pick::chip(names.vendor, &names.count, chip));
        }
    }
    if is_on(context) {
        note_unsupported(unread, parsed, remarks);
    }
    Ok(chips)
}

/// All of HAMi's names for each device of which one of `requested` states an amount.
pub(super) fn names_with_amounts<'n>(
    context: &Context<'_>,
    requested: impl Iterator<Item = &'n str>,
) -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    if is_on(context) {
        let of_amount = |name| HamiNames::with(name).filter(|names| names.count != name);
        for names in requested.filter_map(of_amount) {
            all.extend(names.amounts().chain([&names.count]).cloned());
        }
    }
    all
}

/// A manifest that names HAMi's scheduler waits for ever once HAMi is gone.
pub(super) fn check_scheduler(context: &Context<'_>, remarks: &mut Remarks) {
    if context.is_for_hami_scheduler() && context.nodes().is_some_and(|nodes| !nodes.has_hami) {
        let name = quoted(context.pod.spec.scheduler_name.as_deref().unwrap_or_default());
        let cause = format!("the pod is for the scheduler {name}, and no node runs HAMi");
        remarks.warn_of_shortage(Problem::new((), cause, "remove `schedulerName`"));
    }
}

pub(super) fn is_on(context: &Context<'_>) -> bool {
    context.config.admission.speaks(Dialect::Hami) && !context.is_for_hami_scheduler()
}

/// Returns whether the names ask for any device.
fn read_amounts<'a>(
    names: &HamiNames,
    unread: &mut Unread<'a>,
    parsed: &mut ContainerRequests<'a>,
) -> Result<bool, Flaw> {
    // Charts set the count to 0 to turn their GPU off, and leave the amounts.
    if unread.count_of(&names.count) == Some(0) {
        names.amounts().for_each(|name| _ = unread.take(name));
        parsed.translated("dropped HAMi's amounts for 0 devices");
        return Ok(false);
    }
    let mut as_written = AsWritten::new();
    // To HAMi, 0 means that the amount is not given.
    let mut take = |name: &String| {
        let stated = unread.take(name).filter(|stated| stated.count > 0)?;
        as_written.extend(&stated.as_written);
        Some(stated)
    };
    let count = take(&names.count).map_or(1, |stated| stated.count);
    let cores = take(&names.cores).map(|stated| stated.count.min(100) as u32);
    let percent = names.percent.as_ref().and_then(&mut take);
    // MiB beat a percentage, and cores alone come with all of the memory.
    let memory = match (take(&names.memory), percent) {
        (Some(units), _) => units.memory(names.mib_per_unit)?,
        (None, Some(percent)) => percent.part_of_memory()?,
        (None, None) => Amounts::ALL_MEMORY,
    };
    let demand = if memory == Amounts::ALL_MEMORY && cores.is_none_or(|cores| cores == 100) {
        parsed.translated("read HAMi's names as whole devices");
        Demand::Whole { count }
    } else {
        parsed.translated("read HAMi's names as a slice");
        Demand::Slice { count, amounts: Amounts { memory, cores } }
    };
    parsed.add(DeviceRequest::new(names.vendor, demand, as_written))?;
    Ok(true)
}

/// A count alone means whatever the vendor's plain name means in this namespace. Returns whether
/// it was renamed to that.
fn read_count<'a>(
    context: &Context<'a>,
    names: &HamiNames,
    unread: &mut Unread<'a>,
    parsed: &mut ContainerRequests<'a>,
) -> Result<bool, Flaw> {
    let base = names.vendor.profile().base;
    let plain = context.rules.rewrite.get(base).map_or(base, String::as_str);
    // Huawei's own plugin has some of these names.
    if [base, plain].contains(&&*names.count) || context.is_allocatable(&names.count) {
        return Ok(false);
    }
    let mut requested = unread.requested().into_iter();
    if let Some(other) = requested.find(|name| Vendor::of_resource(name) == Some(names.vendor)) {
        let cause = format!("asks for {} and by HAMi's names too", quoted(other));
        return Err(Flaw::new(cause, "keep one of the two"));
    }
    unread.rename(&names.count, plain);
    parsed.translated(format!("read HAMi's {} as {plain}", names.count));
    Ok(true)
}

fn note_unsupported(
    unread: &mut Unread<'_>,
    parsed: &mut ContainerRequests<'_>,
    remarks: &mut Remarks,
) {
    let name = quoted(&parsed.container.name);
    let why = "only HAMi's monitor acts on it";
    match unread.take(PRIORITY).map(|priority| priority.count) {
        None => {}
        Some(0) => remarks.warn(format!("{PRIORITY} of container {name} is ignored: {why}")),
        Some(_) => {
            let reason = format!("removed {PRIORITY} from container {name}: {why}");
            parsed.translations.push(change_of_resources(parsed.container, reason).overruling());
        }
    }
    for (vendor, count, amounts) in UNSLICED {
        let Some(asked) = [count].into_iter().chain(amounts).find(|it| unread.asks_for(it)) else {
            continue;
        };
        let base = vendor.profile().base;
        remarks.warn_of_shortage(Problem::new(
            (),
            format!("container {name} asks for HAMi's {asked}, but Shardgate cannot slice {vendor} devices"),
            format!("ask for {base} or {base}.shared"),
        ));
    }
}
