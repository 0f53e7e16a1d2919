//! Takes privilege from containers that hold a device, because it exposes all of a node's devices.

use std::path::Path;

use serde_json::json;
use shardgate_core::config::{PrivilegeAction, PrivilegeScope};
use shardgate_core::text::quoted;

use crate::admission::{ContainerDraft, Context, Denial, Draft, Edits};

pub(super) fn apply(context: &Context<'_>, draft: &mut Draft<'_>) -> Result<(), Denial> {
    let policy = &context.rules.privilege;
    for container in draft.containers.iter_mut().filter(|it| it.privileged) {
        let (name, holds_device) = (&container.original.name, container.holds_device(context));
        match policy.action {
            PrivilegeAction::Keep => {}
            // An administrator who allows selection by variable also allows its privilege.
            _ if !container.selected.is_empty() && !holds_device => {}
            _ if policy.scope == PrivilegeScope::Container && !holds_device => {
                let outcome = "stays privileged, and so sees every device of the node";
                draft.edits.warn(format!("container {} {outcome}", quoted(name)));
            }
            PrivilegeAction::Deny => return Err(Denial::Privileged(name.clone())),
            PrivilegeAction::Drop => {
                drop(container, &policy.capabilities, &mut draft.edits)?;
                warn_of_host_nodes(context, container, &mut draft.edits);
            }
        }
    }
    Ok(())
}

fn drop(
    container: &mut ContainerDraft<'_>,
    granted: &[String],
    edits: &mut Edits,
) -> Result<(), Denial> {
    let (place, original) = (container.place, container.original);
    for mount in &original.volume_mounts {
        if mount.mount_propagation.as_deref() == Some("Bidirectional") {
            let (container, mount) = (original.name.clone(), mount.name.clone());
            return Err(Denial::BidirectionalMount { container, mount });
        }
    }
    container.privileged = false;
    // We remove the field, because a Windows pod is invalid even with `privileged: false`.
    let path = place.field(&["securityContext", "privileged"]);
    edits.remove(&path);
    let name = quoted(&original.name);
    let why = "it would see every device of the node, not only its own";
    edits.announce(path, format!("removed `privileged` from container {name}: {why}"));

    let existing = original.added_capabilities();
    let mut all = existing.unwrap_or_default().to_vec();
    let new = Vec::from_iter(granted.iter().filter(|it| !all.contains(it)).cloned());
    if !new.is_empty() {
        let path = place.field(&["securityContext", "capabilities"]);
        edits.record(&path, format!("granted {} in place of privilege", new.join(", ")));
        all.extend(new);
        match existing {
            Some(_) => edits.add(format!("{path}/add"), all),
            None => edits.add(path, json!({"add": all})),
        }
    }
    Ok(())
}

/// The device cgroup lets only a privileged container open nodes that it was not given.
fn warn_of_host_nodes(context: &Context<'_>, container: &ContainerDraft<'_>, edits: &mut Edits) {
    let mounts = container.original.volume_mounts.iter();
    let mut paths = mounts.filter_map(|mount| mount.host_path(&context.host_volumes));
    let is_plain =
        |path: &Path| ["/dev/shm", "/dev/hugepages"].iter().any(|it| path.starts_with(it));
    if let Some(path) = paths.find(|it| Path::new(it).starts_with("/dev") && !is_plain(it.as_ref()))
    {
        edits.warn(format!(
            "without privilege, container {} cannot open the nodes in the host's {}, whatever its \
             capabilities; request them from their own device plugin, such as RDMA's",
            quoted(&container.original.name),
            quoted(&path)
        ));
    }
}
