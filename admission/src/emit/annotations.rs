//! Leaves our annotations on the pod, with its changes and warnings among them.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shardgate_core::pod::{CHANGES, ListedChange, SHORTAGE, WARNINGS};

use crate::claim::{ANNOTATION, REPLICA};
use crate::corrections::{Change, Corrections};
use crate::denial::{Denial, Refusal};
use crate::mutation::warnings;
use crate::pod::{ReviewedPod, pointer};

/// The API server's limit for all annotations of an object together.
const MAX_BYTES: usize = 256 << 10;
/// A pod's claims are not admitted without these. The others only inform.
const NEEDED: [&str; 2] = [ANNOTATION, REPLICA];

pub(super) fn write(pod: &ReviewedPod, corrections: &mut Corrections) -> Result<(), Denial> {
    let Corrections { patch, changes, annotations, remarks } = corrections;
    annotations.extend(remarks.shortage.take().map(|shortage| (SHORTAGE, shortage)));
    annotations.insert(CHANGES, list_changes(pod, changes));
    annotations.extend(list_warnings(pod, &warnings(changes, &remarks.lines)));

    let new = those_that_fit(pod, std::mem::take(annotations))?;
    match pod.metadata.as_ref().map(|metadata| &metadata.annotations) {
        None => patch.add("/metadata", json!({"annotations": new})),
        Some(None) => patch.add("/metadata/annotations", Value::from_iter(new)),
        Some(Some(_)) => {
            for (key, value) in new {
                patch.add(pointer(["metadata", "annotations", key]), value);
            }
        }
    }
    Ok(())
}

/// We keep an earlier pass's lists. No guard depends on them, so forged ones do no harm.
fn earlier<'p>(pod: &'p ReviewedPod, key: &str) -> &'p str {
    pod.annotation(key).filter(|text| text.len() < MAX_BYTES / 8).unwrap_or_default()
}

fn list_changes(pod: &ReviewedPod, changes: &[Change]) -> String {
    let old: Vec<ListedChange> = serde_json::from_str(earlier(pod, CHANGES)).unwrap_or_default();
    let new = changes.iter().map(Change::listed).filter(|change| !old.contains(change));
    json!(Vec::from_iter(old.iter().cloned().chain(new))).to_string()
}

fn list_warnings(pod: &ReviewedPod, warnings: &[&str]) -> Option<(&'static str, String)> {
    let old = Vec::from_iter(earlier(pod, WARNINGS).lines());
    let new = Vec::from_iter(warnings.iter().copied().filter(|line| !old.contains(line)));
    (!new.is_empty()).then(|| (WARNINGS, [old, new].concat().join("\n")))
}

/// Leaves out the largest annotations if they would take the pod over the API server's limit.
fn those_that_fit<'k>(
    pod: &ReviewedPod,
    new: BTreeMap<&'k str, String>,
) -> Result<BTreeMap<&'k str, String>, Denial> {
    let kept = pod.annotations().filter(|(key, _)| !new.contains_key(key.as_str()));
    let own: usize = kept.map(|(key, value)| key.len() + value.len()).sum();
    let needed = new.iter().filter(|(key, _)| NEEDED.contains(key));
    let needed: usize = needed.map(|(key, value)| key.len() + value.len()).sum();
    let mut size = own + needed;
    if needed > 0 && size > MAX_BYTES {
        let cause = format!(
            "the pod's annotations take {own} of the {MAX_BYTES} bytes that Kubernetes allows, and \
             its claims need {needed} more"
        );
        return Err(Refusal::InvalidRequest.with(cause, "move some into a ConfigMap"));
    }
    let mut new = Vec::from_iter(new);
    new.sort_by_key(|(_, value)| value.len());
    new.retain(|(key, value)| {
        NEEDED.contains(key) || {
            size += key.len() + value.len();
            size <= MAX_BYTES
        }
    });
    Ok(BTreeMap::from_iter(new))
}
