//! The mutations, in the order in which they run.
//!
//! To add one, write a module with a function of a `Context` and a `Draft`, and call it from
//! `new_pod`. Its patch must touch only paths that we own, keep a valid pod valid, and leave
//! nothing for a second pass to change.

mod advice;
mod grace_period;
mod limit_range;
mod privilege;
mod rewrite;
mod runtime_class;
mod scheduler;
mod selection;
mod several_resources;
mod slices;
#[cfg(test)]
mod tests;
mod toleration;
mod visibility;

use std::collections::BTreeSet;

use shardgate_core::config::{Config, Enforcement};

pub use crate::admission::{Change, ChangeKind, Denial, Mutation, Patch};
use crate::admission::{Context, Draft, MAX_CONTAINERS};
use crate::cluster::Cluster;
use crate::pod::Pod;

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
    rewrite::apply(context, &mut draft);
    selection::apply(context, &mut draft)?;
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
        advice::give(context, &mut draft);
    }
    limit_range::account_for_renames(context, &mut draft)?;
    visibility::guard(context, is_accelerator_pod, &mut draft);
    Ok(draft.finish(Some(context.pod)))
}

/// Ephemeral containers cannot hold a device, but they run under the pod's runtime class.
fn new_ephemeral_containers(context: &Context<'_>, before: &Pod) -> Result<Mutation, Denial> {
    let pod = context.pod;
    let is_accelerator_pod =
        !Draft::new(pod.containers()).families(context).is_empty() || selection::is_asked_for(pod);
    let old = BTreeSet::from_iter(before.ephemeral_containers().map(|(_, it)| &it.name));
    let mut draft =
        Draft::new(pod.ephemeral_containers().filter(|(_, it)| !old.contains(&it.name)));
    if is_accelerator_pod {
        privilege::apply(context, &mut draft)?;
    }
    visibility::guard(context, is_accelerator_pod, &mut draft);
    // This subresource cannot change annotations.
    Ok(draft.finish(None))
}

/// Decides what happens to a pod. In audit mode it only warns, and never patches or refuses.
pub fn mutate(
    config: &Config,
    cluster: &Cluster,
    namespace: &str,
    pod: &Pod,
    subject: Subject<'_>,
) -> Result<Mutation, Denial> {
    mutate_with_code(config, cluster, namespace, pod, subject).0
}

/// Like [`mutate`], but also returns the code of a denial, even of one that audit mode waives.
pub(crate) fn mutate_with_code(
    config: &Config,
    cluster: &Cluster,
    namespace: &str,
    pod: &Pod,
    subject: Subject<'_>,
) -> (Result<Mutation, Denial>, Option<&'static str>) {
    // The kubelet runs a mirror pod from its static manifest, so a patch would have no effect.
    let is_mirror = pod.annotation("kubernetes.io/config.mirror").is_some();
    let Some(rules) = config.admission.rules_for(namespace).filter(|_| !is_mirror) else {
        return (Ok(Mutation::default()), None);
    };
    let context = Context { config, rules, cluster, namespace, pod };
    let containers = pod.containers().chain(pod.ephemeral_containers()).count();
    let outcome = match subject {
        _ if containers > MAX_CONTAINERS => Err(Denial::Crowded),
        Subject::NewPod => new_pod(&context),
        Subject::NewEphemeralContainers(before) => new_ephemeral_containers(&context, before),
    };
    let code = outcome.as_ref().err().map(Denial::code);
    match rules.mode {
        Enforcement::Enforce => (outcome, code),
        Enforcement::Audit => (Ok(Mutation::audited(outcome)), code),
    }
}
