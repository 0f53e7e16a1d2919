//! `doctor` reads the cluster into a [`Survey`], and runs each of [`CHECKS`] on it.
//!
//! To add a check, write a `fn(&Survey, &mut Findings)` in the file of its subject and list it in
//! [`CHECKS`]. A check does no I/O, so any new fact that it needs goes into `survey.rs`.

mod configuration;
mod dry_run;
mod dynamic;
mod findings;
mod lapses;
mod pending;
mod plugin;
mod quotas;
mod survey;
#[cfg(test)]
mod tests;
mod usage;
mod validation;
mod webhook;

use self::findings::{Finding, Findings, Severity};
use self::survey::Survey;
use crate::cluster::ClusterTarget;
use crate::exit::Exit;
use crate::output::OutputFormat;

type Check = fn(&Survey, &mut Findings);

/// The checks in the order of the report. Scripts match on the names, so they must not change.
const CHECKS: &[(&str, Check)] = &[
    ("configuration", configuration::check),
    ("webhook", webhook::availability),
    ("certificate", webhook::certificate),
    ("runtime classes", webhook::runtime_classes),
    ("plugin", plugin::registration),
    ("other plugins", plugin::other_plugins),
    ("injection", plugin::injection),
    ("devices", plugin::devices),
    ("dynamic", dynamic::check),
    ("usage", usage::check),
    ("guards", lapses::guards),
    ("quotas", quotas::check),
    ("pending pods", pending::check),
];

#[derive(Debug, clap::Args)]
pub(crate) struct DoctorArgs {
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: OutputFormat,
}

pub(crate) async fn run(args: DoctorArgs, target: &ClusterTarget) -> anyhow::Result<Exit> {
    let report = run_checks(&Survey::take(target).await?);
    args.output.print(&report, |report, page| report.iter().for_each(|it| it.describe(page)))?;
    Ok(Exit::finding_if(report.iter().any(|it| it.level == Severity::Problem)))
}

fn run_checks(survey: &Survey) -> Vec<Finding> {
    let mut report = Vec::new();
    for (name, check) in CHECKS {
        let mut findings = Findings::default();
        check(survey, &mut findings);
        report.extend(findings.into_report(name));
    }
    report
}
