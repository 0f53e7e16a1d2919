//! Guards the variables that tell the vendors' container runtimes which devices to add.
//!
//! A container's own value overrides the plugin's, and the image's applies if neither sets one.
//! So we remove the variable where the container holds a device, and turn it off elsewhere.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_core::config::Guard;
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use crate::admission::{ContainerDraft, Context, Draft, Edits};

pub(super) fn guard(context: &Context<'_>, is_accelerator_pod: bool, draft: &mut Draft<'_>) {
    let scope = context.rules.visibility_guard;
    if scope == Guard::AllPods || scope == Guard::AcceleratorPods && is_accelerator_pod {
        for container in &mut draft.containers {
            protect(context, container, &mut draft.edits);
        }
    }
}

fn protect(context: &Context<'_>, container: &mut ContainerDraft<'_>, edits: &mut Edits) {
    let (path, name) = (container.place.field(&["env"]), quoted(&container.original.name));
    let served = container.names().filter(|resource| context.is_served(resource));
    let held = BTreeSet::from_iter(served.filter_map(Vendor::of_resource));
    let profiles = Vendor::ALL.iter().map(|vendor| vendor.profile());
    let off_values = profiles.filter_map(|it| Some((it.runtime_env, it.runtime_env_off?)));
    let mut hidden = false;
    for (variable, off) in BTreeMap::from_iter(off_values) {
        let is_held = held.iter().any(|vendor| vendor.profile().runtime_env == variable);
        let was_set = !container.original.has_only(variable, None);
        let changed = container.decide_variable(variable, (!is_held).then(|| off.to_owned()));
        if changed && was_set {
            let why = if is_held { "the device plugin sets it" } else { "it holds no such device" };
            edits.announce(&path, format!("overruled {variable} in container {name}: {why}"));
        }
        hidden |= changed && !was_set;
        if !container.is_pinned(variable) && container.original.may_import(variable) {
            let advice = "give it a prefix, or use CDI";
            edits.warn(format!("envFrom of container {name} could override {variable}; {advice}"));
        }
    }
    remove_aliases(container, edits);
    if hidden {
        let reason = "told the vendors' runtimes to add no device that the container does not hold";
        edits.record(path, reason);
    }
}

/// AMD's runtime reads `DOCKER_RESOURCE_GPU` as it does `AMD_VISIBLE_DEVICES`, and the last wins.
fn remove_aliases(container: &mut ContainerDraft<'_>, edits: &mut Edits) {
    let prefixes = Vendor::ALL.iter().flat_map(|vendor| vendor.runtime_env_aliases());
    let original = container.original;
    for variable in original.env.iter().map(|variable| &variable.name) {
        let is_alias = prefixes.clone().any(|prefix| variable.starts_with(prefix));
        if is_alias && container.decide_variable(variable, None) {
            let (variable, name) = (quoted(variable), quoted(&original.name));
            let reason = format!("removed {variable} from container {name}: it would add devices");
            edits.announce(container.place.field(&["env"]), reason);
        }
    }
}
