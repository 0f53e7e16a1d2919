//! Reads HAMi's way of asking for a part of a device, such as `nvidia.com/gpumem: 3000`, and
//! restates it in our own names.

use std::collections::BTreeSet;

use serde_json::json;
use shardgate_core::config::Dialect;
use shardgate_core::hami::{HamiNames, UNSLICED};
use shardgate_core::resource;
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use crate::admission::{
    CORES, ContainerDraft, Context, Denial, Draft, Edits, Listed, MIB, PERCENT, Pick,
};
use crate::pod::amount;

const PICKS: [(&str, Listed, bool); 4] = [
    ("nvidia.com/use-gputype", Listed::Models, true),
    ("nvidia.com/nouse-gputype", Listed::Models, false),
    ("nvidia.com/use-gpuuuid", Listed::Uuids, true),
    ("nvidia.com/nouse-gpuuuid", Listed::Uuids, false),
];
/// The annotations that we ignore, each with the value that we behave as anyway, and advice.
const IGNORED: [(&str, &str, &str); 3] = [
    ("nvidia.com/numa-bind", "false", "devices are chosen without regard to NUMA nodes"),
    ("hami.io/node-scheduler-policy", "spread", "use pod affinity to keep pods together"),
    (
        "hami.io/gpu-scheduler-policy",
        "binpack",
        "ask for 100 nvidia.com/gpucores to be alone on a device",
    ),
];
const VGPU_MODE: &str = "nvidia.com/vgpu-mode";
const PRIORITY: &str = "nvidia.com/priority";

pub(super) fn translate(context: &Context<'_>, draft: &mut Draft<'_>) -> Result<(), Denial> {
    if context.is_for_hami_scheduler() {
        return Ok(());
    }
    if !context.config.admission.speaks(Dialect::Hami) {
        warn_that_it_is_off(context, draft);
        return Ok(());
    }
    for container in &mut draft.containers {
        for names in BTreeSet::from_iter(container.names().filter_map(HamiNames::with)) {
            // Huawei's own plugin has some of these names.
            let is_listed = context.nodes().is_some_and(|it| it.allocatable.contains(&names.count));
            let is_ours = names.count == names.vendor.profile().base;
            if amount_in(&names, container).is_some() || !is_ours && !is_listed {
                restate(&names, container, &mut draft.edits)?;
            }
        }
        drop_unsupported(container, &mut draft.edits);
    }
    read_annotations(context, draft)
}

fn amount_in<'a>(names: &'a HamiNames, container: &ContainerDraft<'_>) -> Option<&'a String> {
    names.amounts().find(|name| container.asks_for(name))
}

fn restate(
    names: &HamiNames,
    container: &mut ContainerDraft<'_>,
    edits: &mut Edits,
) -> Result<(), Denial> {
    let (base, name) = (names.vendor.profile().base, &container.original.name);
    let other = container.names_of(names.vendor).find(|other| *other != names.count);
    if let Some(other) = other.or((base != names.count && container.asks_for(base)).then_some(base))
    {
        let problem =
            format!("asks for {} and by HAMi's names too; keep one of the two", quoted(other));
        return Err(Denial::request(name, problem));
    }
    // Charts set the count to 0 to turn their GPU off, and leave the amounts.
    if container.resources.contains_key(&names.count) && !container.asks_for(&names.count) {
        names.amounts().for_each(|name| _ = container.resources.remove(name));
        edits.record(container.place.field(&["resources"]), "dropped HAMi's amounts for 0 devices");
        return Ok(());
    }
    // To HAMi, 0 means that the amount is not given.
    let mut take = |key: &String| match container.resources.remove(key).map(|it| amount(&it)) {
        Some(None) => {
            Err(Denial::request(name, format!("needs a whole number for {}", quoted(key))))
        }
        number => Ok(number.flatten().filter(|number| *number != 0.0)),
    };
    let count = take(&names.count)?.unwrap_or(1.0);
    let mib = take(&names.memory)?.map(|units| units * f64::from(names.mib_per_unit));
    let percent = names.percent.as_ref().map(&mut take).transpose()?.flatten();
    let cores = take(&names.cores)?.map(|cores| cores.min(100.0));
    // MiB beat a percentage, and cores alone come with all of the memory.
    let percent = mib.is_none().then(|| percent.unwrap_or(100.0));

    let is_whole = percent == Some(100.0) && cores.is_none_or(|cores| cores == 100.0);
    let mut restated =
        vec![(if is_whole { base.to_owned() } else { format!("{base}.sliced") }, count)];
    for (key, number) in [(MIB, mib), (PERCENT, percent), (CORES, cores)] {
        restated.extend(
            number.filter(|_| !is_whole).map(|number| (resource::sliced(base, key), number)),
        );
    }
    container.resources.extend(restated.into_iter().map(|(key, it)| (key, json!(it.to_string()))));
    let chip = names.chip.iter().map(|chip| (Some(names.vendor), Pick::chip(&names.count, chip)));
    container.picks.extend(chip);
    let what = if is_whole { "whole devices" } else { "a slice" };
    edits.record(container.place.field(&["resources"]), format!("read HAMi's names as {what}"));
    Ok(())
}

