//! Takes privilege from containers that hold a device: with it, they would see all devices.

use serde_json::json;
use shardgate_core::config::{Action, Rules, Scope};
use shardgate_core::text::quoted;

use super::draft::ContainerDraft;
use super::{Denial, Draft, Mutation};

/// For the containers of an accelerator pod.
pub(super) fn apply(rules: &Rules, draft: &mut Draft<'_>) -> Result<(), Denial> {
    let policy = &rules.privilege;
    for container in draft.containers.iter_mut().filter(|it| it.privileged) {
        let name = &container.original.name;
        match policy.action {
            Action::Keep => {}
            // Whoever allows picking by variable allows that container its privilege.
            _ if !container.selected.is_empty() && !container.is_holder(rules) => {}
            _ if policy.scope == Scope::Container && !container.is_holder(rules) => {
                let name = quoted(name);
                draft.mutation.warn(format!(
                    "container {name} stays privileged, and so sees every device of the node"
                ));
            }
            Action::Deny => return Err(Denial::Privileged(name.clone())),
            Action::Drop => drop(container, &policy.capabilities, &mut draft.mutation)?,
        }
    }
    Ok(())
}

fn drop(
    container: &mut ContainerDraft<'_>,
    granted: &[String],
    mutation: &mut Mutation,
) -> Result<(), Denial> {
    let (place, original) = (container.place, container.original);
    let mut mounts = original.volume_mounts.iter();
    if let Some(mount) = mounts.find(|it| it.mount_propagation.as_deref() == Some("Bidirectional"))
    {
        return Err(Denial::BidirectionalMount {
            container: original.name.clone(),
            mount: mount.name.clone(),
        });
    }
    container.privileged = false;
    // Removed, since a Windows pod may not have the field even as false.
    let path = place.field(&["securityContext", "privileged"]);
    mutation.patch.remove(&path);
    let name = quoted(&original.name);
    mutation.announce(path, format!("removed `privileged` from container {name}: it would see every device of the node, not only its own"));

    let existing = original.added_capabilities();
    let mut all = existing.unwrap_or_default().to_vec();
    let new = Vec::from_iter(granted.iter().filter(|it| !all.contains(it)).cloned());
    if !new.is_empty() {
        let path = place.field(&["securityContext", "capabilities"]);
        mutation.record(path.clone(), format!("granted {} in place of privilege", new.join(", ")));
        all.extend(new);
        match existing {
            Some(_) => mutation.patch.add(&format!("{path}/add"), all),
            None => mutation.patch.add(&path, json!({"add": all})),
        }
    }
    Ok(())
}
