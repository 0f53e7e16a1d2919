//! When the node has our taint, as a state machine that does no I/O and reads no clock.
//!
//! The scheduler counts by the Node's status, which lags the kubelet by up to ten seconds. If shards
//! went away without a taint, each pod that it sent in that time would fail. That would free room
//! for the next pod, until the whole queue had failed.
//!
//! Shards that we withdraw on purpose wait for the taint. A fault cannot wait, so there the taint
//! follows at once.

use std::collections::BTreeMap;
use std::time::Duration;

/// How long the scheduler gets to see the taint, and to finish the bindings that it had decided on.
const BINDING_TIME: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(3);
/// After this long without the API server, we withdraw the shards without a taint.
const API_TIMEOUT: Duration = Duration::from_secs(15);
/// The node is not kept tainted for a kubelet that does not report.
const KUBELET_TIMEOUT: Duration = Duration::from_secs(45);

/// What the plan needs of the taint.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TaintDemand {
    /// Whether some shards are waiting to be withdrawn.
    pub(crate) is_withdrawing: bool,
    /// The number of healthy IDs in each resource that we have served. Absent until it is known.
    pub(crate) healthy: Option<BTreeMap<String, usize>>,
    /// Whether the kubelet has all of our resources.
    pub(crate) is_registered: bool,
}

/// What matters of all the demands so far.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Demands {
    pub(super) latest: TaintDemand,
    /// How often healthy IDs were lost. Several demands can arrive between two steps, so a step
    /// cannot tell that from the demands which it sees.
    pub(super) losses: u64,
}

/// The states, in the order of one round. A duration is the time at which that state began.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Taint {
    /// Our predecessor may have left the taint, or have had more healthy shards than we have.
    Starting,
    Absent,
    Adding(Duration),
    /// The scheduler may still bind the pods that it had decided on.
    Binding(Duration),
    /// The kubelet is admitting the pods that are bound.
    Admitting(Duration),
    /// No pod is on its way to the node, so shards can be withdrawn.
    Effective,
    /// The Node still counts shards that are gone.
    Lagging(Duration),
    Removing,
}

/// What the call of the present state has found.
#[derive(Clone, Debug)]
pub(super) enum Answer {
    /// The state needs no call, or its call has succeeded.
    Done,
    Failed(String),
    NoApiAccess,
    Node {
        is_tainted: bool,
        allocatable: BTreeMap<String, usize>,
    },
    Pods {
        are_admitted: bool,
    },
}

#[derive(Debug, PartialEq)]
pub(super) struct Step {
    pub(super) state: Taint,
    /// The longest wait before the next step; none means for ever. A new demand ends the wait.
    pub(super) pause: Option<Duration>,
    pub(super) warning: Option<String>,
}

