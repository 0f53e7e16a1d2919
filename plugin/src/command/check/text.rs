//! The report of `check`, for people.

use std::sync::Arc;

use shardgate_core::text::printable;
use shardgate_core::vendor::Vendor;

use super::problems::{CheckFinding, Level};
use super::{CheckReport, Software};
use crate::command::devices;
use crate::model::Platform;
use crate::plan::PlannedDevice;

pub(super) fn describe(report: &CheckReport, planned: &[Arc<PlannedDevice>]) -> String {
    let facts =
        facts(report).into_iter().map(|(name, value)| format!("{name:<18} {}", printable(&value)));
    let problems =
        report.problems.iter().flat_map(|CheckFinding { level, message, remedy, .. }| {
            let mark = if *level == Level::Problem { "FAIL" } else { "note" };
            [format!("{mark}  {message}"), format!("      -> {remedy}")]
        });
    let is_ready = report.problems.iter().all(|problem| problem.level == Level::Note);
    let verdict = is_ready.then(|| "ok    this node can serve pods".to_owned());
    let sections: [Vec<String>; 4] = [
        facts.collect(),
        Vec::from_iter((!planned.is_empty()).then(|| devices::table(planned))),
        report.injection.iter().cloned().collect(),
        problems.map(|line| printable(&line)).chain(verdict).collect(),
    ];
    let sections = sections.iter().filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n"));
    Vec::from_iter(sections).join("\n\n")
}

fn facts(report: &CheckReport) -> Vec<(String, String)> {
    let mut facts = Vec::new();
    let mut add = |name: &str, value: &str| facts.push((name.to_owned(), value.to_owned()));
    match report.platform {
        Platform::Usual => {}
        Platform::Wsl => add("platform", "WSL2"),
        Platform::Tegra => add("platform", "Jetson"),
        Platform::Gke => add("platform", "GKE"),
    }
    for (vendor, Software { driver, library }) in &report.vendors {
        add(&format!("{vendor} driver"), driver.as_deref().unwrap_or("unknown"));
        let without =
            if vendor.profile().libraries.is_empty() { "none needed" } else { "not on the host" };
        add(&format!("{vendor} library"), library.as_deref().unwrap_or(without));
    }
    if report.vendors.contains_key(&Vendor::Nvidia) {
        add("nvidia toolkit", report.nvidia_toolkit.as_deref().unwrap_or("not found"));
    }
    add(
        "container runtime",
        report.container_runtime.as_deref().unwrap_or("unknown; see --container-runtime"),
    );
    let on = if report.container_runtime.is_some() { "on" } else { "assumed to be on" };
    add("CDI", report.cdi_off.as_deref().unwrap_or(on));
    for (file, spec) in &report.cdi_specs {
        let fresh =
            format!("{file} is fresh, with {} names of kind {}", spec.devices.len(), spec.kind);
        add("CDI spec", spec.stale.as_ref().unwrap_or(&fresh));
    }
    if report.cdi_specs.is_empty() {
        add("CDI spec", "none");
    }
    facts
}
