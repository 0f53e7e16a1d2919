//! Takes privilege from containers that hold a device: with it, they would see all devices.

use shardgate_core::text::quoted;

use super::{Denial, Holder, Mutation};

pub(super) fn drop(holders: &[Holder<'_>], mutation: &mut Mutation) -> Result<(), Denial> {
    for Holder { place, container, .. } in holders.iter().filter(|it| it.container.is_privileged())
    {
        let mut mounts = container.volume_mounts.iter();
        if let Some(mount) =
            mounts.find(|it| it.mount_propagation.as_deref() == Some("Bidirectional"))
        {
            let (container, mount) = (container.name.clone(), mount.name.clone());
            return Err(Denial::BidirectionalMount { container, mount });
        }
        // Removed, since a Windows pod may not have the field even as false.
        mutation.remove(place.field(&["securityContext", "privileged"]));
        mutation.warn(format!(
            "removed `privileged` from container {}: it would see every device of the node, not only its own",
            quoted(&container.name)
        ));
    }
    Ok(())
}
