//! Annotations that pick cards by index.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use shardgate_core::config::{Mode, Naming, Rule, Selection};
use shardgate_core::node::Names;
use shardgate_core::resource;
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use super::draft::ContainerDraft;
use super::{Context, Denial, Draft, Mutation, device_names};
use crate::cluster::{Nodes, Offers};
use crate::pod::Pod;

const ANY_VENDOR: &str = "gpustack.ai/devices";
const PREFERRED: &str = "device.gpustack.ai/accelerator.preferred-index";
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
/// Written by us, since a later webhook may put another container first.
const PICKED_FOR: &str = "shardgate.dev/selected-container";
const MAX_CARDS: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Cards {
    All,
    These(BTreeSet<u32>),
}

pub(super) fn is_asked_for(pod: &Pod) -> bool {
    annotations(pod).next().is_some()
}

/// Turns each annotation into requests, or notes it for [`hand_over_by_variable`].
pub(super) fn apply(context: &Context<'_>, draft: &mut Draft<'_>) -> Result<(), Denial> {
    let mut seen = BTreeSet::new();
    for (annotation, vendor, value) in annotations(context.pod) {
        let mut select = || {
            let (cards, vendor) = (parse(value)?, vendor.map_or_else(|| only_vendor(context), Ok)?);
            if !seen.insert(vendor) {
                return Err(format!(
                    "{} picks the same vendor's cards; keep one",
                    vendor.profile().devices_key
                ));
            }
            let container = target(context.pod, &mut draft.containers, &mut draft.annotations)?;
            if siblings(vendor).any(|it| by_plugin(context, it)) {
                return request(
                    context,
                    container,
                    vendor,
                    &cards,
                    annotation,
                    &mut draft.mutation,
                );
            }
            siblings(vendor).try_for_each(|it| reject_other_requests(container, it, &[]))?;
            container.selected.insert(vendor, (annotation, cards));
            Ok(())
        };
        select().map_err(|problem| Denial::Selection { annotation, problem })?;
    }
    if let Some(Err(problem)) =
        context.pod.annotation(PREFERRED).map(|value| prefer(context, draft, value))
    {
        draft
            .mutation
            .warn(format!("{PREFERRED} cannot be honoured, so any cards may be given: {problem}"));
    }
    Ok(())
}

/// This is outside all accounting, which is why only an administrator can turn it on.
pub(super) fn hand_over_by_variable(
    context: &Context<'_>,
    draft: &mut Draft<'_>,
) -> Result<(), Denial> {
    for container in &mut draft.containers {
        for (vendor, (annotation, cards)) in container.selected.clone() {
            let profile = vendor.profile();
            let all = match indexes(context, vendor, &Cards::All) {
                Err(_) if profile.runtime_env_takes_all => Ok("all".to_owned()),
                all => all.map(|it| join(&it)),
            };
            let mut variables = Vec::new();
            let list = match &cards {
                Cards::All => all,
                // It sees every card whatever the runtime does, so the application must choose.
                Cards::These(these) if container.privileged => {
                    variables.extend(profile.backend_env.iter().map(|name| (*name, join(these))));
                    Ok(all.unwrap_or(join(these)))
                }
                Cards::These(these) => Ok(join(these)),
            };
            let value = list.and_then(|list| for_runtime(context, vendor, container, &list));
            let value = value.map_err(|problem| Denial::Selection { annotation, problem })?;
            variables.push((profile.runtime_env, value));
            let sees_several =
                container.privileged || !matches!(&cards, Cards::These(these) if these.len() == 1);
            let order = profile
                .index_order
                .filter(|(name, _)| sees_several && container.original.has_only(name, None));
            variables.extend(order.map(|(name, value)| (name, value.to_owned())));
            variables.retain(|(name, value)| {
                container.decide_variable(name, Some(value.clone().into()))
            });
            if !variables.is_empty() {
                let names = Vec::from_iter(variables.iter().map(|it| it.0)).join(", ");
                draft.mutation.record(
                    container.place.field(&["env"]),
                    format!("set {names} to the cards that {annotation} picks"),
                );
            }
        }
    }
    Ok(())
}

