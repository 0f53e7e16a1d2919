//! Other programs that handle a pod, and may not understand its claim.

use std::fmt;

use shardgate_core::dra::DRIVER;
use shardgate_core::text::quoted;

use crate::pod::ReviewedPod;

/// It displays as a warning for the pod's author.
pub(super) enum Neighbour<'a> {
    Scheduler(&'a str),
    Kueue,
    Vcluster,
}

impl<'a> Neighbour<'a> {
    pub(super) fn of(pod: &'a ReviewedPod) -> Option<Self> {
        let labels = pod.metadata.as_ref().map(|metadata| &metadata.labels);
        match pod.spec.scheduler_name.as_deref() {
            _ if labels.is_some_and(|labels| labels.vcluster.is_some()) => Some(Self::Vcluster),
            Some(name) if !["", "default-scheduler"].contains(&name) => Some(Self::Scheduler(name)),
            _ => labels?.kueue_queue.map(|_| Self::Kueue),
        }
    }
}

impl fmt::Display for Neighbour<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scheduler(name) => write!(
                f,
                "the pod gets a claim, so it will not start unless the scheduler {} has DRA and \
                 the feature gate DRAConsumableCapacity; if it lacks them, remove `schedulerName`",
                quoted(name)
            ),
            Self::Kueue => write!(
                f,
                "the pod gets a claim, which Kueue admits only if its `deviceClassMappings` has \
                 {DRIVER}; ask in MiB, since it admits no percentage of devices of several sizes"
            ),
            Self::Vcluster => f.write_str(
                "the pod gets a claim that its virtual cluster does not know, so its status there \
                 may stay Pending while it runs; ask for whole devices, and pick none",
            ),
        }
    }
}
