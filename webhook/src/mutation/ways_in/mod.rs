//! Guards each [`DeviceAccess`] of the vendors' tables, by what a container will hold on its node.

mod agents;
mod imports;
mod mounts;
mod variables;
mod vendors;

use std::collections::BTreeSet;

use shardgate_core::config::{Slicing, VisibilityGuard};
use shardgate_core::resource::{Kind, VNPU_NUMBER};
use shardgate_core::text::quoted;
use shardgate_core::vendor::{DeviceAccess, Vendor};

use self::agents::is_agent;
use crate::admission::{ContainerDraft, Context, Denial, Draft};
use crate::pod::{Pod, pointer};

/// What the visibility guard covers in one pod.
pub(super) struct Coverage {
    /// The rows of the runtimes that its node may have, whichever devices the pod asks for.
    ways: BTreeSet<DeviceAccess>,
    /// Agents are left alone only in a pod that requests no device.
    spares_agents: bool,
}

impl Coverage {
    pub(super) fn of(context: &Context<'_>, draft: &Draft<'_>, is_accelerator_pod: bool) -> Self {
        let is_guarded = match context.rules.visibility_guard {
            VisibilityGuard::AllPods => true,
            VisibilityGuard::AcceleratorPods => is_accelerator_pod,
            VisibilityGuard::None => false,
        };
        let vendors = if is_guarded { vendors::to_guard(context, draft) } else { BTreeSet::new() };
        let ways = vendors.iter().flat_map(|vendor| vendor.device_access());
        let mut ways = BTreeSet::from_iter(ways.filter(needs_no_device));
        if !vendors.is_empty() {
            // An annotation can name the CDI device of any vendor.
            ways.extend(
                DeviceAccess::all().filter(|way| matches!(way, DeviceAccess::Annotation(_))),
            );
        }
        Self { ways, spares_agents: !is_accelerator_pod }
    }

    pub(super) fn guard_containers(
        &self,
        context: &Context<'_>,
        draft: &mut Draft<'_>,
    ) -> Result<(), Denial> {
        for container in &mut draft.containers {
            if self.spares_agents && is_agent(context, container.original) {
                continue;
            }
            let mut ways = of_held_devices(context, container);
            ways.extend(&self.ways);
            mounts::check(context, container, &ways)?;
            variables::guard(context, container, &ways, &mut draft.edits)?;
        }
        Ok(())
    }

    pub(super) fn remove_annotations(&self, context: &Context<'_>, draft: &mut Draft<'_>) {
        for key in self.device_annotations(context, context.pod) {
            let path = pointer(["metadata", "annotations", key]);
            draft.edits.remove(&path);
            let reason = format!("removed the annotation {}: it would add devices", quoted(key));
            draft.edits.announce(path, reason);
        }
    }

    /// AMD's runtime also reads variables of any name with a certain prefix. No value of ours can
    /// overrule those of an image, so a pod that needs no device must not run under that runtime.
    pub(super) fn remove_needless_class(&self, context: &Context<'_>, draft: &mut Draft<'_>) {
        const PATH: &str = "/spec/runtimeClassName";
        let spec = &context.pod.spec;
        let Some(class) = spec.runtime_class_name.as_deref() else { return };
        let amd = Vendor::Amd.profile();
        let is_amds = Some(class) == amd.runtime_class
            && Vendor::Amd
                .device_access()
                .filter(needs_no_device)
                .all(|way| self.ways.contains(&way));
        if !is_amds
            || !self.spares_agents
            || draft.containers.iter().any(|container| is_agent(context, container.original))
        {
            return;
        }
        draft.edits.remove(PATH);
        if !spec.overhead.is_empty() {
            // It came from the class, and the API server refuses it without one.
            draft.edits.remove("/spec/overhead");
        }
        let why = "the pod requests no device, and its image could take some through that runtime";
        draft.edits.announce(PATH, format!("removed the RuntimeClass {class}: {why}"));
    }

    /// The keys of `pod`'s annotations from which a runtime would add devices to a guarded container.
    pub(super) fn device_annotations<'p>(
        &self,
        context: &Context<'_>,
        pod: &'p Pod,
    ) -> Vec<&'p str> {
        let mut keys = Vec::from_iter(pod.annotation_keys().filter(|key| {
            let domain = key.split('/').next().unwrap_or_default();
            self.ways.iter().any(|way| matches!(way, DeviceAccess::Annotation(it) if *it == domain))
        }));
        if self.spares_agents && !keys.is_empty() {
            agents::drop_their_annotations(context, &mut keys);
        }
        keys
    }
}

fn needs_no_device(way: &DeviceAccess) -> bool {
    use DeviceAccess::{Annotation, Devices, Feature, RequestMount, Variables};
    matches!(way, Devices { .. } | Variables(_) | Feature(_) | Annotation(_) | RequestMount(_))
}

/// The rows that matter only for a device that the container holds. They go by the names that it
/// requests, because a node may still offer a slice that the configuration has dropped.
fn of_held_devices(
    context: &Context<'_>,
    container: &ContainerDraft<'_>,
) -> BTreeSet<DeviceAccess> {
    let requested = container.names().filter_map(|name| {
        let vendor = Vendor::of_resource(name)?;
        let kind = Kind::of(vendor.profile().base, name);
        let is_vnpu = name == VNPU_NUMBER;
        let is_slice =
            matches!(kind, Some(Kind::Size(_))) || is_vnpu && context.slices_vnpus(Slicing::Soft);
        Some((vendor, is_slice, is_vnpu || matches!(kind, Some(Kind::Profile(_)))))
    });
    let claimed = container.claims.iter().map(|held| (held.vendor, held.claim.is_slice(), false));
    let mut ways = BTreeSet::new();
    for (vendor, is_slice, is_partition) in requested.chain(claimed) {
        ways.extend(vendor.device_access().filter(|way| match way {
            DeviceAccess::DevicePath(_) => true,
            DeviceAccess::Quota(_) => is_slice || is_partition,
            DeviceAccess::SlicePath(_) | DeviceAccess::EnforcerPath(_) => is_slice,
            _ => false,
        }));
    }
    ways
}
