//! The variables in which the webhook itself, and not the plugin, names a container's devices.
//!
//! That happens for a [`Target::Variable`](crate::target::Target::Variable), and for a container
//! with several resources of one vendor. The plugin sets the variable once for each resource, and
//! the kubelet keeps only one value. For `nvidia.com/gpu0` and `gpu1` we can write the whole list.
//! Other names do not say which devices are meant, so we warn or refuse.

use std::collections::BTreeSet;

use shardgate_core::config::{Allocation, DeviceNames, Mode};
use shardgate_core::node::{InjectionReport, NvidiaNames, QUALIFIER};
use shardgate_core::resource;
use shardgate_core::text::quoted;
use shardgate_core::vendor::{InjectionMethod, Vendor};

use crate::cluster::Nodes;
use crate::context::Context;
use crate::corrections::Remarks;
use crate::denial::{Denial, Flaw};
use crate::pod::PodContainer;
use crate::request::{ListedDevices, join};
use crate::route::all_indexes;
use crate::target::Recipient;

pub(super) struct DeviceList {
    pub(super) variable: &'static str,
    pub(super) value: String,
    pub(super) reason: String,
}

/// Whether the nodes that could run the container would give it only one resource's devices.
#[derive(Clone, Copy, PartialEq)]
enum Loss {
    Nowhere,
    Possible,
    Everywhere,
}

pub(super) fn of(
    context: &Context<'_>,
    recipient: &Recipient<'_>,
    is_privileged: bool,
    remarks: &mut Remarks,
) -> Result<Vec<DeviceList>, Denial> {
    let container = recipient.container;
    let mut lists = Vec::new();
    for vendor in BTreeSet::from_iter(recipient.resources().filter_map(|it| it.vendor)) {
        let own = recipient.resources().filter(|resource| resource.vendor == Some(vendor));
        let served = own.filter(|it| it.counts_devices() && context.is_served(it));
        let names = Vec::from_iter(served.map(|resource| resource.name.as_str()));
        if let [first, second, ..] = names[..] {
            let both = format!("asks for both {} and {}, but", quoted(first), quoted(second));
            let joined = of_several(context, container, vendor, &names, remarks);
            lists.extend(joined.map_err(|flaw| flaw.after(&both).of_container(&container.name))?);
        }
    }
    for (vendor, listed) in recipient.uncounted() {
        let picked = of_annotation(context, container, is_privileged, vendor, listed);
        lists.extend(picked.map_err(|flaw| flaw.of_annotation(listed.annotation))?);
    }
    Ok(lists)
}

/// Writes `list`, such as `0,1` or `all`, as the runtimes of the reporting nodes expect it.
/// NVIDIA's runtime in mode `cdi` needs [`QUALIFIER`] in front of each name.
pub(super) fn spell<'r>(
    context: &Context<'_>,
    vendor: Vendor,
    reports: impl IntoIterator<Item = &'r InjectionReport>,
    list: &str,
) -> Result<String, Flaw> {
    let expected = Vec::from_iter(reports.into_iter().filter_map(|report| report.nvidia_names));
    let prefix = match context.config.admission.device_names() {
        _ if vendor != Vendor::Nvidia => "",
        DeviceNames::Plain => "",
        DeviceNames::Auto if !expected.contains(&NvidiaNames::Qualified) => "",
        DeviceNames::Auto if expected.contains(&NvidiaNames::Plain) => {
            return Err(Flaw::new(
                "NVIDIA's runtime is in mode cdi on some nodes and not on others, so no one value \
                 suits all",
                "an administrator can set `admission.deviceNames`",
            ));
        }
        DeviceNames::Auto | DeviceNames::Qualified => QUALIFIER,
    };
    Ok(Vec::from_iter(list.split(',').map(|name| format!("{prefix}{name}"))).join(","))
}

/// Whether the rules could inject this vendor's devices by a variable. This is for nodes that have
/// not reported how they inject.
pub(super) fn may_use_variable(context: &Context<'_>, vendor: Vendor, is_per_device: bool) -> bool {
    let rules = if is_per_device {
        Vec::from_iter(context.per_device_rules(vendor))
    } else {
        Vec::from_iter(context.rules_of(vendor).filter(|rule| rule.mode != Mode::Hidden))
    };
    let is_env = |allocation: Allocation| {
        allocation.explicit().unwrap_or(vendor.profile().fallback) == InjectionMethod::Env
    };
    if rules.is_empty() {
        is_env(Allocation::Auto)
    } else {
        rules.iter().any(|rule| is_env(rule.policy.allocation))
    }
}

