//! Writes the patch for a routed pod.

mod advice;
mod annotations;
mod claims;
mod fit;
mod limit_range;
mod resources;

use crate::context::Context;
use crate::corrections::{ChangeKind, Corrections, Remarks};
use crate::denial::Denial;
use crate::parse::SELECTED_CONTAINER;
use crate::route::RoutedPod;
use crate::{guards, settings, target};

pub(crate) fn pod(
    context: &Context<'_>,
    routed: &RoutedPod<'_>,
    remarks: Remarks,
) -> Result<Corrections, Denial> {
    let mut corrections = Corrections { remarks, ..Corrections::default() };
    let recipients = &routed.recipients;
    resources::write(context, routed, &mut corrections)?;
    claims::write(context, routed, &mut corrections)?;
    let is_accelerator_pod = !target::families(context, recipients).is_empty();
    if is_accelerator_pod {
        settings::apply(context, recipients, &mut corrections)?;
        advice::give(context, recipients, &mut corrections.remarks);
    }
    fit::check(context, routed, &mut corrections.remarks)?;
    guards::pod(context, recipients, &mut corrections)?;
    corrections.changes.sort_by_key(|change| change.kind);

    // Nearly every pod of the cluster gets the guard's variable, which needs no annotation.
    let changes = &corrections.changes;
    let is_routine = !is_accelerator_pod
        && corrections.remarks.lines.is_empty()
        && changes.iter().all(|change| change.kind == ChangeKind::Env && !change.overrules);
    if !changes.is_empty() && !is_routine {
        let selected = routed.selected_container.map(|name| (SELECTED_CONTAINER, name.to_owned()));
        corrections.annotations.extend(selected);
        annotations::write(context.pod, &mut corrections)?;
    }
    Ok(corrections)
}
