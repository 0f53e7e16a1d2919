//! What happens to a pod.
//!
//! A patch touches only the paths that we own, never makes a valid pod invalid, and leaves
//! nothing for a second pass to change.

mod advice;
mod denial;
mod device_names;
mod draft;
mod grace_period;
mod limit_range;
mod outcome;
mod patch;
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

use shardgate_core::config::{Config, Enforcement, Guard, Rules};
use shardgate_core::resource::{Kind, VNPU_NUMBER};
use shardgate_core::vendor::Vendor;

pub use self::denial::Denial;
use self::draft::Draft;
pub use self::outcome::{Change, ChangeKind, Mutation};
pub use self::patch::Patch;
pub(crate) use self::patch::pointer;
use crate::cluster::Cluster;
use crate::pod::Pod;

/// Each costs a kilobyte of patch, and so a pod could cost far more than its own size.
const MAX_CONTAINERS: usize = 500;

/// What is being admitted.
#[derive(Clone, Copy, Debug)]
pub enum Subject<'a> {
    NewPod,
    /// The ephemeral containers that the pod has and this earlier version of it had not.
    NewEphemeralContainers(&'a Pod),
}

/// What every step reads.
struct Context<'a> {
    config: &'a Config,
    rules: &'a Rules,
    cluster: &'a Cluster,
    namespace: &'a str,
    pod: &'a Pod,
}

impl Context<'_> {
    /// Whether a request for this resource is for devices. Other names of a vendor's only say how
    /// much of a device is meant, or belong to another plugin.
    fn names_devices(&self, resource: &str) -> bool {
        let Some(vendor) = Vendor::of_resource(resource) else { return false };
        match Kind::of(vendor.profile().base, resource) {
            Some(kind) => !matches!(kind, Kind::Need(_) | Kind::AnyPartition(_)),
            None if resource == VNPU_NUMBER => true,
            None => {
                self.config.devices.iter().any(|rule| rule.resource.as_deref() == Some(resource))
            }
        }
    }

    /// A pod that names its node skips the scheduler, and the kubelet ignores a resource that the
    /// node lacks. Such a request holds nothing.
    fn is_served(&self, resource: &str) -> bool {
        let named = self.pod.spec.node_name.as_ref().zip(self.cluster.nodes.offers());
        named.is_none_or(|(node, offers)| {
            offers
                .by_node
                .get(node)
                .is_some_and(|it| it.resources.iter().any(|name| name == resource))
        })
    }
}

pub fn mutate(
    config: &Config,
    cluster: &Cluster,
    namespace: &str,
    pod: &Pod,
    subject: Subject<'_>,
) -> Result<Mutation, Denial> {
    // The kubelet runs a mirror pod's static manifest, whatever the API's copy says.
    let is_mirror = pod.annotation("kubernetes.io/config.mirror").is_some();
    let Some(rules) = config.admission.rules_for(namespace).filter(|_| !is_mirror) else {
        return Ok(Mutation::default());
    };
    let context = Context { config, rules, cluster, namespace, pod };
    let outcome = match subject {
        _ if pod.containers().chain(pod.ephemeral_containers()).count() > MAX_CONTAINERS => {
            Err(Denial::Crowded)
        }
        Subject::NewPod => new_pod(&context),
        Subject::NewEphemeralContainers(before) => new_ephemeral_containers(&context, before),
    };
    match rules.mode {
        Enforcement::Enforce => outcome,
        Enforcement::Audit => Ok(Mutation::report(outcome)),
    }
}

/// Steps that change requests come first, so that the others see what will be scheduled.
fn new_pod(context: &Context<'_>) -> Result<Mutation, Denial> {
    let mut draft = Draft::new(context.pod.containers());
    limit_range::drop_needless_defaults(context, &mut draft);
    rewrite::apply(context, &mut draft);
    selection::apply(context, &mut draft)?;
    let is_accelerator_pod = !draft.families(context.rules).is_empty();
    if is_accelerator_pod {
        slices::resolve(context, &mut draft)?;
        scheduler::choose(context, &mut draft)?;
        several_resources::join_or_refuse(context, &mut draft)?;
        runtime_class::choose(context, &mut draft);
        toleration::add(context, &mut draft);
        privilege::apply(context.rules, &mut draft)?;
        selection::hand_over_by_variable(context, &mut draft)?;
        grace_period::set(&context.rules.grace_period, context.pod, &mut draft)?;
        advice::give(context, &mut draft);
    }
    limit_range::account_for_renames(context, &mut draft)?;
    visibility::apply(context, is_guarded(context.rules, is_accelerator_pod), &mut draft);
    Ok(draft.finish(Some(context.pod)))
}

/// They can hold no device, but they run under the pod's runtime class.
fn new_ephemeral_containers(context: &Context<'_>, before: &Pod) -> Result<Mutation, Denial> {
    let has_holder = Draft::new(context.pod.containers())
        .containers
        .iter()
        .any(|it| it.is_holder(context.rules));
    let is_accelerator_pod = has_holder || selection::is_asked_for(context.pod);
    let old = BTreeSet::from_iter(before.ephemeral_containers().map(|(_, it)| it.name.as_str()));
    let is_new = |name: &str| !old.contains(name);
    let mut draft =
        Draft::new(context.pod.ephemeral_containers().filter(|(_, it)| is_new(&it.name)));
    if is_accelerator_pod {
        privilege::apply(context.rules, &mut draft)?;
    }
    visibility::apply(context, is_guarded(context.rules, is_accelerator_pod), &mut draft);
    // This subresource cannot change annotations.
    Ok(draft.finish(None))
}

fn is_guarded(rules: &Rules, is_accelerator_pod: bool) -> bool {
    match rules.visibility_guard {
        Guard::None => false,
        Guard::AcceleratorPods => is_accelerator_pod,
        Guard::AllPods => true,
    }
}
