//! The validating call, which judges the pod that is about to be stored, whoever changed it last.
//!
//! It may run on another replica than the mutation did, with another view of the nodes. So it does
//! not route again. It takes any target that the cluster can serve, and any higher charge.

use shardgate_core::pod::CHANGES;
use shardgate_core::text::quoted;

use crate::context::Context;
use crate::corrections::{Change, Corrections};
use crate::denial::{Denial, Refusal};
use crate::guards::Coverage;
use crate::mutation::{Mutation, Subject};
use crate::pod::ReviewedPod;
use crate::route::Standing;
use crate::{charge, guards, route, settings, target};

const MAX_REASONS: usize = 5;

/// Returns warnings only in audit mode.
pub fn validate(context: &Context<'_>, subject: Subject<'_>) -> Result<Vec<String>, Denial> {
    let violations = context.pod.check_containers().and_then(|()| match subject {
        Subject::NewPod => of_new_pod(context),
        Subject::NewEphemeralContainers(before) => {
            Ok(guards::ephemeral_containers(context, before)?.changes)
        }
    });
    let outcome = violations.map(|changes| Mutation { changes, ..Mutation::default() });
    if context.is_audited() {
        // The API server drops those that the mutating call has already sent.
        return Ok(Mutation::audited(outcome).warnings().into_iter().map(str::to_owned).collect());
    }
    let changes = outcome?.changes;
    if changes.is_empty() { Ok(Vec::new()) } else { Err(unguarded(&changes)) }
}

/// Judges only what the update adds to the pod of `context`, so that a pod which exists can always
/// be edited and deleted.
pub fn validate_update(context: &Context<'_>, after: &ReviewedPod) -> Result<Vec<String>, Denial> {
    let mut keys = Coverage::of_stored(context).device_annotations(context, after).into_iter();
    let Some(key) = keys.find(|key| after.annotation(key) != context.pod.annotation(key)) else {
        return Ok(Vec::new());
    };
    let cause =
        format!("the annotation {} would add devices when a container restarts", quoted(key));
    let denial = Refusal::Unguarded.with(cause, "leave it out");
    if context.is_audited() { Ok(Mutation::audited(Err(denial)).remarks) } else { Err(denial) }
}

fn of_new_pod(context: &Context<'_>) -> Result<Vec<Change>, Denial> {
    let Standing { recipients, unrouted } = route::standing(context)?;
    if !unrouted.is_empty() {
        // In audit mode nothing was routed, and the mutating call has said so.
        return Ok(if context.is_audited() { Vec::new() } else { unrouted });
    }
    let mut violations = Corrections::default();
    charge::check(context, &recipients, &mut violations);
    guards::pod(context, &recipients, &mut violations)?;
    if !target::families(context, &recipients).is_empty() {
        let mut unset = Corrections::default();
        settings::apply(context, &recipients, &mut unset)?;
        // A later webhook may choose other settings, but a pod that missed our mutation must not
        // go without. Forging the annotation costs an author only their own pod's settings.
        if context.pod.annotation(CHANGES).is_none() {
            violations.changes.extend(unset.changes);
        }
    }
    Ok(violations.changes)
}

fn unguarded(changes: &[Change]) -> Denial {
    let describe = |change: &Change| format!("{} ({})", change.reason, change.path);
    let reasons = Vec::from_iter(changes.iter().take(MAX_REASONS).map(describe)).join(", and ");
    Refusal::Unguarded.with(
        format!(
            "the pod missed Shardgate's mutation, or another webhook changed it afterwards. \
             Shardgate would have: {reasons}"
        ),
        "try again. If that fails, write that part into the pod yourself, or ask an administrator \
         to run `kubectl shardgate doctor`, and to give any such webhook's configuration a name \
         that sorts before `shardgate`",
    )
}
