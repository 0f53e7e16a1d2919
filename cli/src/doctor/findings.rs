//! What the checks report, and how it is printed.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use shardgate_core::problem::Problem;
use shardgate_core::text::some_of;

use crate::output::{BAD, BOLD, GOOD, ODD, PLAIN, Page};

/// The subject of a finding that concerns no particular node or pod.
pub(super) const CLUSTER: &str = "";

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub(super) check: &'static str,
    pub(super) level: Severity,
    pub(super) message: String,
    pub(super) remedy: Option<String>,
    /// The nodes or pods that the message applies to.
    subjects: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Severity {
    Problem,
    /// The state may be intended, so it does not affect the exit code.
    Note,
    Ok,
}

/// Collects the results of one check. The same message about many nodes becomes one finding.
#[derive(Default)]
pub(super) struct Findings(BTreeMap<(Severity, String, Option<String>), BTreeSet<String>>);

impl Findings {
    pub(super) fn add(
        &mut self,
        level: Severity,
        subject: &str,
        message: &str,
        remedy: Option<&str>,
    ) {
        let subjects = self.0.entry((level, message.into(), remedy.map(Into::into))).or_default();
        if subject != CLUSTER {
            subjects.insert(subject.to_owned());
        }
    }

    pub(super) fn problem(&mut self, subject: &str, message: &str, remedy: &str) {
        self.add(Severity::Problem, subject, message, Some(remedy));
    }

    pub(super) fn note(&mut self, subject: &str, message: &str, remedy: &str) {
        self.add(Severity::Note, subject, message, Some(remedy));
    }

    pub(super) fn report<C>(&mut self, level: Severity, subject: &str, problem: Problem<C>) {
        self.add(level, subject, &problem.cause, Some(&problem.remedy));
    }

    /// Reports success, unless the check has already found a problem.
    pub(super) fn otherwise_ok(&mut self, message: &str) {
        if self.0.keys().all(|(level, ..)| *level != Severity::Problem) {
            self.add(Severity::Ok, CLUSTER, message, None);
        }
    }

    pub(super) fn into_report(self, check: &'static str) -> impl Iterator<Item = Finding> {
        let finding = move |((level, message, remedy), subjects)| Finding {
            check,
            level,
            message,
            remedy,
            subjects,
        };
        self.0.into_iter().map(finding)
    }
}

impl Finding {
    pub(super) fn describe(&self, page: &mut Page) {
        let mark = match self.level {
            Severity::Problem => (BAD, "FAIL  "),
            Severity::Note => (ODD, "note  "),
            Severity::Ok => (GOOD, "ok    "),
        };
        let about = some_of(&self.subjects);
        let about = if about.is_empty() { ": ".to_owned() } else { format!(" ({about}): ") };
        page.line([mark, (BOLD, self.check), (PLAIN, &about), (PLAIN, &self.message)]);
        if let Some(remedy) = &self.remedy {
            page.line([(PLAIN, "      -> "), (PLAIN, remedy)]);
        }
    }
}