/// The pod has no request that ties it to some nodes, so the value must suit all that read it.
fn for_runtime(
    context: &Context<'_>,
    vendor: Vendor,
    container: &ContainerDraft<'_>,
    list: &str,
) -> Result<String, String> {
    let reports = context.cluster.nodes.offers().into_iter().flat_map(Offers::reports);
    let taken = BTreeSet::from_iter(reports.clone().filter_map(|report| report.nvidia_names));
    if vendor == Vendor::Nvidia && !container.privileged && taken == [Names::None].into() {
        return Err(format!(
            "no node's runtime reads {}; ask for a resource instead",
            vendor.profile().runtime_env
        ));
    }
    device_names::spell(context, vendor, reports, list)
}

pub(super) fn join(indexes: &BTreeSet<u32>) -> String {
    Vec::from_iter(indexes.iter().map(u32::to_string)).join(",")
}

/// The rules that offer a vendor's cards one by one.
pub(super) fn per_device_rules<'a>(
    context: &Context<'a>,
    vendor: Vendor,
) -> impl Iterator<Item = &'a Rule> {
    context.config.devices.iter().filter(move |rule| {
        rule.matcher.vendor.is_none_or(|it| it == vendor)
            && matches!(rule.mode, Mode::Shared { naming: Naming::PerDevice | Naming::Both, .. })
    })
}

fn annotations(pod: &Pod) -> impl Iterator<Item = (&'static str, Option<Vendor>, &str)> {
    let keys = Vendor::ALL
        .iter()
        .map(|it| (it.profile().devices_key, Some(*it)))
        .chain([(ANY_VENDOR, None)]);
    keys.filter_map(|(key, vendor)| Some((key, vendor, pod.annotation(key)?)))
}

fn parse(value: &str) -> Result<Cards, String> {
    if value.trim().eq_ignore_ascii_case("all") {
        return Ok(Cards::All);
    }
    let indexes: Option<BTreeSet<u32>> =
        value.split(',').map(|it| it.trim().parse().ok()).collect();
    let indexes = indexes.filter(|indexes| indexes.len() <= MAX_CARDS).map(Cards::These);
    indexes
        .ok_or_else(|| format!("it is {}; write indexes like \"0,1\", or \"all\"", quoted(value)))
}

fn target<'d, 'a>(
    pod: &Pod,
    containers: &'d mut [ContainerDraft<'a>],
    annotations: &mut BTreeMap<&'static str, String>,
) -> Result<&'d mut ContainerDraft<'a>, String> {
    let earlier = pod
        .annotation(PICKED_FOR)
        .filter(|name| containers.iter().any(|it| it.original.name == *name));
    let name = pod.annotation(DEFAULT_CONTAINER).or(earlier);
    let found = containers.iter_mut().find(|it| name.is_none_or(|name| it.original.name == name));
    let found = found.ok_or_else(|| {
        format!(
            "the pod has no container {}; correct {DEFAULT_CONTAINER}",
            quoted(name.unwrap_or_default())
        )
    })?;
    annotations.insert(PICKED_FOR, found.original.name.clone());
    Ok(found)
}

fn only_vendor(context: &Context<'_>) -> Result<Vendor, String> {
    let offered = context.cluster.nodes.offers().into_iter().flat_map(|offers| &offers.all);
    let vendors = BTreeSet::from_iter(offered.filter_map(|name| Vendor::of_resource(name)));
    match Vec::from_iter(vendors)[..] {
        [vendor] => Ok(vendor),
        [] => Err("no node is known to have accelerators; use the vendor's own key, such as nvidia.com/devices".into()),
        ref several => {
            let keys = Vec::from_iter(several.iter().map(|it| it.profile().devices_key));
            Err(format!("the nodes have several vendors' cards; use {}", keys.join(" or ")))
        }
    }
}

/// The vendors whose runtimes read this one's variable: picking for one would pick for all.
fn siblings(vendor: Vendor) -> impl Iterator<Item = Vendor> {
    Vendor::ALL
        .iter()
        .copied()
        .filter(move |it| it.profile().runtime_env == vendor.profile().runtime_env)
}

fn is_offered(context: &Context<'_>, vendor: Vendor) -> bool {
    let by_a_node =
        context.cluster.nodes.offers().is_some_and(|it| it.indexes.contains_key(&vendor));
    by_a_node || per_device_rules(context, vendor).next().is_some()
}

