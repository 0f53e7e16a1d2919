//! Makes a namespace's LimitRanges hold for the requests that we rename.
//!
//! The API server's LimitRanger runs three times around us. Before us it fills in defaults. After
//! our patch it fills them in again, for any name that we removed. Last, it checks the bounds.

use shardgate_core::text::quoted;

use crate::cluster::ResourceBound;
use crate::context::Context;
use crate::corrections::Remarks;
use crate::denial::Flaw;
use crate::pod::{ReviewedPod, at_once};

/// Checks a request that leaves the pod against the bounds of its name, and returns whether it has any.
pub(super) fn check_removal(
    context: &Context<'_>,
    name: &str,
    count: u64,
    remarks: &mut Remarks,
) -> Result<bool, Flaw> {
    let mut is_bounded = false;
    let bounds = context.cluster.limit_ranges.in_namespace(context.namespace);
    if bounds.is_none() {
        let why = "the webhook has no permission to list them";
        remarks.warn(format!("{} was not checked against LimitRanges: {why}", quoted(name)));
    }
    for bound in bounds.into_iter().flatten().filter(|bound| bound.resource == name) {
        let breaks = format!("breaks the LimitRange {}, which", quoted(&bound.range));
        check(bound, context.pod, count).map_err(|flaw| flaw.after(&breaks))?;
        is_bounded = true;
    }
    Ok(is_bounded)
}

fn check(bound: &ResourceBound, pod: &ReviewedPod, of_container: u64) -> Result<(), Flaw> {
    let resource = &bound.resource;
    let scope = if bound.is_per_pod { "pod" } else { "container" };
    let asked = if bound.is_per_pod { total(pod, resource) } else { of_container as f64 };
    if let Some(max) = bound.max.filter(|max| asked > *max) {
        let cause = format!("allows a {scope} {max} of {resource}, not {asked}");
        return Err(Flaw::new(cause, "ask for less"));
    }
    if bound.refuses_zero {
        return Err(Flaw::new(
            format!(
                "has a minimum or a ratio for {resource}, which this pod gets under another name"
            ),
            "an administrator must move that to the new name",
        ));
    }
    Ok(())
}

fn total(pod: &ReviewedPod, resource: &str) -> f64 {
    at_once(pod.containers().map(|it| (it, it.count_of(resource).unwrap_or(0) as f64)))
}
