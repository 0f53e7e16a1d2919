//! Which rows of [`DeviceAccess`] are guarded in a pod, and the guards on the pod as a whole.

use std::collections::BTreeSet;

use shardgate_core::config::{Slicing, VisibilityGuard};
use shardgate_core::resource::Kind;
use shardgate_core::text::quoted;
use shardgate_core::vendor::{DeviceAccess, Vendor};

use super::agents::{self, is_agent};
use crate::context::Context;
use crate::corrections::{ChangeKind, Corrections};
use crate::pod::{ReviewedPod, pointer};
use crate::target::Recipient;

pub(crate) struct Coverage {
    /// The rows of the runtimes that its node may have, whichever devices the pod asks for.
    access: BTreeSet<DeviceAccess>,
    /// Agents are left alone only in another pod.
    pub(super) is_accelerator_pod: bool,
}

impl Coverage {
    pub(super) fn of(context: &Context<'_>, families: &[&str], is_accelerator_pod: bool) -> Self {
        let is_guarded = match context.rules.visibility_guard {
            VisibilityGuard::AllPods => true,
            VisibilityGuard::AcceleratorPods => is_accelerator_pod,
            VisibilityGuard::None => false,
        };
        let vendors = if is_guarded { vendors(context, families) } else { BTreeSet::new() };
        let rows = vendors.iter().flat_map(|vendor| vendor.device_access());
        let mut access = BTreeSet::from_iter(rows.filter(needs_no_device));
        if !vendors.is_empty() {
            // An annotation can name the CDI device of any vendor.
            access
                .extend(DeviceAccess::all().filter(|it| matches!(it, DeviceAccess::Annotation(_))));
        }
        Self { access, is_accelerator_pod }
    }

    /// For a pod that exists, whose requests need not be valid by today's rules.
    pub(crate) fn of_stored(context: &Context<'_>) -> Self {
        let families = Vec::from_iter(context.requested_families());
        Self::of(context, &families, context.asks_for_devices())
    }

    /// Adds the rows that matter only for a device that the container holds. They go by the names
    /// that it requests, because a node may still offer a slice that the configuration has dropped.
    pub(super) fn of_container(
        &self,
        context: &Context<'_>,
        recipient: &Recipient<'_>,
    ) -> BTreeSet<DeviceAccess> {
        let mut access = self.access.clone();
        let mut add = |vendor: Vendor, is_slice: bool, is_partition: bool| {
            access.extend(vendor.device_access().filter(|row| match row {
                DeviceAccess::DevicePath(_) => true,
                DeviceAccess::Quota(_) => is_slice || is_partition,
                DeviceAccess::SlicePath(_) | DeviceAccess::EnforcerPath(_) => is_slice,
                _ => false,
            }));
        };
        for resource in recipient.resources() {
            let Some(vendor) = resource.vendor else { continue };
            let is_slice = matches!(resource.kind, Some(Kind::Size(_)))
                || resource.is_vnpu() && context.slices_vnpus(Slicing::Soft);
            let is_partition =
                matches!(resource.kind, Some(Kind::Profile(_))) || resource.is_vnpu();
            add(vendor, is_slice, is_partition);
        }
        recipient.claims().for_each(|claim| add(claim.vendor, claim.spec.is_slice(), false));
        access
    }

    pub(super) fn remove_annotations(&self, context: &Context<'_>, corrections: &mut Corrections) {
        for key in self.device_annotations(context, context.pod) {
            let path = pointer(["metadata", "annotations", key]);
            corrections.patch.remove(&path);
            let reason = format!("removed the annotation {}: it would add devices", quoted(key));
            corrections.record(ChangeKind::Annotation.at(path, reason).overruling());
        }
    }

    /// AMD's runtime also reads variables of any name with a certain prefix. No value of ours can
    /// overrule those of an image, so a pod that needs no device must not run under that runtime.
    pub(super) fn remove_needless_class(
        &self,
        context: &Context<'_>,
        corrections: &mut Corrections,
    ) {
        const PATH: &str = "/spec/runtimeClassName";
        let spec = &context.pod.spec;
        let Some(class) = spec.runtime_class_name.as_deref() else { return };
        let mut amds_rows = Vendor::Amd.device_access().filter(needs_no_device);
        let is_amds = Some(class) == Vendor::Amd.profile().runtime_class
            && amds_rows.all(|row| self.access.contains(&row));
        if !is_amds
            || self.is_accelerator_pod
            || context.pod.containers().any(|container| is_agent(context, container))
        {
            return;
        }
        corrections.patch.remove(PATH);
        if !spec.overhead.is_empty() {
            // It came from the class, and the API server refuses it without one.
            corrections.patch.remove("/spec/overhead");
        }
        let why = "the pod requests no device, and its image could take some through that runtime";
        let reason = format!("removed the RuntimeClass {class}: {why}");
        corrections.record(ChangeKind::RuntimeClass.at(PATH, reason).overruling());
    }

    /// The keys of `pod`'s annotations from which a runtime would add devices to a guarded container.
    pub(crate) fn device_annotations<'p>(
        &self,
        context: &Context<'_>,
        pod: &'p ReviewedPod,
    ) -> Vec<&'p str> {
        let adds_devices = |key: &&str| {
            let domain = key.split('/').next().unwrap_or_default();
            self.access
                .iter()
                .any(|row| matches!(row, DeviceAccess::Annotation(it) if *it == domain))
        };
        let mut keys =
            Vec::from_iter(pod.annotations().map(|(key, _)| &**key).filter(adds_devices));
        if !self.is_accelerator_pod && !keys.is_empty() {
            agents::drop_their_annotations(context, &mut keys);
        }
        keys
    }
}

fn needs_no_device(row: &DeviceAccess) -> bool {
    use DeviceAccess::{Annotation, Devices, Feature, RequestMount, Variables};
    matches!(row, Devices { .. } | Variables(_) | Feature(_) | Annotation(_) | RequestMount(_))
}

/// The vendors whose runtimes the pod could meet. Each costs every container a variable, so the
/// others are not guarded.
fn vendors(context: &Context<'_>, families: &[&str]) -> BTreeSet<Vendor> {
    let all = Vendor::ALL.iter().copied();
    if context.nodes().is_none() {
        return all.collect();
    }
    let seen = context.cluster.vendors();
    let has_class = |vendor: Vendor| {
        let class = vendor.profile().runtime_class;
        class.is_some_and(|name| context.cluster.runtime_classes.get(name).is_some())
    };
    let mut vendors = context.config.configured_vendors();
    vendors.extend(all.filter(|vendor| seen.get(*vendor).is_some() || has_class(*vendor)));
    vendors.extend(families.iter().filter_map(|family| context.vendor_behind(family)));
    vendors.extend(context.rules.runtime_class.families().filter_map(Vendor::of_resource));
    vendors
}
