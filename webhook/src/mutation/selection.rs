//! Honours the annotations that pick devices by index, such as `nvidia.com/devices: "0,1"`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use shardgate_core::config::DeviceSelection;
use shardgate_core::node::NvidiaNames;
use shardgate_core::resource;
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use crate::admission::{ContainerDraft, Context, Denial, Devices, Draft, Pick, join};
use crate::cluster::{NodeSummary, Nodes};
use crate::pod::Pod;

const ANY_VENDOR: &str = "gpustack.ai/devices";
const PREFERRED: &str = "device.gpustack.ai/accelerator.preferred-index";
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
/// We record the container that we chose, because a later webhook may put another one first.
const PICKED_FOR: &str = "shardgate.dev/selected-container";
const MAX_DEVICES: usize = 256;

pub(super) fn is_asked_for(pod: &Pod) -> bool {
    annotations(pod).next().is_some()
}

/// Turns each annotation into requests, or notes it for [`inject_by_variable`].
pub(super) fn apply(context: &Context<'_>, draft: &mut Draft<'_>) -> Result<(), Denial> {
    let mut seen = BTreeSet::new();
    for (annotation, vendor, value) in annotations(context.pod) {
        let refuse = |problem| Denial::Selection { annotation, problem };
        let devices = parse(value).map_err(refuse)?;
        let vendor = vendor.map_or_else(|| only_vendor(context), Ok).map_err(refuse)?;
        if !seen.insert(vendor) {
            let other = vendor.profile().devices_key;
            return Err(refuse(format!("{other} picks the same vendor's devices; keep one")));
        }
        select(context, draft, annotation, vendor, devices).map_err(refuse)?;
    }
    if let Some(value) = context.pod.annotation(PREFERRED)
        && let Err(problem) = prefer(context, draft, value)
    {
        let outcome = "cannot be honoured, so any devices may be given";
        draft.edits.warn(format!("{PREFERRED} {outcome}: {problem}"));
    }
    Ok(())
}

/// Sets the variables that give a container the devices it picked. The scheduler does not count
/// these devices, which is why only an administrator can turn this on.
pub(super) fn inject_by_variable(
    context: &Context<'_>,
    draft: &mut Draft<'_>,
) -> Result<(), Denial> {
    for container in &mut draft.containers {
        for (vendor, (annotation, devices)) in container.selected.clone() {
            let mut variables = variables(context, container, vendor, &devices)
                .map_err(|problem| Denial::Selection { annotation, problem })?;
            variables.retain(|(name, value)| container.decide_variable(name, Some(value.clone())));
            if !variables.is_empty() {
                let names = Vec::from_iter(variables.iter().map(|(name, _)| *name)).join(", ");
                let reason = format!("set {names} to the devices that {annotation} picks");
                draft.edits.record(container.place.field(&["env"]), reason);
            }
        }
    }
    Ok(())
}

fn variables(
    context: &Context<'_>,
    container: &ContainerDraft<'_>,
    vendor: Vendor,
    devices: &Devices,
) -> Result<Vec<(&'static str, String)>, String> {
    let (profile, mut variables) = (vendor.profile(), Vec::new());
    let all = match all_indexes(context, vendor) {
        Err(_) if profile.runtime_env_takes_all => Ok("all".to_owned()),
        indexes => indexes.map(join),
    };
    let list = match devices {
        Devices::All => all?,
        // A privileged container sees every device, so the application has to do the choosing.
        Devices::Indexes(picked) if container.privileged => {
            variables.extend(profile.backend_env.iter().map(|name| (*name, join(picked))));
            all.unwrap_or(join(picked))
        }
        Devices::Indexes(picked) => join(picked),
    };

    // No request ties the pod to particular nodes, so the value must suit all of them.
    let reports = context.nodes().into_iter().flat_map(NodeSummary::reports);
    let expected = BTreeSet::from_iter(reports.clone().filter_map(|report| report.nvidia_names));
    let variable = profile.runtime_env;
    if vendor == Vendor::Nvidia && !container.privileged && expected == [NvidiaNames::None].into() {
        return Err(format!("no node's runtime reads {variable}; ask for a resource instead"));
    }
    variables.push((variable, context.spell_devices(vendor, reports, &list)?));

    let picks_one = matches!(devices, Devices::Indexes(picked) if picked.len() == 1);
    if let Some((name, value)) = profile.index_order
        && (container.privileged || !picks_one)
        && container.original.has_only(name, None)
    {
        variables.push((name, value.to_owned()));
    }
    Ok(variables)
}

