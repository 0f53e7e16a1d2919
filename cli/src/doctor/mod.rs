//! `doctor`: why it does not work. The `survey` does all the asking, and the checks only read it.

mod pending;
mod plugin;
mod probe;
mod survey;
#[cfg(test)]
mod tests;
mod webhook;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use self::survey::Survey;
use crate::Verdict;
use crate::cluster::Target;
use crate::output::{BAD, BOLD, Format, GOOD, ODD, PLAIN, Page, some_of};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    message: String,
    remedy: Option<String>,
    /// The nodes or pods of which it is true.
    subjects: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Problem,
    /// Worth knowing, and maybe intended.
    Note,
    Ok,
}

/// What one check has found. The same words about many nodes make one finding.
#[derive(Default)]
struct Findings(BTreeMap<(Level, String, Option<String>), BTreeSet<String>>);

impl Findings {
    /// `subject` is empty for the cluster as a whole.
    fn add(&mut self, level: Level, subject: &str, message: String, remedy: Option<String>) {
        let subjects = self.0.entry((level, message, remedy)).or_default();
        subjects.extend((!subject.is_empty()).then(|| subject.to_owned()));
    }

    fn problem(&mut self, subject: &str, message: impl Into<String>, remedy: impl Into<String>) {
        self.add(Level::Problem, subject, message.into(), Some(remedy.into()));
    }

    fn note(&mut self, subject: &str, message: impl Into<String>, remedy: impl Into<String>) {
        self.add(Level::Note, subject, message.into(), Some(remedy.into()));
    }

    /// Says that all is well, unless a problem has been found.
    fn otherwise(&mut self, message: impl Into<String>) {
        if self.0.keys().all(|(level, ..)| *level != Level::Problem) {
            self.add(Level::Ok, "", message.into(), None);
        }
    }
}

type Check = fn(&Survey, &mut Findings);

const CHECKS: [(&str, Check); 9] = [
    ("configuration", configuration),
    ("webhook", webhook::answers),
    ("certificate", webhook::certificate),
    ("runtime classes", webhook::classes),
    ("plugin", plugin::registered),
    ("other plugins", plugin::alone),
    ("injection", plugin::injection),
    ("devices", plugin::devices),
    ("pending pods", pending::check),
];

pub(crate) async fn run(args: Args, target: &Target) -> anyhow::Result<Verdict> {
    let findings = examine(&Survey::take(target).await?);
    args.output.print(&findings, |findings, page| describe(findings, page))?;
    Ok(Verdict::finding_if(findings.iter().any(|it| it.level == Level::Problem)))
}

fn examine(survey: &Survey) -> Vec<Finding> {
    let mut all = Vec::new();
    for (check, run) in CHECKS {
        let mut findings = Findings::default();
        run(survey, &mut findings);
        all.extend(findings.0.into_iter().map(|((level, message, remedy), subjects)| Finding {
            check,
            level,
            message,
            remedy,
            subjects: subjects.into_iter().collect(),
        }));
    }
    all
}

fn configuration(survey: &Survey, findings: &mut Findings) {
    if survey.namespace.is_none() {
        let remedy = "install it, or see --context and --shardgate-namespace";
        return findings.problem("", "Shardgate is not installed here", remedy);
    }
    let remedy = format!(
        "correct it with `helm upgrade` or `{} edit configmap shardgate`. Running pods keep the last good one; one that restarts may not",
        survey.kubectl()
    );
    if let Some(error) = &survey.config_error {
        return findings.problem("", error, remedy);
    }
    for resource in &survey.unmatched {
        let message = format!("it names {resource}, but such pods are not sent to the webhook");
        findings.problem("", message, "make the same edit with `helm upgrade`");
    }
    for (pod, status) in survey.webhooks() {
        status.config_error.iter().for_each(|error| findings.problem(pod, error, &remedy));
    }
    for (node, status) in survey.plugins() {
        let errors = status.config_error.iter().chain(&status.inventory_error);
        errors.for_each(|error| findings.problem(node, error, &remedy));
    }
    findings.otherwise("accepted");
}

fn describe(findings: &[Finding], page: &mut Page) {
    for Finding { check, level, message, remedy, subjects } in findings {
        let mark = match level {
            Level::Problem => (BAD, "FAIL  "),
            Level::Note => (ODD, "note  "),
            Level::Ok => (GOOD, "ok    "),
        };
        let about = some_of(subjects);
        let about = if about.is_empty() { ": ".to_owned() } else { format!(" ({about}): ") };
        page.line([mark, (BOLD, *check), (PLAIN, &about), (PLAIN, message)]);
        remedy.iter().for_each(|remedy| page.line([(PLAIN, "      -> "), (PLAIN, remedy)]));
    }
}

/// `3 nodes`, or `1 node`.
fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
