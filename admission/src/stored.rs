//! Judges a pod that already exists. It may be older than a setting, or have been created while the
//! webhook was down.

use shardgate_core::config::{Config, Namespace};
use shardgate_core::resource::MEMORY_COUNTER;

use crate::cluster::Cluster;
use crate::context::Context;
use crate::corrections::Corrections;
use crate::pod::ReviewedPod;
use crate::target::Recipient;
use crate::{charge, guards, route, target};

/// What admission would have done to a pod, and has not.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Lapses {
    pub guard: Option<Unguarded>,
    /// It holds devices, and counts for nothing in its namespace's budget.
    pub is_uncharged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unguarded {
    /// It has privilege, or a RuntimeClass, variable, annotation or mount, that can add devices.
    Reaching,
    /// Only its image could take devices.
    Passive,
}

pub fn lapses(
    config: &Config,
    cluster: &Cluster,
    namespace: Namespace<'_>,
    pod: &ReviewedPod,
) -> Lapses {
    let context = Context::new(config, cluster, namespace, pod);
    let Some(context) = context.filter(|context| !context.is_audited()) else {
        return Lapses::default();
    };
    let context = Context { is_stored: true, ..context };
    let recipients = &match route::standing(&context) {
        Ok(standing) => standing.recipients,
        // Its requests are of a form that the configuration has ruled out since.
        Err(_) if context.asks_for_devices() => return Lapses::default(),
        Err(_) => pod.containers().map(|it| Recipient::new(it, Vec::new())).collect(),
    };
    let has_charge = pod.containers().any(|it| it.amounts().contains_key(MEMORY_COUNTER));
    let costs = charge::of_each(&context, recipients).iter().any(|mib| *mib > 0);
    Lapses { guard: unguarded(&context, recipients), is_uncharged: costs && !has_charge }
}

fn unguarded(context: &Context<'_>, recipients: &[Recipient<'_>]) -> Option<Unguarded> {
    let mut corrections = Corrections::default();
    if guards::pod(context, recipients, &mut corrections).is_err() {
        return Some(Unguarded::Reaching);
    }
    let changes = corrections.changes;
    let class = context.pod.spec.runtime_class_name.as_deref();
    let has_needless_class = target::families(context, recipients).is_empty()
        && context.rules.runtime_class.names().any(|name| Some(name) == class);
    if changes.is_empty() {
        None
    } else if has_needless_class || changes.iter().any(|change| change.overrules) {
        Some(Unguarded::Reaching)
    } else {
        Some(Unguarded::Passive)
    }
}
