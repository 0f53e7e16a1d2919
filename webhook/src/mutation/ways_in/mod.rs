//! Guards each [`WayIn`] of the vendors' tables, by what a container will hold on its node.

mod mounts;
mod variables;

use std::collections::BTreeSet;
use std::sync::LazyLock;

use shardgate_core::config::{Guard, Slicing};
use shardgate_core::resource::{Kind, VNPU_NUMBER};
use shardgate_core::text::quoted;
use shardgate_core::vendor::{Vendor, WayIn};

pub(super) use self::variables::PRECAUTION;
use crate::admission::{ContainerDraft, Context, Denial, Draft};
use crate::pod::{Pod, pointer};

/// Any vendor's runtime may be on the node, whichever devices the pod asks for.
static OF_ANY_RUNTIME: LazyLock<BTreeSet<WayIn>> = LazyLock::new(|| {
    let needs_no_device = |way: &WayIn| {
        use WayIn::{Annotation, Devices, Feature, RequestMount, Variables};
        matches!(way, Devices { .. } | Variables(_) | Feature(_) | Annotation(_) | RequestMount(_))
    };
    WayIn::all().filter(needs_no_device).collect()
});

pub(super) fn is_guarded(context: &Context<'_>, is_accelerator_pod: bool) -> bool {
    let scope = context.rules.visibility_guard;
    scope == Guard::AllPods || scope == Guard::AcceleratorPods && is_accelerator_pod
}

pub(super) fn guard_containers(
    context: &Context<'_>,
    is_guarded: bool,
    draft: &mut Draft<'_>,
) -> Result<(), Denial> {
    for container in &mut draft.containers {
        let mut ways = of_held_devices(context, container);
        ways.extend(OF_ANY_RUNTIME.iter().filter(|_| is_guarded));
        mounts::check(context, container, &ways)?;
        variables::guard(context, container, &ways, &mut draft.edits);
    }
    Ok(())
}

pub(super) fn remove_annotations(pod: &Pod, draft: &mut Draft<'_>) {
    for key in device_annotations(pod) {
        let path = pointer(["metadata", "annotations", key]);
        draft.edits.remove(&path);
        let reason = format!("removed the annotation {}: it would add devices", quoted(key));
        draft.edits.announce(path, reason);
    }
}

/// The keys of the pod's annotations from which a runtime would add devices.
pub(super) fn device_annotations(pod: &Pod) -> impl Iterator<Item = &str> {
    pod.annotation_keys().filter(|key| {
        let domain = key.split('/').next().unwrap_or_default();
        OF_ANY_RUNTIME.iter().any(|way| matches!(way, WayIn::Annotation(it) if *it == domain))
    })
}

/// The rows that matter only for a device that the container holds. They go by the names that it
/// requests, because a node may still offer a slice that the configuration has dropped.
fn of_held_devices(context: &Context<'_>, container: &ContainerDraft<'_>) -> BTreeSet<WayIn> {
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
        ways.extend(vendor.ways_in().filter(|way| match way {
            WayIn::DevicePath(_) => true,
            WayIn::Quota(_) => is_slice || is_partition,
            WayIn::SlicePath(_) | WayIn::EnforcerPath(_) => is_slice,
            _ => false,
        }));
    }
    ways
}
