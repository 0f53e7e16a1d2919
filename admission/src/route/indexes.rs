//! Honours the annotations that list devices: by a claim, by per-device resources, or by a variable.

use std::collections::BTreeSet;

use shardgate_core::config::DeviceSelection;
use shardgate_core::resource::{self, Kind};
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use crate::claim::{ClaimOrigin, Pick};
use crate::cluster::Nodes;
use crate::context::Context;
use crate::corrections::Remarks;
use crate::denial::{Denial, Flaw};
use crate::parse::{ContainerRequests, change_of_resources};
use crate::pod::PodContainer;
use crate::request::{Demand, DeviceRequest, ListedDevices, Resource, join};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum SelectionMethod {
    Claim,
    /// Such as `nvidia.com/gpu0`.
    Resources,
    /// The scheduler does not count such devices, so only an administrator can turn this on.
    Variable,
}

/// Afterwards a demand is `Listed` only if a variable serves it.
pub(super) fn resolve<'a>(
    context: &Context<'a>,
    parsed: &mut ContainerRequests<'a>,
    remarks: &mut Remarks,
) -> Result<(), Denial> {
    let container = parsed.container;
    for position in 0..parsed.requests.len() {
        let mut reason = None;
        if let Some(listed) = parsed.requests[position].listed.clone() {
            let vendor = parsed.requests[position].vendor;
            let request = &mut parsed.requests[position];
            let resolved = match method(context, vendor) {
                SelectionMethod::Claim => by_claim(container, request, &listed).map(|()| None),
                SelectionMethod::Resources => by_resources(context, container, request, &listed),
                SelectionMethod::Variable => check_variable(parsed, vendor).map(|()| None),
            };
            reason = resolved.map_err(|flaw| flaw.of_annotation(listed.annotation))?;
        } else if let Some(preferred) = parsed.requests[position].preferred.clone() {
            match prefer(context, &mut parsed.requests[position], &preferred) {
                Ok(why) => reason = Some(why),
                Err(flaw) => remarks.warn(flaw.of_preference(preferred.annotation)),
            }
        }
        parsed.translations.extend(reason.map(|reason| change_of_resources(container, reason)));
    }
    Ok(())
}

/// The pod has no say in this.
pub(super) fn method(context: &Context<'_>, vendor: Vendor) -> SelectionMethod {
    let selection = context.rules.device_selection;
    let has_had_devices = context.dynamic_sizes(vendor).is_some()
        || context.cluster.earlier_vendors.sizes(vendor).next().is_some();
    if selection != DeviceSelection::Env
        && context.can_claim(vendor)
        && has_had_devices
        && context.cluster.dra_problem.is_none()
        && !has_per_device_names(context, vendor)
    {
        return SelectionMethod::Claim;
    }
    // While the nodes are unknown, `auto` chooses resources, so that no pod escapes the count.
    let are_nodes_unknown = matches!(context.cluster.nodes, Nodes::Pending | Nodes::Forbidden);
    // Some vendors' runtimes read the same variable, so setting it would pick for all of them.
    let mut readers = Vendor::ALL.iter().filter(|other| share_variable(**other, vendor));
    let is_counted = match selection {
        DeviceSelection::Plugin => true,
        DeviceSelection::Env => false,
        DeviceSelection::Auto => {
            are_nodes_unknown || readers.any(|reader| has_per_device_names(context, *reader))
        }
    };
    if is_counted { SelectionMethod::Resources } else { SelectionMethod::Variable }
}

/// The indexes that `all` stands for. They are known only if every node has the same ones.
pub(crate) fn all_indexes<'a>(
    context: &Context<'a>,
    vendor: Vendor,
) -> Result<&'a BTreeSet<u32>, Flaw> {
    let sets = context.nodes().and_then(|nodes| nodes.indexes.get(&vendor));
    let cause = match Vec::from_iter(sets.into_iter().flatten())[..] {
        [only] => return Ok(only),
        [] => format!("no node says which {vendor} devices are all"),
        [a, b, ..] => format!("all is {} on one node and {} on another", join(a), join(b)),
    };
    Err(Flaw::new(cause, "list the indexes"))
}

