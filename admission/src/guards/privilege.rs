//! Takes privilege from containers that hold a device, because it exposes all of a node's devices.

use std::path::Path;

use serde_json::json;
use shardgate_core::config::{PrivilegeAction, PrivilegeScope};
use shardgate_core::text::quoted;

use crate::context::Context;
use crate::corrections::{ChangeKind, Corrections};
use crate::denial::{Denial, Refusal};
use crate::pod::PodContainer;
use crate::target::Recipient;

/// For a container of an accelerator pod. Returns whether it stays privileged.
pub(super) fn guard(
    context: &Context<'_>,
    recipient: &Recipient<'_>,
    corrections: &mut Corrections,
) -> Result<bool, Denial> {
    let container = recipient.container;
    if !container.is_privileged() {
        return Ok(false);
    }
    let policy = &context.rules.privilege;
    let name = quoted(&container.name);
    let holds_device = recipient.holds_device(context);
    match policy.action {
        PrivilegeAction::Keep => Ok(true),
        // An administrator who allows selection by variable also allows its privilege.
        _ if !holds_device && recipient.uncounted().next().is_some() => Ok(true),
        _ if !holds_device && policy.scope == PrivilegeScope::Container => {
            let outcome = "stays privileged, and so sees every device of the node";
            corrections.warn(format!("container {name} {outcome}"));
            Ok(true)
        }
        PrivilegeAction::Deny => Err(Refusal::Privileged.with(
            format!(
                "container {name} may not be privileged in an accelerator pod, because it would see \
                 every device of the node"
            ),
            "remove `privileged`, and add the capabilities that it needs",
        )),
        PrivilegeAction::Drop => {
            drop(container, corrections)?;
            grant(container, &policy.capabilities, corrections);
            warn_of_host_nodes(context, container, corrections);
            Ok(false)
        }
    }
}

fn drop(container: PodContainer<'_>, corrections: &mut Corrections) -> Result<(), Denial> {
    let name = quoted(&container.name);
    let mut mounts = container.volume_mounts.iter();
    if let Some(mount) = mounts.find(|it| it.mount_propagation.as_deref() == Some("Bidirectional"))
    {
        return Err(Refusal::BidirectionalMount.with(
            format!(
                "container {name} cannot be privileged, because it would see every device of the \
                 node, but its Bidirectional mount {} needs privilege",
                quoted(&mount.name)
            ),
            "use `mountPropagation: HostToContainer`, or ask an administrator for \
             `privilege.action: keep` in this namespace",
        ));
    }
    // We remove the field, because a Windows pod is invalid even with `privileged: false`.
    let path = container.field(&["securityContext", "privileged"]);
    corrections.patch.remove(&path);
    let why = "it would see every device of the node, not only its own";
    let reason = format!("removed `privileged` from container {name}: {why}");
    corrections.record(ChangeKind::Privilege.at(path, reason).overruling());
    Ok(())
}

fn grant(container: PodContainer<'_>, capabilities: &[String], corrections: &mut Corrections) {
    let existing = container.added_capabilities();
    let mut all = existing.unwrap_or_default().to_vec();
    let new = Vec::from_iter(capabilities.iter().filter(|it| !all.contains(it)).cloned());
    if new.is_empty() {
        return;
    }
    let path = container.field(&["securityContext", "capabilities"]);
    let reason = format!("granted {} in place of privilege", new.join(", "));
    corrections.record(ChangeKind::Privilege.at(&path, reason));
    all.extend(new);
    match existing {
        Some(_) => corrections.patch.add(format!("{path}/add"), all),
        None => corrections.patch.add(path, json!({"add": all})),
    }
}

/// The device cgroup lets only a privileged container open nodes that it was not given.
fn warn_of_host_nodes(
    context: &Context<'_>,
    container: PodContainer<'_>,
    corrections: &mut Corrections,
) {
    let has_nodes = |path: &String| {
        let is_below = |directory: &str| Path::new(path).starts_with(directory);
        is_below("/dev") && !is_below("/dev/shm") && !is_below("/dev/hugepages")
    };
    let mounts = container.volume_mounts.iter();
    if let Some(path) = mounts.filter_map(|it| it.host_path(&context.host_volumes)).find(has_nodes)
    {
        corrections.warn(format!(
            "without privilege, container {} cannot open the nodes in the host's {}, whatever its \
             capabilities; request them from their own device plugin, such as RDMA's",
            quoted(&container.name),
            quoted(&path)
        ));
    }
}
