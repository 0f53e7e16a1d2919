//! Decides the variables from which the vendors' container runtimes learn which cards to add.
//!
//! A container's own value beats the plugin's, and an image's counts where there is no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use super::draft::ContainerDraft;
use super::{Context, Draft, Mutation};

/// Each runtime's variable, and its value for no cards. Those that applications read have none.
static OFF: LazyLock<BTreeMap<&str, &str>> = LazyLock::new(|| {
    let profiles = Vendor::ALL.iter().map(|it| it.profile());
    profiles.filter_map(|it| Some((it.runtime_env, it.runtime_env_off?))).collect()
});

pub(super) fn apply(context: &Context<'_>, guard: bool, draft: &mut Draft<'_>) {
    for container in draft.containers.iter_mut().filter(|_| guard) {
        let served = container.requests().filter(|it| context.is_served(it.0));
        let held = BTreeSet::from_iter(served.filter_map(|it| Vendor::of_resource(it.0)));
        protect(container, &held, &mut draft.mutation);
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
