//! What `check` holds against a node, each with its remedy.

use std::collections::BTreeSet;

use serde::Serialize;
use shardgate_core::reason::{Code, Reason};

use crate::command::preview::Preview;
use crate::plan::PlannedDevice;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Problem {
    pub(super) level: Level,
    code: Code,
    pub(super) message: String,
    pub(super) remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Level {
    Problem,
    /// Pods can run, so it does not affect the exit code.
    Note,
}

pub(super) fn find(preview: &Preview, config_error: Option<String>) -> BTreeSet<Problem> {
    let mut reasons = preview.source.problems();
    if preview.devices.is_empty() && reasons.is_empty() {
        let text =
            "no device was found; install the vendor's driver, or set --host-root or --driver-root";
        reasons.push(Code::DriverMissing.with(text));
    }
    reasons.extend(config_error.map(|error| Code::InvalidRule.with(error)));
    reasons.extend(preview.devices.iter().flat_map(of_device));
    reasons.extend(preview.host.specs.ignored.iter().map(|text| Code::Advice.with(text)));
    // `of_device` has reported the devices that are not offered.
    reasons.extend(preview.warnings.iter().filter(|it| it.code != Code::NotOffered).cloned());
    reasons.iter().map(Problem::from).collect()
}

fn of_device(planned: &PlannedDevice) -> impl Iterator<Item = Reason> {
    let device = &planned.layout.device;
    let fault = planned.fault().map(|fault| match fault.code {
        // This is the same for all of a vendor's devices.
        Code::InjectionUnavailable => fault.code.with(format!("{} cannot be injected: {fault}", device.vendor)),
        code if device.fault_id.is_some() => code.with(format!(
            "{device} is unhealthy: {fault}; reboot the node, or reset the device and run `kubectl shardgate clear-fault`"
        )),
        code => code.with(format!("{device} is unhealthy: {fault}")),
    });
    // A mistake is reported once, with its line.
    let withheld = planned.layout.withheld().filter(|why| why.code != Code::InvalidRule);
    fault
        .into_iter()
        .chain(withheld.map(|why| why.code.with(format!("{device} is not offered: {why}"))))
}

impl From<&Reason> for Problem {
    fn from(Reason { text, code }: &Reason) -> Self {
        let level = if matches!(code, Code::Advice | Code::Cordoned) {
            Level::Note
        } else {
            Level::Problem
        };
        let (message, remedy) = match text.split_once("; ") {
            Some((message, remedy)) => (message, Some(remedy)),
            None => (text.as_str(), (*code != Code::Advice).then(|| code.remedy())),
        };
        Self { level, code: *code, message: message.to_owned(), remedy: remedy.map(str::to_owned) }
    }
}