fn select(
    context: &Context<'_>,
    draft: &mut Draft<'_>,
    annotation: &'static str,
    vendor: Vendor,
    devices: Devices,
) -> Result<(), String> {
    let container = target(context.pod, &mut draft.containers, &mut draft.annotations)?;
    if selects_by_claim(context, vendor) {
        return pick_for_claim(context.pod, container, annotation, vendor, &devices);
    }
    // Some vendors' runtimes read the same variable, so setting it would pick for all of them.
    let variable = vendor.profile().runtime_env;
    let mut readers = Vendor::ALL.iter().filter(|it| it.profile().runtime_env == variable);
    if !readers.clone().any(|reader| selects_by_request(context, *reader)) {
        readers.try_for_each(|reader| reject_other_requests(container, *reader, &[]))?;
        container.selected.insert(vendor, (annotation, devices));
        return Ok(());
    }
    let mut names = per_device_names(context, vendor, &devices)?;
    reject_other_requests(container, vendor, &names)?;
    names.retain(|name| !container.asks_for(name));
    if !names.is_empty() {
        let reason = format!("requested {}, as {annotation} picks", names.join(", "));
        draft.edits.record(container.place.field(&["resources"]), reason);
        container.resources.extend(names.into_iter().map(|name| (name, json!("1"))));
    }
    Ok(())
}

/// The container gets all the devices that are listed, or as many of them as it asks for.
fn pick_for_claim(
    pod: &Pod,
    container: &mut ContainerDraft<'_>,
    annotation: &str,
    vendor: Vendor,
    devices: &Devices,
) -> Result<(), String> {
    let Devices::Indexes(indexes) = devices else {
        return Err("a claim must know how many devices are all; list the indexes".to_owned());
    };
    container.picks.push((Some(vendor), Pick::indexes(annotation, indexes)));
    let ours = pod.spec.resource_claims.iter().filter(|claim| claim.is_ours());
    let ours = BTreeSet::from_iter(ours.map(|claim| &claim.name));
    let has_claim = container.original.claims().iter().any(|used| ours.contains(&used.name));
    if container.names_of(vendor).next().is_none() && !has_claim {
        container
            .resources
            .insert(vendor.profile().base.to_owned(), json!(indexes.len().to_string()));
    }
    Ok(())
}

/// GPUStack asks for N replicas from the pool, and its annotation says which N devices it means.
fn prefer(context: &Context<'_>, draft: &mut Draft<'_>, value: &str) -> Result<(), String> {
    let pools = |container: &ContainerDraft<'_>| {
        let all =
            Vendor::ALL.iter().map(|&vendor| (vendor, resource::pooled(vendor.profile().base)));
        Vec::from_iter(all.filter(|(_, pool)| container.asks_for(pool)))
    };
    if draft.containers.iter().all(|container| pools(container).is_empty()) {
        return Ok(());
    }
    let container = target(context.pod, &mut draft.containers, &mut draft.annotations)?;
    let (vendor, pool) = match &pools(container)[..] {
        [only] => only.clone(),
        [] if context.pod.annotation(PICKED_FOR).is_some() => return Ok(()),
        _ => return Err("it applies to one `.shared` request of the default container".into()),
    };
    let names = per_device_names(context, vendor, &parse(value)?)?;
    let count = names.len();
    let is_same_count = container.requests().any(|request| request == (&pool, Some(count as f64)));
    if !is_same_count || container.names_of(vendor).count() > 1 {
        return Err(format!("it names {count} devices, which is not what the container asks for"));
    }
    let reason = format!("{pool} became {}, as {PREFERRED} prefers", names.join(", "));
    draft.edits.record(container.place.field(&["resources"]), reason);
    container.resources.remove(&pool);
    container.resources.extend(names.into_iter().map(|name| (name, json!("1"))));
    Ok(())
}

/// The key, vendor and value of each annotation that picks devices.
fn annotations(pod: &Pod) -> impl Iterator<Item = (&'static str, Option<Vendor>, &str)> {
    let keys = Vendor::ALL.iter().map(|vendor| (vendor.profile().devices_key, Some(*vendor)));
    let keys = keys.chain([(ANY_VENDOR, None)]);
    keys.filter_map(|(key, vendor)| Some((key, vendor, pod.annotation(key)?)))
}

fn parse(value: &str) -> Result<Devices, String> {
    if value.trim().eq_ignore_ascii_case("all") {
        return Ok(Devices::All);
    }
    match value.split(',').map(|index| index.trim().parse()).collect::<Result<BTreeSet<_>, _>>() {
        Ok(indexes) if indexes.len() <= MAX_DEVICES => Ok(Devices::Indexes(indexes)),
        _ => Err(format!("it is {}; write indexes like \"0,1\", or \"all\"", quoted(value))),
    }
}

