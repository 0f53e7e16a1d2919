//! What `check` holds against a node, each with its remedy.

use std::collections::BTreeSet;

use serde::Serialize;
use shardgate_core::problem::{Code, Problem};

use crate::command::preview::Preview;
use crate::plan::PlannedDevice;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct CheckFinding {
    pub(super) level: Level,
    code: Code,
    pub(super) message: String,
    pub(super) remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Level {
    Problem,
    /// Pods can run, so it does not affect the exit code.
    Note,
}

pub(super) fn find(preview: &Preview, config_error: Option<Problem>) -> BTreeSet<CheckFinding> {
    let mut problems = preview.source.problems();
    if preview.devices.is_empty() && problems.is_empty() {
        let remedy = "install the vendor's driver, or set --host-root or --driver-root";
        problems.push(Problem::new(Code::DriverMissing, "no device was found", remedy));
    }
    problems.extend(config_error);
    problems.extend(preview.devices.iter().flat_map(|it| of_device(it)));
    problems.extend(preview.host.specs.ignored.clone());
    // `of_device` has reported the devices that are not offered.
    problems.extend(preview.warnings.iter().filter(|it| it.code != Code::NotOffered).cloned());
    problems.into_iter().map(CheckFinding::from).collect()
}

fn of_device(planned: &PlannedDevice) -> impl Iterator<Item = Problem> {
    let device = &planned.layout.device;
    let fault = planned.fault().map(|fault| {
        // This is the same for all of a vendor's devices.
        if fault.code == Code::InjectionUnavailable {
            return fault.context(format!("{} cannot be injected", device.vendor));
        }
        fault.context(format!("{device} is unhealthy"))
    });
    // A mistake is reported once, with its line.
    let withheld = planned.layout.withheld().filter(|why| why.code != Code::InvalidRule);
    let withheld = withheld.map(|why| why.context(format!("{device} is not offered")));
    let of_claims = planned.claim_problem().filter(|_| fault.is_none()).cloned();
    let of_claims = of_claims.map(|why| why.context(format!("{device} can serve no slice")));
    [fault, withheld, of_claims].into_iter().flatten()
}

impl From<Problem> for CheckFinding {
    fn from(Problem { code, cause, remedy }: Problem) -> Self {
        let is_note = matches!(code, Code::Advice | Code::Cordoned);
        let level = if is_note { Level::Note } else { Level::Problem };
        Self { level, code, message: cause, remedy }
    }
}
