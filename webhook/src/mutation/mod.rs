//! The mutations, in the order in which they run.
//!
//! To add one, write a module with a function of a `Context` and a `Draft`, and call it from
//! `new_pod`. Its patch must touch only paths that we own, keep a valid pod valid, and leave
//! nothing for a second pass to change.

mod advice;
mod charge;
mod claims;
mod grace_period;
mod hami;
mod limit_range;
mod privilege;
mod rewrite;
mod runtime_class;
mod scheduler;
mod selection;
mod several_resources;
mod slices;
pub mod stored;
#[cfg(test)]
mod tests;
mod toleration;
pub(crate) mod validate;
mod ways_in;

use std::collections::BTreeSet;

use shardgate_core::config::{AdmissionMode, Config, Namespace};

use self::ways_in::Coverage;
pub use crate::admission::{Change, ChangeKind, Denial, MAX_CONTAINERS, Mutation, Patch};
use crate::admission::{Context, Draft};
use crate::cluster::Cluster;
use crate::pod::{Pod, PodClaim};

/// What is being admitted.
#[derive(Clone, Copy, Debug)]
pub enum Subject<'a> {
    NewPod,
    /// The ephemeral containers that were added since this earlier version of the pod.
    NewEphemeralContainers(&'a Pod),
}

/// Steps that change requests come first, so that the others see what will be scheduled.
fn new_pod(context: &Context<'_>) -> Result<Mutation, Denial> {
    let mut draft = Draft::new(context.pod.containers());
    limit_range::drop_needless_defaults(context, &mut draft);
    hami::translate(context, &mut draft)?;
    rewrite::apply(context, &mut draft);
    selection::apply(context, &mut draft)?;
    claims::apply(context, &mut draft)?;
    let is_accelerator_pod = !draft.families(context).is_empty();
    if is_accelerator_pod {
        slices::resolve(context, &mut draft)?;
        scheduler::choose(context, &mut draft)?;
        several_resources::join_or_refuse(context, &mut draft)?;
        runtime_class::choose(context, &mut draft);
        toleration::add(context, &mut draft);
        privilege::apply(context, &mut draft)?;
        selection::inject_by_variable(context, &mut draft)?;
        grace_period::set(context, &mut draft)?;
        charge::apply(context, &mut draft);
        advice::give(context, &mut draft);
    }
    limit_range::account_for_renames(context, &mut draft)?;
    let coverage = Coverage::of(context, &draft, is_accelerator_pod);
    coverage.guard_containers(context, &mut draft)?;
    coverage.remove_annotations(context, &mut draft);
    coverage.remove_needless_class(context, &mut draft);
    // Nearly every pod of the cluster gets the guard's variable, which needs no annotation.
    let is_routine = !is_accelerator_pod && draft.edits.only_adds_variables();
    Ok(draft.finish(if is_routine { None } else { Some(context.pod) }))
}

/// Ephemeral containers cannot hold a device, but they run under the pod's runtime class.
fn new_ephemeral_containers(context: &Context<'_>, before: &Pod) -> Result<Mutation, Denial> {
    let (pod, is_accelerator_pod) = (context.pod, is_accelerator_pod(context));
    let old = BTreeSet::from_iter(before.ephemeral_containers().map(|(_, it)| &it.name));
    let mut draft =
        Draft::new(pod.ephemeral_containers().filter(|(_, it)| !old.contains(&it.name)));
    if is_accelerator_pod {
        privilege::apply(context, &mut draft)?;
    }
    Coverage::of(context, &draft, is_accelerator_pod).guard_containers(context, &mut draft)?;
    // This subresource cannot change annotations.
    Ok(draft.finish(None))
}

/// Whether the pod asks for a device as it stands, before any mutation.
pub(crate) fn is_accelerator_pod(context: &Context<'_>) -> bool {
    let pod = context.pod;
    !Draft::new(pod.containers()).families(context).is_empty()
        || selection::is_asked_for(pod)
        || pod.spec.resource_claims.iter().any(PodClaim::is_ours)
}

/// Decides what happens to a pod. In audit mode it only warns, and never patches or refuses.
pub fn mutate(
    config: &Config,
    cluster: &Cluster,
    namespace: &str,
    pod: &Pod,
    subject: Subject<'_>,
) -> Result<Mutation, Denial> {
    mutate_in(config, cluster, Namespace::named(namespace), pod, subject).0
}

/// Like [`mutate`], but takes the namespace's labels too. It also returns the code of a denial,
/// even of one that audit mode waives.
pub fn mutate_in(
    config: &Config,
    cluster: &Cluster,
    namespace: Namespace<'_>,
    pod: &Pod,
    subject: Subject<'_>,
) -> (Result<Mutation, Denial>, Option<&'static str>) {
    let Some(context) = Context::new(config, cluster, namespace, pod) else {
        return (Ok(Mutation::default()), None);
    };
    let containers = pod.containers().chain(pod.ephemeral_containers()).count();
    let outcome = match subject {
        _ if containers > MAX_CONTAINERS => Err(Denial::Crowded),
        Subject::NewPod => new_pod(&context),
        Subject::NewEphemeralContainers(before) => new_ephemeral_containers(&context, before),
    };
    let code = outcome.as_ref().err().map(Denial::code);
    match context.rules.mode {
        AdmissionMode::Enforce => (outcome, code),
        AdmissionMode::Audit => (Ok(Mutation::audited(outcome)), code),
    }
}