fn drop_unsupported(container: &mut ContainerDraft<'_>, edits: &mut Edits) {
    let name = quoted(&container.original.name);
    if container.resources.remove(PRIORITY).is_some() {
        let reason =
            format!("removed {PRIORITY} from container {name}: only HAMi's monitor acts on it");
        edits.announce(container.place.field(&["resources"]), reason);
    }
    for (vendor, count, _) in UNSLICED.iter().filter(|(_, count, _)| container.asks_for(count)) {
        let base = vendor.profile().base;
        edits.warn(format!(
            "container {name} asks for HAMi's {count}, but Shardgate cannot slice {vendor} devices, \
             so the pod may stay Pending; ask for {base} or {base}.shared"
        ));
    }
}

fn read_annotations(context: &Context<'_>, draft: &mut Draft<'_>) -> Result<(), Denial> {
    let pod = context.pod;
    for annotation in PICKS {
        let pick = Pick::from_annotation(pod, annotation)?;
        draft.picks.extend(pick.map(|pick| (Some(Vendor::Nvidia), pick)));
    }
    for (key, usual, advice) in IGNORED {
        if pod.annotation(key).is_some_and(|value| !value.trim().eq_ignore_ascii_case(usual)) {
            draft.edits.warn(format!("the annotation {key} is ignored; {advice}"));
        }
    }
    let problem = match pod.annotation(VGPU_MODE).map(str::trim) {
        None | Some("" | "hami-core") => return Ok(()),
        Some("mig") => {
            "Shardgate makes no MIG instances on demand; ask for one that exists, such as \
                        nvidia.com/mig-1g.10gb, or remove the annotation to get a slice"
        }
        Some(_) => "slices are enforced by HAMi-core alone; remove it, or write hami-core",
    };
    Err(Denial::Selection { annotation: VGPU_MODE, problem: problem.to_owned() })
}

fn warn_that_it_is_off(context: &Context<'_>, draft: &mut Draft<'_>) {
    for container in &draft.containers {
        for names in BTreeSet::from_iter(container.names().filter_map(HamiNames::with)) {
            if let Some(name) = amount_in(&names, container) {
                draft.edits.warn(format!(
                    "container {} asks for HAMi's {name}, which no node offers, so the pod will stay \
                     Pending; ask for {}.sliced, or an administrator can set `admission.dialects: [hami]`",
                    quoted(&container.original.name),
                    names.vendor.profile().base
                ));
            }
        }
    }
    for (key, ..) in PICKS.iter().filter(|(key, ..)| context.pod.annotation(key).is_some()) {
        draft.edits.warn(format!(
            "the annotation {key} is ignored; HAMi's dialect is off in `admission.dialects`"
        ));
    }
}
