//! Keeps a holder's `envFrom` from choosing its devices.
//!
//! The kubelet puts `envFrom` over the plugin's variables, and `env` over both. We cannot see what
//! `envFrom` brings, nor know yet which device the container will get. So we give the variable a
//! value that names no device, which works wherever the devices also arrive as nodes or by CDI.

use shardgate_core::resource::Kind;
use shardgate_core::text::quoted;
use shardgate_core::vendor::{Partitions, Vendor};

use super::device_lists::{may_use_variable, spell};
use crate::cluster::{NodeKind, Sighting};
use crate::context::Context;
use crate::corrections::Remarks;
use crate::denial::Flaw;
use crate::target::Recipient;

/// Makes NVIDIA's runtime add the driver's libraries, and no GPU.
const ONLY_THE_DRIVER: &str = "none";

/// The value for the device variable of a container that requests resources of this vendor.
/// `None` leaves the variable to the plugin.
pub(super) fn value_for_holder(
    context: &Context<'_>,
    recipient: &Recipient<'_>,
    vendor: Vendor,
    remarks: &mut Remarks,
) -> Result<Option<String>, Flaw> {
    let profile = vendor.profile();
    let variable = profile.runtime_env;
    // Ascend's runtime also reads the size of a partition from a variable.
    let reads_size = profile.partitions == Some(Partitions::Templates);
    let of_size = if reads_size { profile.quota_variables } else { &[] };
    if !of_size.iter().chain([&variable]).any(|name| recipient.container.may_import(name)) {
        return Ok(None);
    }
    let own = recipient.resources().filter(|it| context.vendor_behind(&it.name) == Some(vendor));
    let own = Vec::from_iter(own);
    let offers_any = |kind: &&NodeKind| own.iter().any(|resource| kind.offers(&resource.name));
    let offering = Vec::from_iter(context.node_kinds().filter(offers_any));
    let is_another_plugins = if offering.is_empty() {
        context.cluster.vendors().get(vendor) == Some(Sighting::Listed)
    } else {
        offering.iter().all(|kind| kind.injection.is_none())
    };
    if is_another_plugins {
        remarks.warn(format!(
            "envFrom of container {} could override {variable}, if the other plugin that serves \
             its devices sets that; give it a prefix",
            quoted(&recipient.container.name)
        ));
        return Ok(None);
    }
    let needs_variable = if offering.is_empty() {
        let has_partition = own.iter().any(|it| matches!(it.kind, Some(Kind::Profile(_))));
        (vendor != Vendor::Nvidia || has_partition) && may_use_variable(context, vendor, false)
    } else {
        offering.iter().any(|kind| own.iter().any(|it| needs_variable(kind, vendor, &it.name)))
    };
    if needs_variable {
        return Err(Flaw::new(
            format!("gets its devices through {variable}, which its `envFrom` could override"),
            "name the keys that it needs under `env`, give `envFrom` a `prefix`, or ask an \
             administrator for `allocation: cdi`",
        ));
    }
    if vendor != Vendor::Nvidia {
        return Ok(profile.runtime_env_off.map(str::to_owned));
    }
    let reports = offering.iter().filter_map(|kind| kind.injection.as_ref());
    let reading =
        reports.filter(|report| own.iter().any(|it| report.by_variable.contains(&it.name)));
    let value = spell(context, vendor, reading, ONLY_THE_DRIVER);
    value.map(Some).map_err(|flaw| flaw.after("has `envFrom`, but"))
}

fn needs_variable(kind: &NodeKind, vendor: Vendor, resource: &str) -> bool {
    match &kind.injection {
        None => true,
        Some(report) if vendor == Vendor::Nvidia => report.by_variable_alone.contains(resource),
        Some(report) => report.by_variable.contains(resource),
    }
}