impl Taint {
    /// `has_shrunk` says whether healthy IDs were lost since the previous step.
    pub(super) fn next(
        self,
        demand: &TaintDemand,
        has_shrunk: bool,
        answer: Answer,
        now: Duration,
    ) -> Step {
        let go = |state| Step { state, pause: Some(Duration::ZERO), warning: None };
        let stay = |pause| Step { state: self, pause, warning: None };
        let give_up = |cause: &str| Step {
            warning: Some(format!("pods that are queued for the retiring IDs may fail: {cause}")),
            ..go(Self::Effective)
        };
        let untainted =
            |cause: &str| give_up(&format!("withdrawing them without a taint: {cause}"));
        match (self, answer) {
            (Self::Starting | Self::Absent | Self::Lagging(_) | Self::Removing, _)
                if demand.is_withdrawing || has_shrunk =>
            {
                go(Self::Adding(now))
            }
            (Self::Absent, _) => stay(None),

            (Self::Starting, Answer::Node { is_tainted: false, allocatable }) => {
                match demand.covers(&allocatable) {
                    None => stay(None),
                    Some(true) => go(Self::Absent),
                    Some(false) => go(Self::Adding(now)),
                }
            }
            (Self::Starting, _) => go(Self::Lagging(now)),

            (Self::Adding(_), Answer::Done | Answer::NoApiAccess) if !demand.is_withdrawing => {
                go(Self::Lagging(now))
            }
            (Self::Adding(_), Answer::Done) => go(Self::Binding(now)),
            (Self::Adding(_), Answer::NoApiAccess) => {
                untainted("there is no API access; see --node-name")
            }
            (Self::Adding(since), Answer::Failed(error)) if now - since > API_TIMEOUT => {
                untainted(&error)
            }
            (Self::Adding(_), _) => stay(Some(BINDING_TIME)),

            (Self::Binding(since), _) if now - since < BINDING_TIME => {
                stay(Some(since + BINDING_TIME - now))
            }
            (Self::Binding(_), _) => go(Self::Admitting(now)),

            (Self::Admitting(_), Answer::Pods { are_admitted: true }) => go(Self::Effective),
            (Self::Admitting(since), _) if now - since > KUBELET_TIMEOUT => {
                give_up("not every bound pod is known to be admitted")
            }
            (Self::Admitting(_), _) => stay(Some(POLL)),

            (Self::Effective, _) if demand.is_withdrawing => stay(None),
            (Self::Effective, _) => go(Self::Lagging(now)),

            (Self::Lagging(_), Answer::NoApiAccess | Answer::Node { is_tainted: false, .. }) => {
                go(Self::Absent)
            }
            (Self::Lagging(_), Answer::Node { allocatable, .. })
                if demand.is_registered && demand.covers(&allocatable) == Some(true) =>
            {
                go(Self::Removing)
            }
            (Self::Lagging(since), _) if now - since > KUBELET_TIMEOUT => go(Self::Removing),
            (Self::Lagging(_), Answer::Failed(_)) => stay(Some(RETRY)),
            (Self::Lagging(_), _) => stay(Some(POLL)),

            (Self::Removing, Answer::Failed(error)) => Step {
                warning: Some(format!(
                    "cannot make sure that the taint is gone; trying again: {error}"
                )),
                ..stay(Some(RETRY))
            },
            (Self::Removing, _) => go(Self::Absent),
        }
    }
}

impl Demands {
    /// Returns whether the demand differs from the last one.
    pub(super) fn push(&mut self, mut demand: TaintDemand) -> bool {
        // A resource that is no longer served must reach zero too.
        if let (Some(now), Some(before)) = (&mut demand.healthy, &self.latest.healthy) {
            before.keys().for_each(|resource| _ = now.entry(resource.clone()).or_default());
        }
        self.losses += u64::from(demand.has_shrunk_from(&self.latest));
        std::mem::replace(&mut self.latest, demand) != self.latest
    }
}

impl TaintDemand {
    fn has_shrunk_from(&self, earlier: &Self) -> bool {
        let Some((now, before)) = self.healthy.as_ref().zip(earlier.healthy.as_ref()) else {
            return false;
        };
        now.iter().any(|(resource, ids)| before.get(resource).is_some_and(|had| ids < had))
    }

    /// Whether the scheduler counts no more IDs than are healthy. Absent until we know how many are.
    fn covers(&self, allocatable: &BTreeMap<String, usize>) -> Option<bool> {
        let fits = |(resource, ids)| allocatable.get(resource).is_none_or(|counted| counted <= ids);
        self.healthy.as_ref().map(|healthy| healthy.iter().all(fits))
    }
}

#[cfg(test)]
mod tests {
    use super::Taint::*;
    use super::*;

