//! A container that asks for several resources of one vendor.
//!
//! Where a variable names the devices, each resource's answer sets it, and the kubelet keeps one
//! of the values. We can write the whole list only if the resources' names say which devices.

use std::collections::BTreeSet;

use shardgate_core::config::{Allocation, Handover, Mode, Rule};
use shardgate_core::node::InjectionReport;
use shardgate_core::resource;
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use super::draft::ContainerDraft;
use super::{Context, Denial, Draft, Mutation, device_names, selection};
use crate::cluster::Nodes;

/// Whether the nodes that could run the container would give it only one resource's devices.
#[derive(Clone, Copy, PartialEq)]
enum Loss {
    Nowhere,
    Possible,
    Everywhere,
}

pub(super) fn join_or_refuse(context: &Context<'_>, draft: &mut Draft<'_>) -> Result<(), Denial> {
    for container in draft.containers.iter_mut().filter(|it| it.requests().nth(1).is_some()) {
        for &vendor in Vendor::ALL {
            let names = container.requests_of(vendor).map(|(name, _)| name);
            let names = names.filter(|name| context.is_served(name) && context.names_devices(name));
            let names = Vec::from_iter(names.map(str::to_owned));
            if names.len() > 1 {
                let settled = settle(context, container, vendor, &names, &mut draft.mutation);
                settled.map_err(|problem| Denial::SeveralResources {
                    container: container.original.name.clone(),
                    resources: [names[0].clone(), names[1].clone()],
                    problem,
                })?;
            }
        }
    }
    Ok(())
}

fn settle(
    context: &Context<'_>,
    container: &mut ContainerDraft<'_>,
    vendor: Vendor,
    names: &[String],
    mutation: &mut Mutation,
) -> Result<(), String> {
    let variable = vendor.profile().runtime_env;
    let kinds = context.cluster.nodes.offers().into_iter().flat_map(|offers| &offers.kinds);
    let candidates = kinds.filter(|kind| names.iter().all(|name| kind.resources.contains(name)));
    let reports = Vec::from_iter(candidates.map(|kind| kind.injection.as_ref()));
    let loses = |report: &&InjectionReport| names.iter().any(|it| report.by_variable.contains(it));
    let losing = Vec::from_iter(reports.iter().copied().flatten().filter(loses));
    let indexes = indexes(vendor, names);
    let by_rules = may_use_variable(context, vendor, indexes.is_some());
    let loss = match &context.cluster.nodes {
        _ if !losing.is_empty() && losing.len() == reports.len() => Loss::Everywhere,
        _ if !losing.is_empty() => Loss::Possible,
        _ if !by_rules => Loss::Nowhere,
        // Nodes without a report have an earlier release of our plugin, or another plugin.
        _ if reports.contains(&None) => Loss::Possible,
        _ if !reports.is_empty() => Loss::Nowhere,
        Nodes::Pending | Nodes::Forbidden => Loss::Possible,
        Nodes::NoCluster | Nodes::Known(_) => Loss::Everywhere,
    };

    match (indexes, loss) {
        (_, Loss::Nowhere) => {}
        (Some(indexes), _) => {
            let list = selection::join(&indexes);
            let value = device_names::spell(context, vendor, losing.into_iter(), &list)?;
            if container.decide_variable(variable, Some(value.into())) {
                let reason = format!(
                    "set {variable} to all requested cards, since the kubelet would keep only one"
                );
                mutation.record(container.place.field(&["env"]), reason);
            }
        }
        (None, Loss::Possible) => mutation.warn(format!(
            "container {} asks for several {vendor} resources; on a node that injects them by \
             {variable}, it sees only one",
            quoted(&container.original.name)
        )),
        (None, Loss::Everywhere) => {
            return Err(format!(
                "by {variable} it would see only one of them; give each a container of its own, \
                 or ask an administrator for `allocation: cdi`"
            ));
        }
    }
    Ok(())
}

/// Absent unless each name is that of one device, such as `nvidia.com/gpu1`.
fn indexes(vendor: Vendor, names: &[String]) -> Option<BTreeSet<u32>> {
    let base = vendor.profile().base;
    let index = |name: &String| {
        let index = resource::device_index(base, name)?.parse().ok()?;
        (resource::per_device(base, index) == *name).then_some(index)
    };
    names.iter().map(index).collect()
}

/// What the configuration alone says, for nodes that have not told us.
fn may_use_variable(context: &Context<'_>, vendor: Vendor, is_per_device: bool) -> bool {
    let applies = |rule: &&Rule| {
        rule.matcher.vendor.is_none_or(|it| it == vendor) && rule.mode != Mode::Hidden
    };
    let rules = match is_per_device {
        true => Vec::from_iter(selection::per_device_rules(context, vendor)),
        false => Vec::from_iter(context.config.devices.iter().filter(applies)),
    };
    let is_env = |allocation: Allocation| {
        allocation.explicit().unwrap_or(vendor.profile().fallback) == Handover::Env
    };
    if rules.is_empty() {
        is_env(Allocation::Auto)
    } else {
        rules.iter().any(|it| is_env(it.policy.allocation))
    }
}
