//! Guards the variables that the vendors' runtimes and enforcers read.
//!
//! A container's own value overrides the plugin's, and the image's applies if neither sets one.
//! So we remove a variable where the plugin sets it, and turn it off elsewhere.

use std::collections::BTreeSet;

use shardgate_core::text::quoted;
use shardgate_core::vendor::{DeviceAccess, Vendor};

use super::imports;
use crate::admission::{ContainerDraft, Context, Denial, Edits};

const NO_DEVICE: &str = "turned off the devices that it does not hold";
const NO_IMPORT: &str = "kept envFrom from choosing devices";
const NO_FEATURE: &str = "turned off further device nodes";

pub(super) fn guard(
    context: &Context<'_>,
    container: &mut ContainerDraft<'_>,
    ways: &BTreeSet<DeviceAccess>,
    edits: &mut Edits,
) -> Result<(), Denial> {
    let reads_features = gets_device_from_nvidias_runtime(context, container);
    let mut guard = Guard { container, edits, unasked: Vec::new() };
    for way in ways {
        match *way {
            DeviceAccess::Devices { variable, off } => guard.devices(context, variable, off)?,
            DeviceAccess::Variables(prefix) => {
                guard.remove(prefix, "it would add devices or reserve memory")
            }
            DeviceAccess::Quota(prefix) => guard.remove(prefix, "it would change the quota"),
            DeviceAccess::Feature(name)
                if !context.rules.allowed_variables.iter().any(|it| it == name) =>
            {
                guard.feature(name, reads_features)
            }
            _ => {}
        }
    }
    let Guard { container, edits, unasked } = guard;
    if !unasked.is_empty() {
        edits.record(container.place.field(&["env"]), unasked.join("; "));
    }
    Ok(())
}

/// That runtime ignores its feature variables in any other container, so there we spare the bytes
/// of overruling the image.
fn gets_device_from_nvidias_runtime(context: &Context<'_>, container: &ContainerDraft<'_>) -> bool {
    let requested = container.names().filter_map(|resource| context.vendor_behind(resource));
    let mut held =
        requested.chain(container.claimed_vendors()).chain(container.selected.keys().copied());
    held.any(|vendor| vendor.profile().runtime_env == Vendor::Nvidia.profile().runtime_env)
}

struct Guard<'g, 'a> {
    container: &'g mut ContainerDraft<'a>,
    edits: &'g mut Edits,
    /// The reasons for setting variables that the pod did not mention.
    unasked: Vec<&'static str>,
}

impl Guard<'_, '_> {
    fn devices(
        &mut self,
        context: &Context<'_>,
        variable: &'static str,
        off: &str,
    ) -> Result<(), Denial> {
        if self.container.is_pinned(variable) {
            return Ok(());
        }
        let reads_it = |vendor: &Vendor| vendor.profile().runtime_env == variable;
        let served = self
            .container
            .names()
            .filter(|name| context.is_served(name) && !context.is_amount(name));
        let requested =
            served.filter_map(|resource| context.vendor_behind(resource)).find(reads_it);
        if let Some(vendor) = requested {
            let value = imports::value_for_holder(context, self.container, vendor, self.edits)?;
            self.overrule(variable, value.as_deref(), "the device plugin sets it", NO_IMPORT);
        } else if self.container.claimed_vendors().any(|vendor| reads_it(&vendor)) {
            // A claim's CDI spec overrides this. It stands only if the runtime drops that spec.
            self.overrule(variable, Some(off), "its claim names its devices", NO_DEVICE);
        } else {
            self.overrule(variable, Some(off), "it holds no such device", NO_DEVICE);
        }
        Ok(())
    }

    fn feature(&mut self, variable: &'static str, is_read: bool) {
        if is_read || !self.container.original.has_only(variable, None) {
            let why = "it adds device nodes, and `admission.allowedVariables` does not list it";
            self.overrule(variable, Some(""), why, NO_FEATURE);
        }
    }

    fn overrule(
        &mut self,
        variable: &'static str,
        value: Option<&str>,
        why: &str,
        if_unasked: &'static str,
    ) {
        if !self.container.decide_variable(variable, value.map(str::to_owned)) {
            return;
        }
        if self.container.original.has_only(variable, None) {
            if !self.unasked.contains(&if_unasked) {
                self.unasked.push(if_unasked);
            }
        } else {
            let name = quoted(&self.container.original.name);
            self.announce(format!("overruled {variable} in container {name}: {why}"));
        }
    }

    fn remove(&mut self, prefix: &str, why: &str) {
        let original = self.container.original;
        for variable in original.env.iter().map(|variable| &variable.name) {
            if variable.starts_with(prefix) && self.container.remove_variable(variable) {
                let (variable, name) = (quoted(variable), quoted(&original.name));
                self.announce(format!("removed {variable} from container {name}: {why}"));
            }
        }
    }

    fn announce(&mut self, reason: String) {
        self.edits.announce(self.container.place.field(&["env"]), reason);
    }
}
