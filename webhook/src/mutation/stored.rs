//! Judges a pod that already exists. It may be older than a setting, or have been created while the
//! webhook was down.

use shardgate_core::config::{AdmissionMode, Config, Namespace};
use shardgate_core::resource::MEMORY_COUNTER;
use shardgate_core::vendor::Vendor;

use super::{Change, ChangeKind, is_accelerator_pod, new_pod};
use crate::admission::Context;
use crate::cluster::Cluster;
use crate::pod::Pod;

/// What admission would have done to a pod, and has not.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Lapses {
    pub guard: Option<Unguarded>,
    /// It holds devices, and counts for nothing in its namespace's budget.
    pub is_uncharged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unguarded {
    /// It names a vendor's RuntimeClass, variable, annotation or mount.
    Reaching,
    /// Only its image could take devices, and only where a vendor's runtime is the default.
    Passive,
}

pub fn lapses(
    config: &Config,
    cluster: &Cluster,
    namespace: Namespace<'_>,
    mut pod: Pod,
) -> Lapses {
    // The scheduler has set this since, and admission would take it for the author's.
    pod.spec.node_name = None;
    let context = Context::new(config, cluster, namespace, &pod);
    let Some(context) = context.filter(|it| it.rules.mode == AdmissionMode::Enforce) else {
        return Lapses::default();
    };
    let holds_devices = is_accelerator_pod(&context);
    let changes = match new_pod(&context) {
        Ok(mutation) => mutation.changes,
        // A holder may be refused for a size that the configuration has dropped since.
        Err(_) if holds_devices => return Lapses::default(),
        Err(_) => return Lapses { guard: Some(Unguarded::Reaching), is_uncharged: false },
    };
    let changes_any = |kind| changes.iter().any(|change| change.kind() == Some(kind));
    let removes_annotation = changes.iter().any(Change::is_of_annotation);
    let guard = if removes_annotation || changes_any(ChangeKind::Env) && names_runtime(&context) {
        Some(Unguarded::Reaching)
    } else {
        changes_any(ChangeKind::Env).then_some(Unguarded::Passive)
    };
    let has_charge = pod.containers().any(|(_, it)| it.resources().contains_key(MEMORY_COUNTER));
    let is_uncharged = config.admission.charges_memory()
        && holds_devices
        && !has_charge
        && changes_any(ChangeKind::Resources);
    Lapses { guard, is_uncharged }
}

/// Whether the pod sets a runtime's variable, or runs under a vendor's class although it holds nothing.
fn names_runtime(context: &Context<'_>) -> bool {
    let class = context.pod.spec.runtime_class_name.as_deref();
    let has_class = context.rules.runtime_class.names().any(|name| Some(name) == class);
    let sets_variable = context.pod.containers().any(|(_, container)| {
        Vendor::ALL.iter().map(|vendor| vendor.profile()).any(|profile| {
            profile.runtime_env_off.is_some()
                && !container.has_only(profile.runtime_env, None)
                && !container.has_only(profile.runtime_env, profile.runtime_env_off)
        })
    });
    sets_variable || has_class && !is_accelerator_pod(context)
}