    #[test]
    fn each_state_follows_its_demand_and_answer() {
        let [t0, t1, t20, t50] = [0, 1, 20, 50].map(Duration::from_secs);
        let failed = || Answer::Failed("refused".into());
        let node = |is_tainted, count| Answer::Node {
            is_tainted,
            allocatable: [("gpu".into(), count)].into(),
        };
        let pods = |are_admitted| Answer::Pods { are_admitted };
        // The state, whether shards are withdrawn, the answer and the time. Then the next state,
        // the pause in milliseconds, and whether there is a warning.
        let cases = [
            (Starting, false, node(false, 4), t1, Absent, Some(0), false),
            (Starting, false, node(false, 5), t1, Adding(t1), Some(0), false),
            (Starting, false, node(true, 4), t1, Lagging(t1), Some(0), false),
            (Absent, false, Answer::Done, t1, Absent, None, false),
            (Absent, true, Answer::Done, t1, Adding(t1), Some(0), false),
            (Adding(t0), true, Answer::Done, t1, Binding(t1), Some(0), false),
            (Adding(t0), true, failed(), t1, Adding(t0), Some(1000), false),
            (Adding(t0), true, failed(), t20, Effective, Some(0), true),
            (Adding(t0), true, Answer::NoApiAccess, t0, Effective, Some(0), true),
            (Binding(t0), true, Answer::Done, t1 / 4, Binding(t0), Some(750), false),
            (Binding(t0), true, Answer::Done, t1, Admitting(t1), Some(0), false),
            (Admitting(t0), true, pods(false), t20, Admitting(t0), Some(500), false),
            (Admitting(t0), true, pods(true), t1, Effective, Some(0), false),
            (Admitting(t0), true, failed(), t50, Effective, Some(0), true),
            (Effective, true, Answer::Done, t1, Effective, None, false),
            (Effective, false, Answer::Done, t1, Lagging(t1), Some(0), false),
            (Lagging(t0), false, node(true, 5), t20, Lagging(t0), Some(500), false),
            (Lagging(t0), false, node(true, 4), t1, Removing, Some(0), false),
            (Lagging(t0), false, node(true, 5), t50, Removing, Some(0), false),
            (Lagging(t0), false, node(false, 5), t1, Absent, Some(0), false),
            (Lagging(t0), false, failed(), t1, Lagging(t0), Some(3000), false),
            (Lagging(t0), true, node(true, 4), t1, Adding(t1), Some(0), false),
            (Removing, false, failed(), t50, Removing, Some(3000), true),
            (Removing, true, failed(), t1, Adding(t1), Some(0), false),
            (Removing, false, Answer::Done, t1, Absent, Some(0), false),
        ];
        for (state, is_withdrawing, answer, now, next, pause, warns) in cases {
            let demand = TaintDemand { is_withdrawing, ..serving(4) };
            let step = state.next(&demand, false, answer.clone(), now);
            let outcome = (step.state, step.pause.map(|it| it.as_millis()), step.warning.is_some());
            assert_eq!(outcome, (next, pause, warns), "{state:?} {answer:?}");
        }
        for waiting in [TaintDemand::default(), TaintDemand { is_registered: false, ..serving(4) }]
        {
            assert_eq!(Lagging(t0).next(&waiting, false, node(true, 0), t1).state, Lagging(t0));
        }
    }

    #[test]
    fn losing_healthy_ids_sets_the_taint() {
        let (then, now) = (Duration::ZERO, Duration::from_secs(1));
        let next =
            |state: Taint, has_shrunk| state.next(&serving(3), has_shrunk, Answer::Done, now);
        for state in [Starting, Absent, Lagging(then), Removing] {
            assert_eq!(next(state, true).state, Adding(now));
        }
        assert_eq!(next(Adding(then), false).state, Lagging(now));
    }

    #[test]
    fn each_loss_counts_whatever_comes_before_and_after_it() {
        let cases: [(&[usize], u64); 6] = [
            (&[0], 0),
            (&[3, 3, 4], 0),
            (&[2, 0], 1),
            (&[2, 4, 2], 1),
            (&[4, 3, 4], 1),
            (&[4, 3, 2], 2),
        ];
        for (counts, losses) in cases {
            let mut demands = Demands::default();
            counts.iter().for_each(|&ids| _ = demands.push(serving(ids)));
            assert_eq!(demands.losses, losses, "{counts:?}");
        }
    }

    fn serving(ids: usize) -> TaintDemand {
        let healthy = Some([("gpu".into(), ids)].into());
        TaintDemand { is_withdrawing: false, healthy, is_registered: true }
    }
}