/// Finds the container that gets the devices: kubectl's default container, or else the one that
/// an earlier pass chose, or else the first.
fn target<'d, 'a>(
    pod: &Pod,
    containers: &'d mut [ContainerDraft<'a>],
    annotations: &mut BTreeMap<&'static str, String>,
) -> Result<&'d mut ContainerDraft<'a>, String> {
    let exists = |name: &&str| containers.iter().any(|it| it.original.name == *name);
    let name = pod.annotation(DEFAULT_CONTAINER).or(pod.annotation(PICKED_FOR).filter(exists));
    let found = containers.iter_mut().find(|it| name.is_none_or(|name| it.original.name == name));
    let Some(found) = found else {
        let name = quoted(name.unwrap_or_default());
        return Err(format!("the pod has no container {name}; correct {DEFAULT_CONTAINER}"));
    };
    annotations.insert(PICKED_FOR, found.original.name.clone());
    Ok(found)
}

fn only_vendor(context: &Context<'_>) -> Result<Vendor, String> {
    let offered = context.nodes().into_iter().flat_map(|nodes| nodes.largest.keys());
    let vendors = BTreeSet::from_iter(offered.filter_map(|name| Vendor::of_resource(name)));
    match Vec::from_iter(vendors)[..] {
        [vendor] => Ok(vendor),
        [] => Err("no node is known to have accelerators; use the vendor's own key, such as \
                   nvidia.com/devices"
            .into()),
        ref several => {
            let keys = Vec::from_iter(several.iter().map(|vendor| vendor.profile().devices_key));
            Err(format!("the nodes have several vendors' devices; use {}", keys.join(" or ")))
        }
    }
}

fn has_per_device_names(context: &Context<'_>, vendor: Vendor) -> bool {
    context.nodes().is_some_and(|nodes| nodes.indexes.contains_key(&vendor))
        || context.per_device_rules(vendor).next().is_some()
}

fn selects_by_claim(context: &Context<'_>, vendor: Vendor) -> bool {
    context.rules.device_selection != DeviceSelection::Env
        && context.config.is_dynamic_for(vendor)
        && context.dynamic_sizes(vendor).is_some()
        && context.nodes().is_some_and(|nodes| nodes.dra_problem.is_none())
        && !context.is_for_hami_scheduler()
        && !has_per_device_names(context, vendor)
}

/// Whether an annotation becomes requests, which the scheduler counts. The pod has no say in
/// this. While the nodes are unknown, `auto` chooses requests, so that no pod escapes the count.
fn selects_by_request(context: &Context<'_>, vendor: Vendor) -> bool {
    let are_nodes_unknown = matches!(context.cluster.nodes, Nodes::Pending | Nodes::Forbidden);
    match context.rules.device_selection {
        DeviceSelection::Plugin => true,
        DeviceSelection::Env => false,
        DeviceSelection::Auto => are_nodes_unknown || has_per_device_names(context, vendor),
    }
}

/// The indexes that `all` stands for. They are known only if every node has the same ones.
fn all_indexes<'a>(context: &Context<'a>, vendor: Vendor) -> Result<&'a BTreeSet<u32>, String> {
    let sets = context.nodes().and_then(|nodes| nodes.indexes.get(&vendor));
    let problem = match Vec::from_iter(sets.into_iter().flatten())[..] {
        [only] => return Ok(only),
        [] => format!("no node says which {vendor} devices are all"),
        [a, b, ..] => format!("all is {} on one node and {} on another", join(a), join(b)),
    };
    Err(format!("{problem}; list the indexes"))
}

fn per_device_names(
    context: &Context<'_>,
    vendor: Vendor,
    devices: &Devices,
) -> Result<Vec<String>, String> {
    let base = vendor.profile().base;
    if !has_per_device_names(context, vendor) {
        let advice = format!("ask for {base}.shared, or an administrator for `naming: perDevice`");
        return Err(format!("no rule offers {base}<index>; {advice}"));
    }
    let indexes = match devices {
        Devices::All => all_indexes(context, vendor)?,
        Devices::Indexes(indexes) => indexes,
    };
    Ok(indexes.iter().map(|index| resource::per_device(base, *index)).collect())
}

fn reject_other_requests(
    container: &ContainerDraft<'_>,
    vendor: Vendor,
    picked: &[String],
) -> Result<(), String> {
    let other = container.names_of(vendor).find(|name| picked.iter().all(|it| it != name));
    let Some(other) = other else { return Ok(()) };
    let (name, other) = (quoted(&container.original.name), quoted(other));
    Err(format!("container {name} also asks for {other}; keep one of the two"))
}
