//! Guards the variables that the vendors' runtimes and enforcers read.
//!
//! A container's own value overrides the plugin's, and the image's applies if neither sets one.
//! So we remove a variable where the plugin sets it, and turn it off elsewhere.

use std::collections::BTreeSet;

use shardgate_core::text::quoted;
use shardgate_core::vendor::{Vendor, WayIn};

use crate::admission::{ContainerDraft, Context, Edits};

/// The reason for emptying feature variables that the pod did not set.
pub(in crate::mutation) const PRECAUTION: &str =
    "emptied the variables by which an image could add further device nodes";

pub(super) fn guard(
    context: &Context<'_>,
    container: &mut ContainerDraft<'_>,
    ways: &BTreeSet<WayIn>,
    edits: &mut Edits,
) {
    let mut guard = Guard { container, edits, unasked: BTreeSet::new() };
    for way in ways {
        match *way {
            WayIn::Devices { variable, off } => guard.devices(context, variable, off),
            WayIn::Variables(prefix) => {
                guard.remove(prefix, "it would add devices or reserve memory")
            }
            WayIn::Quota(prefix) => guard.remove(prefix, "it would change the quota"),
            WayIn::Feature(name) if !context.allowed_variables.iter().any(|it| it == name) => {
                guard.feature(name)
            }
            _ => {}
        }
    }
    let Guard { container, edits, unasked } = guard;
    let imports_quota =
        |way: &WayIn| matches!(way, WayIn::Quota(prefix) if container.original.may_import(prefix));
    // A claim's limits come by CDI, which overrides `envFrom`.
    if container.claims.is_empty() && ways.iter().any(imports_quota) {
        warn_of_import(container, "its quota", edits);
    }
    for reason in unasked.into_iter().rev() {
        edits.record(container.place.field(&["env"]), reason);
    }
}

struct Guard<'g, 'a> {
    container: &'g mut ContainerDraft<'a>,
    edits: &'g mut Edits,
    /// The reasons for setting variables that the pod did not mention. Each is recorded once.
    unasked: BTreeSet<&'static str>,
}

impl Guard<'_, '_> {
    fn devices(&mut self, context: &Context<'_>, variable: &'static str, off: &str) {
        let served = self.container.names().filter(|resource| context.is_served(resource));
        let mut vendors =
            served.filter_map(Vendor::of_resource).chain(self.container.claimed_vendors());
        let is_held = vendors.any(|vendor| vendor.profile().runtime_env == variable);
        drop(vendors);
        let why = if is_held { "the device plugin sets it" } else { "it holds no such device" };
        let hidden = "told the vendors' runtimes to add no device that the container does not hold";
        self.overrule(variable, (!is_held).then_some(off), why, hidden);
        if self.container.claims.is_empty()
            && !self.container.is_pinned(variable)
            && self.container.original.may_import(variable)
        {
            warn_of_import(self.container, variable, self.edits);
        }
    }

    fn feature(&mut self, variable: &'static str) {
        let why = "it adds device nodes, and `admission.allowedVariables` does not list it";
        self.overrule(variable, Some(""), why, PRECAUTION);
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
            self.unasked.insert(if_unasked);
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

fn warn_of_import(container: &ContainerDraft<'_>, what: &str, edits: &mut Edits) {
    let (name, advice) = (quoted(&container.original.name), "give it a prefix, or use CDI");
    edits.warn(format!("envFrom of container {name} could override {what}; {advice}"));
}
