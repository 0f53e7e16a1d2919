//! The slices and partitions that the rules cut in advance.

use std::collections::BTreeSet;
use std::fmt;

use shardgate_core::config::{Mode, Size};
use shardgate_core::resource::{self, Kind};
use shardgate_core::vendor::{Partitions, Vendor};

use crate::context::Context;
use crate::denial::Flaw;

/// Of one vendor.
pub(crate) struct OfferedShards<'a> {
    vendor: Vendor,
    /// The smallest comes first.
    pub(crate) sizes: BTreeSet<&'a Size>,
    templates: BTreeSet<&'a str>,
}

impl<'a> OfferedShards<'a> {
    /// Returns `None` if no rule divides this vendor's devices. Another plugin may then serve
    /// the same names, so we leave the requests alone.
    pub(crate) fn of(context: &Context<'a>, vendor: Vendor) -> Option<Self> {
        let mut offered = Self { vendor, sizes: BTreeSet::new(), templates: BTreeSet::new() };
        let mut is_divided = false;
        for rule in context.rules_of(vendor) {
            match (&rule.mode, vendor.profile().partitions) {
                (Mode::Sliced { slices, .. }, _) => offered.sizes.extend(slices),
                (Mode::Partitioned { templates, .. }, Some(Partitions::Templates)) => {
                    offered.templates.extend(templates.iter().map(String::as_str));
                }
                (Mode::Partitioned { .. }, Some(Partitions::Mig)) => {}
                _ => continue,
            }
            is_divided = true;
        }
        is_divided.then_some(offered)
    }

    pub(crate) fn size(&self, name: &str) -> Option<&'a Size> {
        self.sizes.iter().copied().find(|size| size.name == name)
    }

    /// Whether a size or profile is among them. Any other kind is not theirs to judge.
    pub(crate) fn allows(&self, kind: Option<Kind<'_>>) -> bool {
        match kind {
            Some(Kind::Size(name)) => self.size(name).is_some(),
            Some(Kind::Profile(name)) => self.has_mig() || self.templates.contains(name),
            _ => true,
        }
    }

    /// Adds what is on offer to a remedy.
    pub(crate) fn listed_in(&self, flaw: Flaw) -> Flaw {
        Flaw { remedy: format!("{}. On offer: {self}", flaw.remedy), ..flaw }
    }

    /// Only the nodes know their MIG instances, so any MIG profile may exist.
    fn has_mig(&self) -> bool {
        self.vendor.profile().partitions == Some(Partitions::Mig)
    }
}

impl fmt::Display for OfferedShards<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let base = self.vendor.profile().base;
        let sizes = self.sizes.iter().map(|size| format!("{base}.sliced.{size}"));
        let mig = self.has_mig().then_some("mig-<profile>, where a node has one");
        let profiles = self.templates.iter().copied().chain(mig);
        let all = sizes.chain(profiles.map(|profile| resource::partitioned(base, profile)));
        f.write_str(&Vec::from_iter(all).join(", "))
    }
}
