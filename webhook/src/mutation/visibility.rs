//! Decides the variables from which the vendors' container runtimes learn which cards to add.
//!
//! A container's own value beats the plugin's, and an image's counts where there is no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use shardgate_core::config::{Allocation, Handover};
use shardgate_core::resource;
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use super::draft::ContainerDraft;
use super::{Context, Draft, Mutation, selection};

/// Each runtime's variable, and its value for no cards. Those that applications read have none.
static OFF: LazyLock<BTreeMap<&str, &str>> = LazyLock::new(|| {
    let profiles = Vendor::ALL.iter().map(|it| it.profile());
    profiles.filter_map(|it| Some((it.runtime_env, it.runtime_env_off?))).collect()
});

pub(super) fn apply(context: &Context<'_>, guard: bool, draft: &mut Draft<'_>) {
    for container in &mut draft.containers {
        let served = container.requests().filter(|it| is_served(context, it.0));
        let held = BTreeSet::from_iter(served.filter_map(|it| Vendor::of_resource(it.0)));
        for vendor in &held {
            join_cards(context, container, *vendor, &mut draft.mutation);
        }
        if guard {
            protect(container, &held, &mut draft.mutation);
        }
    }
}

/// A pod that names its node skips the scheduler, and the kubelet ignores a resource that the
/// node lacks. Such a request holds nothing.
fn is_served(context: &Context<'_>, resource: &str) -> bool {
    let named = context.pod.spec.node_name.as_ref().zip(context.cluster.nodes.offers());
    named.is_none_or(|(node, offers)| {
        offers.by_node.get(node).into_iter().flatten().any(|it| it == resource)
    })
}

/// Each resource's answer sets the variable, and the kubelet keeps only one of them.
fn join_cards(
    context: &Context<'_>,
    container: &mut ContainerDraft<'_>,
    vendor: Vendor,
    mutation: &mut Mutation,
) {
    let profile = vendor.profile();
    let is_env =
        |allocation: Allocation| allocation.explicit().unwrap_or(profile.fallback) == Handover::Env;
    let mut allocations =
        selection::per_device_rules(context, vendor).map(|it| it.policy.allocation).peekable();
    let may_be_env = if allocations.peek().is_some() {
        allocations.any(is_env)
    } else {
        is_env(Allocation::Auto)
    };
    let index = |(name, _): (&str, _)| {
        let index = resource::device_index(profile.base, name)?.parse().ok()?;
        (resource::per_device(profile.base, index) == name).then_some(index)
    };
    let indexes = Vec::from_iter(
        container.requests_of(vendor).filter(|it| is_served(context, it.0)).map(index),
    );
    if !may_be_env || indexes.len() < 2 || indexes.iter().all(Option::is_none) {
        return;
    }
    let variable = profile.runtime_env;
    let Some(indexes) = indexes.into_iter().collect::<Option<BTreeSet<u32>>>() else {
        let name = quoted(&container.original.name);
        return mutation.warn(format!("container {name} mixes per-device and other {vendor} requests; by {variable} it would see only one of them"));
    };
    if container.decide_variable(variable, Some(selection::join(&indexes).into())) {
        let reason =
            format!("set {variable} to all requested cards, since the kubelet would keep only one");
        mutation.record(container.place.field(&["env"]), reason);
    }
}

fn protect(container: &mut ContainerDraft<'_>, held: &BTreeSet<Vendor>, mutation: &mut Mutation) {
    let (path, name) = (container.place.field(&["env"]), quoted(&container.original.name));
    let mut hidden = false;
    for (&variable, &off) in &*OFF {
        let is_held = held.iter().any(|vendor| vendor.profile().runtime_env == variable);
        let was_set = !container.original.has_only(variable, None);
        let changed = container.decide_variable(variable, (!is_held).then_some(off.into()));
        if changed && was_set {
            let why = if is_held { "the device plugin sets it" } else { "it holds no such device" };
            mutation
                .announce(path.clone(), format!("overruled {variable} in container {name}: {why}"));
        }
        hidden |= changed && !was_set;
        if !container.is_pinned(variable) && container.original.may_import(variable) {
            mutation.warn(format!("envFrom of container {name} could override {variable}; give it a prefix, or use CDI"));
        }
    }
    if hidden {
        mutation.record(
            path,
            "told the vendors' runtimes to add no device that the container does not hold",
        );
    }
}
