//! Presets: ready-made rules that offer each vendor's devices under its plain resource name.

use std::num::NonZeroU16;

use super::admission::Dialect;
use super::matcher::Matcher;
use super::rule::{Enforcer, Mode, Naming, Rule, Scheduling};
use crate::keywords;
use crate::vendor::Vendor;

/// How many claims may share a device under [`Preset::Dynamic`].
pub(super) const DYNAMIC_HOLDERS: NonZeroU16 = NonZeroU16::new(20).unwrap();

keywords! {
    pub(super) enum Preset {
        Whole = "whole",
        Shared = "shared",
        Dynamic = "dynamic",
    }
}

impl Preset {
    /// The rules that follow the administrator's own. `line` is that of the `preset` key.
    pub(super) fn rules(self, line: u64) -> Vec<Rule> {
        let rule =
            |matcher, mode| Rule { line, matcher, mode, names_mode: true, ..Rule::default() };
        let mut with_mig = Matcher::of(Vendor::Nvidia);
        with_mig.mig = Some(true);
        let instances = Mode::Partitioned { templates: Vec::new(), naming: Naming::Vendor };
        let mut rules = vec![rule(with_mig, instances)];
        for vendor in Vendor::ALL {
            let matcher = Matcher::of(*vendor);
            rules.push(match self {
                Self::Shared => Rule {
                    resource: Some(vendor.profile().base.to_owned()),
                    ..rule(matcher, Mode::default())
                },
                Self::Dynamic if vendor.profile().slicer.is_some() => {
                    let enforcer =
                        Enforcer { library: None, required: true, policy: Scheduling::default() };
                    rule(matcher, Mode::Dynamic { holders: DYNAMIC_HOLDERS, enforcer })
                }
                Self::Whole | Self::Dynamic => rule(matcher, Mode::Whole),
            });
        }
        rules
    }

    /// The default of `admission.dialects`.
    pub(super) fn dialects(self) -> Vec<Dialect> {
        match self {
            Self::Whole | Self::Shared => Vec::new(),
            Self::Dynamic => vec![Dialect::Hami],
        }
    }
}