/// The container gets all the devices that are listed, or as many of them as it asks for.
fn by_claim(
    container: PodContainer<'_>,
    request: &mut DeviceRequest<'_>,
    listed: &ListedDevices,
) -> Result<(), Flaw> {
    let Some(indexes) = &listed.indexes else {
        return Err(Flaw::new("a claim must know how many devices are all", "list the indexes"));
    };
    match &request.demand {
        Demand::Listed => request.demand = Demand::Whole { count: indexes.len() as u64 },
        Demand::Claimed(claim) if !matches!(claim.origin, ClaimOrigin::Kept { .. }) => {
            return Err(also_asks(container, &request.spelling()));
        }
        _ => {}
    }
    request.picks.push(Pick::indexes(request.vendor, listed.annotation, indexes));
    Ok(())
}

/// Returns the reason for the change, if there is one.
fn by_resources<'a>(
    context: &Context<'a>,
    container: PodContainer<'a>,
    request: &mut DeviceRequest<'a>,
    listed: &ListedDevices,
) -> Result<Option<String>, Flaw> {
    let mut missing = per_device_resources(context, request.vendor, listed)?;
    let mut resources = match &request.demand {
        Demand::Listed => Vec::new(),
        Demand::Named(resources) => resources.clone(),
        _ => return Err(also_asks(container, &request.spelling())),
    };
    if let Some(other) = resources.iter().find(|it| !has_name(&missing, &it.name)) {
        return Err(also_asks(container, &quoted(&other.name)));
    }
    missing.retain(|resource| !has_name(&resources, &resource.name));
    let reason = format!("requested {}, as {} picks", names(&missing), listed.annotation);
    let reason = (!missing.is_empty()).then_some(reason);
    resources.extend(missing);
    request.demand = Demand::Named(resources);
    Ok(reason)
}

fn check_variable(parsed: &ContainerRequests<'_>, vendor: Vendor) -> Result<(), Flaw> {
    let mut readers = parsed.requests.iter().filter(|it| share_variable(it.vendor, vendor));
    match readers.find(|request| !matches!(request.demand, Demand::Listed)) {
        Some(other) => Err(also_asks(parsed.container, &other.spelling())),
        None => Ok(()),
    }
}

/// Replaces N replicas from the pool by one of each of N devices, and returns the reason.
fn prefer<'a>(
    context: &Context<'a>,
    request: &mut DeviceRequest<'a>,
    preferred: &ListedDevices,
) -> Result<String, Flaw> {
    let resources = per_device_resources(context, request.vendor, preferred)?;
    let count = resources.len();
    if let Demand::Named(asked) = &request.demand
        && let [pool] = &asked[..]
        && pool.count == count as u64
    {
        let annotation = preferred.annotation;
        let reason = format!("{} became {}, as {annotation} prefers", pool.name, names(&resources));
        request.demand = Demand::Named(resources);
        return Ok(reason);
    }
    let cause = format!("it names {count} devices, which is not what the container asks for");
    Err(Flaw::new(cause, "name one for each replica"))
}

fn per_device_resources<'a>(
    context: &Context<'a>,
    vendor: Vendor,
    listed: &ListedDevices,
) -> Result<Vec<Resource<'a>>, Flaw> {
    let base = vendor.profile().base;
    if !has_per_device_names(context, vendor) {
        let remedy = format!("ask for {base}.shared, or an administrator for `naming: perDevice`");
        return Err(Flaw::new(format!("no rule offers {base}<index>"), remedy));
    }
    let indexes = listed.indexes.as_ref().map_or_else(|| all_indexes(context, vendor), Ok)?;
    let names = indexes.iter().map(|index| resource::per_device(base, *index));
    Ok(names.map(|name| Resource::new(vendor, name, Kind::Shared, 1)).collect())
}

fn has_per_device_names(context: &Context<'_>, vendor: Vendor) -> bool {
    context.nodes().is_some_and(|nodes| nodes.indexes.contains_key(&vendor))
        || context.per_device_rules(vendor).next().is_some()
}

fn share_variable(a: Vendor, b: Vendor) -> bool {
    a.profile().runtime_env == b.profile().runtime_env
}

fn also_asks(container: PodContainer<'_>, other: &str) -> Flaw {
    let cause = format!("container {} also asks for {other}", quoted(&container.name));
    Flaw::new(cause, "keep one of the two")
}

fn has_name(resources: &[Resource<'_>], name: &str) -> bool {
    resources.iter().any(|resource| resource.name == name)
}

fn names(resources: &[Resource<'_>]) -> String {
    Vec::from_iter(resources.iter().map(|resource| resource.name.as_str())).join(", ")
}