/// Nothing of the pod's is read here. And not knowing the nodes is no reason to skip accounting.
fn by_plugin(context: &Context<'_>, vendor: Vendor) -> bool {
    match context.rules.device_selection {
        Selection::Plugin => true,
        Selection::Env => false,
        Selection::Auto => {
            is_offered(context, vendor)
                || matches!(context.cluster.nodes, Nodes::Pending | Nodes::Forbidden)
        }
    }
}

fn indexes(context: &Context<'_>, vendor: Vendor, cards: &Cards) -> Result<BTreeSet<u32>, String> {
    let sets = context.cluster.nodes.offers().and_then(|offers| offers.indexes.get(&vendor));
    match (cards, &Vec::from_iter(sets.into_iter().flatten())[..]) {
        (Cards::These(indexes), _) => Ok(indexes.clone()),
        (Cards::All, [only]) => Ok((*only).clone()),
        (Cards::All, []) => {
            Err(format!("no node says which {vendor} cards are all; list the indexes"))
        }
        (Cards::All, [a, b, ..]) => Err(format!(
            "all is {} on one node and {} on another; list the indexes",
            join(a),
            join(b)
        )),
    }
}

fn per_device_names(
    context: &Context<'_>,
    vendor: Vendor,
    cards: &Cards,
) -> Result<Vec<String>, String> {
    let base = vendor.profile().base;
    if !is_offered(context, vendor) {
        return Err(format!(
            "no rule offers {base}<index>; ask for {base}.shared, or an administrator for `naming: perDevice`"
        ));
    }
    Ok(indexes(context, vendor, cards)?
        .into_iter()
        .map(|index| resource::per_device(base, index))
        .collect())
}

fn request(
    context: &Context<'_>,
    container: &mut ContainerDraft<'_>,
    vendor: Vendor,
    cards: &Cards,
    annotation: &str,
    mutation: &mut Mutation,
) -> Result<(), String> {
    let mut names = per_device_names(context, vendor, cards)?;
    reject_other_requests(container, vendor, &names)?;
    names.retain(|name| container.requests().all(|(asked, _)| asked != name));
    if !names.is_empty() {
        mutation.record(
            container.place.field(&["resources"]),
            format!("requested {}, as {annotation} picks", names.join(", ")),
        );
        container.resources.extend(names.into_iter().map(|name| (name, json!("1"))));
    }
    Ok(())
}

fn reject_other_requests(
    container: &ContainerDraft<'_>,
    vendor: Vendor,
    ours: &[String],
) -> Result<(), String> {
    match container.requests_of(vendor).find(|(name, _)| ours.iter().all(|it| it != name)) {
        Some((name, _)) => Err(format!(
            "container {} also asks for {}; keep one of the two",
            quoted(&container.original.name),
            quoted(name)
        )),
        None => Ok(()),
    }
}

/// GPUStack asks for N shards, and says here which N cards it means.
fn prefer(context: &Context<'_>, draft: &mut Draft<'_>, value: &str) -> Result<(), String> {
    let pool = |it: &ContainerDraft<'_>| {
        let is_pool = |vendor: &Vendor, name| name == resource::pooled(vendor.profile().base);
        let pools = it.requests().filter_map(|(name, count)| {
            Some((Vendor::of_resource(name).filter(|it| is_pool(it, name))?, count))
        });
        Vec::from_iter(pools)
    };
    if draft.containers.iter().all(|container| pool(container).is_empty()) {
        return Ok(());
    }
    let container = target(context.pod, &mut draft.containers, &mut draft.annotations)?;
    if pool(container).is_empty() && context.pod.annotation(PICKED_FOR).is_some() {
        return Ok(());
    }
    let [(vendor, count)] = pool(container)[..] else {
        return Err("it applies to one `.shared` request of the default container".into());
    };
    let (names, pool) = (
        per_device_names(context, vendor, &parse(value)?)?,
        resource::pooled(vendor.profile().base),
    );
    if count != Some(names.len() as f64) || container.requests_of(vendor).count() > 1 {
        return Err(format!(
            "it names {} cards, which is not what the container asks for",
            names.len()
        ));
    }
    draft.mutation.record(
        container.place.field(&["resources"]),
        format!("{pool} became {}, as {PREFERRED} prefers", names.join(", ")),
    );
    container.resources.remove(&pool);
    container.resources.extend(names.into_iter().map(|name| (name, json!("1"))));
    Ok(())
}
