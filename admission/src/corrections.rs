//! How a pod differs from what it must be. Mutation makes a patch of the differences, and
//! validation refuses the pod for them.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;
use shardgate_core::keywords;
use shardgate_core::pod::ListedChange;
use shardgate_core::problem::Problem;

/// The API server passes on only the first 4096 characters of warnings, so more would be lost.
pub(crate) const MAX_WARNINGS: usize = 64;

#[derive(Default)]
pub(crate) struct Corrections {
    pub(crate) patch: Patch,
    pub(crate) changes: Vec<Change>,
    /// Ours, to be set if the pod changes at all.
    pub(crate) annotations: BTreeMap<&'static str, String>,
    pub(crate) remarks: Remarks,
}

/// A changed field. Changes end up in logs, so the reason must never quote a variable's value.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub kind: ChangeKind,
    pub path: String,
    pub reason: String,
    /// Whether it undoes something that the author wrote, which they are then warned of.
    pub overrules: bool,
}

keywords! {
    /// In the order in which changes are listed.
    pub enum ChangeKind {
        Resources = "resources",
        Claim = "claim",
        Scheduler = "scheduler",
        RuntimeClass = "runtime_class",
        Toleration = "toleration",
        Privilege = "privilege",
        GracePeriod = "grace_period",
        Env = "env",
        Annotation = "annotation",
    }
}

/// The warnings that are not about a change.
#[derive(Default)]
pub(crate) struct Remarks {
    pub(crate) lines: Vec<String>,
    /// The first reason why no node can take the pod.
    pub(crate) shortage: Option<String>,
}

/// A JSON Patch.
#[derive(Debug, Default, PartialEq)]
pub struct Patch(Vec<PatchOperation>);

#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "op", rename_all = "lowercase")]
enum PatchOperation {
    Add { path: String, value: Value },
    Remove { path: String },
}

impl Corrections {
    pub(crate) fn record(&mut self, change: Change) {
        self.changes.push(change);
    }

    pub(crate) fn warn(&mut self, warning: String) {
        self.remarks.warn(warning);
    }
}

impl ChangeKind {
    pub(crate) fn at(self, path: impl Into<String>, reason: impl Into<String>) -> Change {
        Change { kind: self, path: path.into(), reason: reason.into(), overrules: false }
    }
}

impl Change {
    /// As the pod's annotation and the audit log show it.
    pub fn listed(&self) -> ListedChange {
        ListedChange { path: self.path.clone(), reason: self.reason.clone() }
    }

    pub(crate) fn overruling(self) -> Self {
        Self { overrules: true, ..self }
    }
}

impl Remarks {
    pub(crate) fn warn(&mut self, warning: String) {
        if self.lines.len() < MAX_WARNINGS {
            self.lines.push(warning);
        }
    }

    /// A shortage is only a warning, because an autoscaler may yet add a node.
    pub(crate) fn warn_of_shortage(&mut self, shortage: Problem<()>) {
        self.warn(format!("Pending for now: {shortage}"));
        self.shortage.get_or_insert_with(|| shortage.to_string());
    }
}

impl Patch {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(&self.0).expect("JSON values always serialise")
    }

    /// Applies the patch as the API server would.
    pub fn apply(&self, pod: &mut Value) -> anyhow::Result<()> {
        let operations: json_patch::Patch = serde_json::from_slice(&self.to_json())?;
        Ok(json_patch::patch(pod, &operations)?)
    }

    /// Sets a field, whether or not it exists. Its parent must exist.
    pub(crate) fn add(&mut self, path: impl Into<String>, value: impl Into<Value>) {
        self.0.push(PatchOperation::Add { path: path.into(), value: value.into() });
    }

    /// Adds items to the end of a list. A list without items may not exist, so it is set whole.
    pub(crate) fn append(&mut self, path: &str, has_items: bool, items: Vec<Value>) {
        if has_items {
            items.into_iter().for_each(|item| self.add(format!("{path}/-"), item));
        } else if !items.is_empty() {
            self.add(path, items);
        }
    }

    pub(crate) fn remove(&mut self, path: impl Into<String>) {
        self.0.push(PatchOperation::Remove { path: path.into() });
    }
}
