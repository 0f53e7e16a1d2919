//! What admission makes of a pod: a patch, and the reason for each part of it.

use serde::{Deserialize, Serialize};
use shardgate_core::keywords;

use super::{Denial, Patch};

/// The API server passes on only the first 4096 characters of them.
const MAX_WARNINGS: usize = 64;

#[derive(Debug, Default, PartialEq)]
pub struct Mutation {
    pub patch: Patch,
    pub changes: Vec<Change>,
    pub warnings: Vec<String>,
    /// In audit mode, why the pod would have been refused.
    pub would_refuse: Option<String>,
}

/// It never holds a variable's value, since it ends up in logs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub path: String,
    pub reason: String,
}

keywords! {
    pub enum ChangeKind {
        RuntimeClass = "runtime_class",
        GracePeriod = "grace_period",
        Scheduler = "scheduler",
        Privilege = "privilege",
        Resources = "resources",
        Env = "env",
    }
}

impl Change {
    pub fn kind(&self) -> Option<ChangeKind> {
        self.path.split('/').find_map(|field| match field {
            "runtimeClassName" => Some(ChangeKind::RuntimeClass),
            "terminationGracePeriodSeconds" => Some(ChangeKind::GracePeriod),
            "schedulerName" => Some(ChangeKind::Scheduler),
            "securityContext" => Some(ChangeKind::Privilege),
            "resources" => Some(ChangeKind::Resources),
            "env" => Some(ChangeKind::Env),
            _ => None,
        })
    }
}

impl Mutation {
    /// What audit mode makes of an outcome: it changes and refuses nothing.
    pub(super) fn report(outcome: Result<Self, Denial>) -> Self {
        let would_refuse = outcome.as_ref().err().map(Denial::to_string);
        let mut report = Self { patch: Patch::default(), ..outcome.unwrap_or_default() };
        report
            .warnings
            .retain(|warning| !report.changes.iter().any(|it| warning.ends_with(&it.reason)));
        for Change { path, reason } in report.changes.clone() {
            report.warn(format!("audit: would change {path}: {reason}"));
        }
        would_refuse
            .iter()
            .for_each(|reason| report.warn(format!("audit: would refuse: {reason}")));
        Self { would_refuse, ..report }
    }

    pub(super) fn record(&mut self, path: String, reason: impl Into<String>) {
        self.changes.push(Change { path, reason: reason.into() });
    }

    /// Records a change that the pod's author would not expect.
    pub(super) fn announce(&mut self, path: String, reason: String) {
        self.warn(reason.clone());
        self.record(path, reason);
    }

    pub(super) fn warn(&mut self, warning: String) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(format!("shardgate: {warning}"));
        }
    }
}