fn of_annotation(
    context: &Context<'_>,
    container: PodContainer<'_>,
    is_privileged: bool,
    vendor: Vendor,
    listed: &ListedDevices,
) -> Result<Vec<DeviceList>, Flaw> {
    let profile = vendor.profile();
    let mut values = Vec::new();
    let all = match all_indexes(context, vendor) {
        Err(_) if profile.runtime_env_takes_all => Ok("all".to_owned()),
        indexes => indexes.map(join),
    };
    let list = match &listed.indexes {
        None => all?,
        // A privileged container sees every device, so the application has to do the choosing.
        Some(picked) if is_privileged => {
            values.extend(profile.backend_env.iter().map(|name| (*name, join(picked))));
            all.unwrap_or(join(picked))
        }
        Some(picked) => join(picked),
    };

    // No request ties the pod to particular nodes, so the value must suit all of them.
    let expected = BTreeSet::from_iter(context.reports().filter_map(|report| report.nvidia_names));
    if vendor == Vendor::Nvidia && !is_privileged && expected == [NvidiaNames::None].into() {
        let cause = format!("no node's runtime reads {}", profile.runtime_env);
        return Err(Flaw::new(cause, "ask for a resource instead"));
    }
    values.push((profile.runtime_env, spell(context, vendor, context.reports(), &list)?));

    let picks_one = listed.indexes.as_ref().is_some_and(|picked| picked.len() == 1);
    if let Some((name, value)) = profile.index_order
        && (is_privileged || !picks_one)
        && !container.sets(name)
    {
        values.push((name, value.to_owned()));
    }
    let list = |(variable, value)| {
        let reason = format!("set {variable} for the devices that {} picks", listed.annotation);
        DeviceList { variable, value, reason }
    };
    Ok(values.into_iter().map(list).collect())
}

fn of_several(
    context: &Context<'_>,
    container: PodContainer<'_>,
    vendor: Vendor,
    names: &[&str],
    remarks: &mut Remarks,
) -> Result<Option<DeviceList>, Flaw> {
    let variable = vendor.profile().runtime_env;
    let candidates = context.node_kinds().filter(|kind| names.iter().all(|name| kind.offers(name)));
    let reports = Vec::from_iter(candidates.map(|kind| kind.injection.as_ref()));
    let loses = |report: &&InjectionReport| names.iter().any(|it| report.by_variable.contains(*it));
    let losing = Vec::from_iter(reports.iter().copied().flatten().filter(loses));
    let indexes = indexes(vendor, names);
    let loss = match &context.cluster.nodes {
        _ if !losing.is_empty() && losing.len() == reports.len() => Loss::Everywhere,
        _ if !losing.is_empty() => Loss::Possible,
        _ if !may_use_variable(context, vendor, indexes.is_some()) => Loss::Nowhere,
        // Another plugin serves the nodes that have no report.
        _ if reports.contains(&None) => Loss::Possible,
        _ if !reports.is_empty() => Loss::Nowhere,
        Nodes::Pending | Nodes::Forbidden => Loss::Possible,
        Nodes::NoCluster | Nodes::Known(_) => Loss::Everywhere,
    };

    match (indexes, loss) {
        (_, Loss::Nowhere) => Ok(None),
        (Some(indexes), _) => {
            let value = spell(context, vendor, losing, &join(&indexes))?;
            let why = "since the kubelet would keep only one";
            let reason = format!("set {variable} to all requested devices, {why}");
            Ok(Some(DeviceList { variable, value, reason }))
        }
        (None, Loss::Possible) => {
            remarks.warn(format!(
                "container {} asks for several {vendor} resources; on a node that injects them by \
                 {variable}, it sees only one",
                quoted(&container.name)
            ));
            Ok(None)
        }
        (None, Loss::Everywhere) => Err(Flaw::new(
            format!("by {variable} it would see only one of them"),
            "give each a container of its own, or ask an administrator for `allocation: cdi`",
        )),
    }
}

/// Returns `None` unless every name stands for one device, as `nvidia.com/gpu1` does.
fn indexes(vendor: Vendor, names: &[&str]) -> Option<BTreeSet<u32>> {
    let base = vendor.profile().base;
    let index = |name: &&str| {
        let index = resource::device_index(base, name)?.parse().ok()?;
        (resource::per_device(base, index) == *name).then_some(index)
    };
    names.iter().map(index).collect()
}
