//! What a container gets. The patch, the guards, the charge and the warnings all go by this.

use std::rc::Rc;

use shardgate_core::vendor::Vendor;

use crate::claim::HeldClaim;
use crate::context::Context;
use crate::pod::PodContainer;
use crate::request::{ListedDevices, Resource};

pub(crate) enum Target<'a> {
    /// The scheduler counts it, and a device plugin serves it.
    Resource(Resource<'a>),
    /// The scheduler fits it into a `dynamic` device.
    Claim(Rc<HeldClaim>),
    /// Only the vendor's variable names the devices, so nobody counts them.
    Variable(Vendor, ListedDevices),
}

/// A container with its targets, which may be none.
pub(crate) struct Recipient<'a> {
    pub(crate) container: PodContainer<'a>,
    pub(crate) targets: Vec<Target<'a>>,
}

impl Target<'_> {
    /// The vendor whose runtime adds its devices, even if another plugin serves them.
    pub(crate) fn runtime_vendor(&self, context: &Context<'_>) -> Option<Vendor> {
        match self {
            Self::Resource(resource) => context.vendor_behind(&resource.name),
            Self::Claim(claim) => Some(claim.vendor),
            Self::Variable(vendor, _) => Some(*vendor),
        }
    }

    /// The base name of its family, or `None` if it does not count as an accelerator.
    fn family<'c>(&self, context: &Context<'c>) -> Option<&'c str> {
        match self {
            Self::Resource(resource) => context.family_of(&resource.name),
            Self::Claim(claim) => Some(claim.vendor.profile().base),
            Self::Variable(vendor, _) => Some(vendor.profile().base),
        }
    }
}

impl<'a> Recipient<'a> {
    /// The first target decides the RuntimeClass, so the order must not depend on the spelling.
    pub(crate) fn new(container: PodContainer<'a>, mut targets: Vec<Target<'a>>) -> Self {
        targets.sort_by_cached_key(|target| match target {
            Target::Resource(resource) => (0, resource.name.clone()),
            Target::Variable(vendor, _) => (1, vendor.to_string()),
            Target::Claim(claim) => (2, claim.vendor.to_string()),
        });
        Self { container, targets }
    }

    pub(crate) fn resources(&self) -> impl Iterator<Item = &Resource<'a>> {
        self.targets.iter().filter_map(|target| match target {
            Target::Resource(resource) => Some(resource),
            _ => None,
        })
    }

    pub(crate) fn claims(&self) -> impl Iterator<Item = &HeldClaim> {
        self.targets.iter().filter_map(|target| match target {
            Target::Claim(claim) => Some(&**claim),
            _ => None,
        })
    }

    /// The devices that it gets through a variable alone.
    pub(crate) fn uncounted(&self) -> impl Iterator<Item = (Vendor, &ListedDevices)> {
        self.targets.iter().filter_map(|target| match target {
            Target::Variable(vendor, listed) => Some((*vendor, listed)),
            _ => None,
        })
    }

    /// Whether it gets an accelerator that the scheduler counts.
    pub(crate) fn holds_device(&self, context: &Context<'_>) -> bool {
        let mut counted = self.targets.iter().filter(|it| !matches!(it, Target::Variable(..)));
        counted.any(|target| target.family(context).is_some())
    }
}

/// The base names of the accelerators that a pod gets, in the order of its containers. A pod with
/// any is an accelerator pod.
pub(crate) fn families<'c>(context: &Context<'c>, recipients: &[Recipient<'_>]) -> Vec<&'c str> {
    let targets = recipients.iter().flat_map(|recipient| &recipient.targets);
    let mut families = Vec::new();
    for family in targets.filter_map(|target| target.family(context)) {
        if !families.contains(&family) {
            families.push(family);
        }
    }
    families
}
