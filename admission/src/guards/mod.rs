//! What must hold for a container to see only its own devices, and to keep to its slice.
//!
//! Each guard compares the pod with what its targets allow, and notes the corrections that it needs.

mod agents;
mod claims;
mod coverage;
mod device_lists;
mod imports;
mod mounts;
mod privilege;
mod variables;

use std::collections::BTreeSet;

pub(crate) use self::coverage::Coverage;
use crate::context::Context;
use crate::corrections::Corrections;
use crate::denial::Denial;
use crate::pod::ReviewedPod;
use crate::target::{self, Recipient};

pub(crate) fn pod(
    context: &Context<'_>,
    recipients: &[Recipient<'_>],
    corrections: &mut Corrections,
) -> Result<(), Denial> {
    claims::check(context, recipients)?;
    let families = target::families(context, recipients);
    let coverage = Coverage::of(context, &families, !families.is_empty());
    for recipient in recipients {
        container(context, &coverage, recipient, corrections)?;
    }
    coverage.remove_annotations(context, corrections);
    coverage.remove_needless_class(context, corrections);
    Ok(())
}

/// Ephemeral containers cannot hold a device, but they run under the pod's runtime class.
pub(crate) fn ephemeral_containers(
    context: &Context<'_>,
    before: &ReviewedPod,
) -> Result<Corrections, Denial> {
    let coverage = Coverage::of_stored(context);
    let old = BTreeSet::from_iter(before.ephemeral_containers().map(|it| &it.spec.name));
    let mut corrections = Corrections::default();
    for new in context.pod.ephemeral_containers().filter(|it| !old.contains(&it.name)) {
        let recipient = Recipient::new(new, Vec::new());
        container(context, &coverage, &recipient, &mut corrections)?;
    }
    Ok(corrections)
}

fn container(
    context: &Context<'_>,
    coverage: &Coverage,
    recipient: &Recipient<'_>,
    corrections: &mut Corrections,
) -> Result<(), Denial> {
    let is_privileged = if coverage.is_accelerator_pod {
        privilege::guard(context, recipient, corrections)?
    } else if agents::is_agent(context, recipient.container) {
        return Ok(());
    } else {
        false
    };
    let access = coverage.of_container(context, recipient);
    mounts::check(context, recipient.container, &access)?;
    let lists = match device_lists::of(context, recipient, is_privileged, &mut corrections.remarks)
    {
        // Such a pod gets too few devices, and never too many.
        Err(_) if context.is_stored => Vec::new(),
        lists => lists?,
    };
    variables::guard(context, recipient, &access, lists, corrections)
}
