//! The mutating call.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::context::Context;
use crate::corrections::{Change, Corrections, MAX_WARNINGS, Patch, Remarks};
use crate::denial::Denial;
use crate::pod::ReviewedPod;
use crate::target::Recipient;
use crate::{emit, guards, parse, route};

/// The `spec.spec.devices` of a pod's [hand-written templates](ReviewedPod::hand_written_templates), by name.
pub type WrittenTemplates = BTreeMap<String, Value>;

/// What is being admitted.
#[derive(Clone, Copy, Debug)]
pub enum Subject<'a> {
    NewPod,
    /// The ephemeral containers that were added since this earlier version of the pod.
    NewEphemeralContainers(&'a ReviewedPod),
}

#[derive(Debug, Default, PartialEq)]
pub struct Mutation {
    pub patch: Patch,
    pub changes: Vec<Change>,
    /// The warnings that are not about a change.
    pub remarks: Vec<String>,
    /// The resources that a new pod's requests end up as. The others become claims or variables.
    pub resources: BTreeSet<String>,
    /// In audit mode, why the pod would have been refused.
    pub would_refuse: Option<Denial>,
}

/// Decides what happens to a pod. In audit mode it only warns, and never patches or refuses.
pub fn mutate(
    context: &Context<'_>,
    subject: Subject<'_>,
    templates: &WrittenTemplates,
) -> Result<Mutation, Denial> {
    let outcome = context.pod.check_containers().and_then(|()| match subject {
        Subject::NewPod => new_pod(context, templates),
        // That subresource cannot change annotations, so the changes are not listed.
        Subject::NewEphemeralContainers(before) => {
            guards::ephemeral_containers(context, before).map(Mutation::from)
        }
    });
    if context.is_audited() { Ok(Mutation::audited(outcome)) } else { outcome }
}

fn new_pod(context: &Context<'_>, templates: &WrittenTemplates) -> Result<Mutation, Denial> {
    let mut remarks = Remarks::default();
    let requests = parse::pod(context, templates, &mut remarks)?;
    let routed = route::pod(context, requests, &mut remarks)?;
    let resources = routed.recipients.iter().flat_map(Recipient::resources);
    let resources = resources.map(|resource| resource.name.clone()).collect();
    Ok(Mutation { resources, ..emit::pod(context, &routed, remarks)?.into() })
}

impl Mutation {
    /// All that the pod's author is told.
    pub fn warnings(&self) -> Vec<&str> {
        warnings(&self.changes, &self.remarks)
    }

    /// Applies audit mode to an outcome: the patch or the denial becomes warnings.
    pub(crate) fn audited(outcome: Result<Self, Denial>) -> Self {
        let mut audited = match outcome {
            Ok(mutation) => Self { patch: Patch::default(), ..mutation },
            Err(denial) => Self { would_refuse: Some(denial), ..Self::default() },
        };
        for Change { path, reason, overrules, .. } in &mut audited.changes {
            *overrules = false;
            audited.remarks.push(format!("audit: would change {path}: {reason}"));
        }
        if let Some(denial) = &audited.would_refuse {
            audited.remarks.push(format!("audit: would refuse: {denial}"));
        }
        audited
    }
}

impl From<Corrections> for Mutation {
    fn from(Corrections { patch, changes, remarks, .. }: Corrections) -> Self {
        Self { patch, changes, remarks: remarks.lines, ..Self::default() }
    }
}

/// The remarks come first, since a pod can have any number of overruled variables.
pub(crate) fn warnings<'a>(changes: &'a [Change], remarks: &'a [String]) -> Vec<&'a str> {
    let overruled = changes.iter().filter(|change| change.overrules).map(|change| &change.reason);
    remarks.iter().chain(overruled).map(String::as_str).take(MAX_WARNINGS).collect()
}
