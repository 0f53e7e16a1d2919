//! What the planner is doing for a waiting pod, or why it does nothing, as the pod's author reads it.
//!
//! No text names another pod, which may be another team's.

use shardgate_core::pod::{EVICTING, NOT_EVICTING, PLACING, WAITING_FOR_TURN};
use shardgate_core::problem::Problem;
use shardgate_core::text::Interned;

/// The first three name a node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    Placing(Interned),
    Evicting(Interned),
    WaitingForTurn(Interned),
    NotEvicting(Obstacle),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Obstacle {
    NoVictims,
    NotEnough,
    Protected,
    PolicyNever,
    SwitchedOff,
    LeftToScheduler,
    Unjudged(Doubt),
    /// The scheduler did not put the pod where there was room.
    Stalled,
}

/// A constraint that only the scheduler can judge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Doubt {
    Scheduler,
    HostPort,
    Volume,
    Claim,
    Neighbours,
}

impl Status {
    /// Its code is the reason of the Event.
    pub fn describe(&self) -> Problem<&'static str> {
        match self {
            Self::Placing(node) => {
                let cause =
                    format!("Shardgate has found room on {node}, and is preparing a device");
                Problem::new(PLACING, cause, "wait a moment")
            }
            Self::Evicting(node) => {
                let cause = format!("Shardgate holds room on {node}, which other pods are leaving");
                Problem::new(EVICTING, cause, "wait for their grace period")
            }
            Self::WaitingForTurn(node) => {
                let cause = format!(
                    "Shardgate holds room on {node}, so that smaller pods no longer get ahead"
                );
                Problem::new(WAITING_FOR_TURN, cause, "wait for those that run there to end")
            }
            Self::NotEvicting(obstacle) => {
                let (cause, remedy) = obstacle.describe();
                Problem::new(NOT_EVICTING, format!("Shardgate evicts nothing, as {cause}"), remedy)
            }
        }
    }
}

impl Obstacle {
    fn describe(self) -> (String, &'static str) {
        let (cause, remedy) = match self {
            Self::NoVictims => (
                "no pod on a dynamic device has a lower priority",
                "wait for other pods to end, ask for less, or use a higher PriorityClass",
            ),
            Self::NotEnough => (
                "it would fit no node even without the pods that it may displace",
                "check its selectors, tolerations, processors and memory, or ask for less",
            ),
            Self::Protected => (
                "a disruption budget or a policy protects the pods that would have to go",
                "wait, or ask an administrator",
            ),
            Self::PolicyNever => (
                "the pod has `preemptionPolicy: Never`",
                "wait for other pods to end, or use another PriorityClass",
            ),
            Self::SwitchedOff => (
                "`admission.preemption` is false",
                "wait for other pods to end, or ask an administrator",
            ),
            Self::LeftToScheduler => {
                ("the scheduler can preempt for this pod by itself", "read the scheduler's Events")
            }
            Self::Stalled => (
                "the scheduler did not use the room that was last found for the pod",
                "read the scheduler's Events, while Shardgate tries again",
            ),
            Self::Unjudged(doubt) => {
                let (what, remedy) = doubt.describe();
                return (format!("it cannot tell which nodes suit {what}"), remedy);
            }
        };
        (cause.to_owned(), remedy)
    }
}

impl Doubt {
    /// What it is about, and what to do without it.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::Scheduler => ("another scheduler", "wait, or remove `schedulerName`"),
            Self::HostPort => ("the pod's `hostPort`", "wait, or use a Service instead"),
            Self::Volume => (
                "a volume that is not bound yet",
                "wait, or use a PersistentVolumeClaim that is bound",
            ),
            Self::Claim => (
                "a claim with hand-written CEL or constraints, or of another driver",
                "wait, or ask for a resource such as nvidia.com/gpu.sliced",
            ),
            Self::Neighbours => (
                "a `namespaceSelector`, `minDomains` or node policy in the pod's affinity or spread",
                "wait, or leave that field out",
            ),
        }
    }
}
