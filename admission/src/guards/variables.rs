//! Guards the variables that the vendors' runtimes and enforcers read.
//!
//! A container's own value overrides the plugin's, and the image's applies if neither sets one.
//! So we remove a variable where the plugin sets it, and turn it off elsewhere.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use shardgate_core::text::quoted;
use shardgate_core::vendor::{DeviceAccess, Vendor};

use super::device_lists::DeviceList;
use super::imports;
use crate::context::Context;
use crate::corrections::{Change, ChangeKind, Corrections, Patch, Remarks};
use crate::denial::Denial;
use crate::pod::PodContainer;
use crate::target::Recipient;

const NO_DEVICE: &str = "turned off the devices that it does not hold";
const NO_IMPORT: &str = "kept envFrom from choosing devices";
const NO_FEATURE: &str = "turned off further device nodes";

/// The value that one variable must have.
struct GuardedValue {
    /// `None` means that it must not be set.
    value: Option<String>,
    /// For the author who set it to something else.
    why: &'static str,
    /// For the author who did not mention it.
    if_unasked: &'static str,
}

/// How a container's `env` changes.
struct EnvEdits<'a> {
    container: PodContainer<'a>,
    /// The new value of each wrong variable, or `None` to remove it.
    wrong: BTreeMap<&'a str, Option<String>>,
    changes: Vec<Change>,
    /// The reasons for setting variables that the pod did not mention.
    unasked: Vec<&'static str>,
}

/// A variable that is in `lists` gets that value, and no guard's.
pub(super) fn guard(
    context: &Context<'_>,
    recipient: &Recipient<'_>,
    access: &BTreeSet<DeviceAccess>,
    lists: Vec<DeviceList>,
    corrections: &mut Corrections,
) -> Result<(), Denial> {
    let container = recipient.container;
    let mut edits =
        EnvEdits { container, wrong: BTreeMap::new(), changes: Vec::new(), unasked: Vec::new() };
    let mut listed = BTreeSet::new();
    for list in lists {
        // Two vendors can read one variable.
        if listed.insert(list.variable) {
            edits.list(list);
        }
    }
    for row in access {
        match *row {
            DeviceAccess::Devices { variable, off } if !listed.contains(variable) => {
                let guarded = devices(context, recipient, variable, off, &mut corrections.remarks)?;
                edits.require(variable, guarded);
            }
            DeviceAccess::Feature(name) if must_turn_off(context, recipient, name) => {
                let why = "it adds device nodes, and `admission.allowedVariables` does not list it";
                let value = Some(String::new());
                edits.require(name, GuardedValue { value, why, if_unasked: NO_FEATURE });
            }
            DeviceAccess::Variables(prefix) => {
                edits.forbid(prefix, &listed, "it would add devices or reserve memory");
            }
            DeviceAccess::Quota(prefix) => {
                edits.forbid(prefix, &listed, "it would change the quota")
            }
            _ => {}
        }
    }
    edits.write(&mut corrections.patch);
    if !edits.unasked.is_empty() {
        edits.changes.push(edits.change(edits.unasked.join("; ")));
    }
    corrections.changes.extend(edits.changes);
    Ok(())
}

fn devices(
    context: &Context<'_>,
    recipient: &Recipient<'_>,
    variable: &str,
    off: &str,
    remarks: &mut Remarks,
) -> Result<GuardedValue, Denial> {
    let reads_it = |vendor: &Vendor| vendor.profile().runtime_env == variable;
    let served = recipient.resources().filter(|it| context.is_served(it) && !it.is_amount());
    if let Some(vendor) = served.filter_map(|it| context.vendor_behind(&it.name)).find(reads_it) {
        let value = imports::value_for_holder(context, recipient, vendor, remarks)
            .map_err(|flaw| flaw.of_container(&recipient.container.name))?;
        return Ok(GuardedValue { value, why: "the device plugin sets it", if_unasked: NO_IMPORT });
    }
    // A claim's CDI spec overrides this. It stands only if the runtime drops that spec.
    let has_claim = recipient.claims().any(|claim| reads_it(&claim.vendor));
    let why = if has_claim { "its claim names its devices" } else { "it holds no such device" };
    Ok(GuardedValue { value: Some(off.to_owned()), why, if_unasked: NO_DEVICE })
}

/// NVIDIA's runtime ignores its feature variables in a container that gets no device from it, so
/// there we spare the bytes of overruling the image.
fn must_turn_off(context: &Context<'_>, recipient: &Recipient<'_>, feature: &str) -> bool {
    let mut vendors = recipient.targets.iter().filter_map(|target| target.runtime_vendor(context));
    let is_read =
        vendors.any(|it| it.profile().runtime_env == Vendor::Nvidia.profile().runtime_env);
    let is_allowed = context.rules.allowed_variables.iter().any(|allowed| allowed == feature);
    !is_allowed && (is_read || recipient.container.sets(feature))
}

impl<'a> EnvEdits<'a> {
    fn list(&mut self, DeviceList { variable, value, reason }: DeviceList) {
        if !self.container.has_only(variable, Some(&value)) {
            self.wrong.insert(variable, Some(value));
            self.changes.push(self.change(reason));
        }
    }

    fn require(
        &mut self,
        variable: &'a str,
        GuardedValue { value, why, if_unasked }: GuardedValue,
    ) {
        if self.container.has_only(variable, value.as_deref()) {
            return;
        }
        self.wrong.insert(variable, value);
        if self.container.sets(variable) {
            let name = quoted(&self.container.name);
            let reason = format!("overruled {variable} in container {name}: {why}");
            self.changes.push(self.change(reason).overruling());
        } else if !self.unasked.contains(&if_unasked) {
            self.unasked.push(if_unasked);
        }
    }

    fn forbid(&mut self, prefix: &str, listed: &BTreeSet<&str>, why: &str) {
        let names = self.container.spec.env.iter().map(|variable| variable.name.as_str());
        for variable in names.filter(|name| name.starts_with(prefix) && !listed.contains(name)) {
            if self.wrong.insert(variable, None).is_none() {
                let name = quoted(&self.container.name);
                let reason = format!("removed {} from container {name}: {why}", quoted(variable));
                self.changes.push(self.change(reason).overruling());
            }
        }
    }

    fn change(&self, reason: String) -> Change {
        ChangeKind::Env.at(self.container.field(&["env"]), reason)
    }

    fn write(&self, patch: &mut Patch) {
        let path = self.container.field(&["env"]);
        // Removing from the back keeps the indexes of the remaining entries valid.
        for (index, variable) in self.container.env.iter().enumerate().rev() {
            if self.wrong.contains_key(variable.name.as_str()) {
                patch.remove(format!("{path}/{index}"));
            }
        }
        let set = self.wrong.iter().filter(|(_, value)| value.is_some());
        let entries = set.map(|(name, value)| json!({"name": name, "value": value})).collect();
        patch.append(&path, !self.container.env.is_empty(), entries);
    }
}
