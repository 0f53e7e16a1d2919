//! Tells each unschedulable pod why it does not fit, since its author may not read the Nodes.

use std::time::Duration;

use shardgate_core::text::short_hash;

use crate::fit::{Candidate, Fit, Verdict};
use crate::objects::Pod;
use crate::room::Rooms;
use crate::status::Status;
use crate::timers::Timers;
use crate::{NOTICE_DELAY, Notice, REMINDER, Snapshot};

/// A pod is judged again after half of its wait so far, within these bounds.
const LEAST_PERIOD: Duration = Duration::from_secs(10);
const LONGEST_PERIOD: Duration = Duration::from_secs(300);
/// Bounds the time that this adds to a plan. One pod is judged in any case.
const NODES_PER_PASS: usize = 2000;

/// What is remembered of one pod.
#[derive(Default)]
pub(crate) struct Explanation {
    since: Duration,
    due: Duration,
    /// The hash of the latest notice, and its time.
    told: Option<(String, Duration)>,
    /// Whether it would not fit even if other pods ended.
    is_hopeless: bool,
}

/// Judges some of the pods that are `due`. Returns the notices that are new, or need a reminder.
pub(crate) fn give<'a>(
    snapshot: &'a Snapshot,
    rooms: &Rooms<'a>,
    mut due: Vec<&'a Pod>,
    timers: &mut Timers,
) -> Vec<Notice<'a>> {
    let now = timers.now();
    if due.is_empty() {
        return Vec::new();
    }
    let mut turns = Vec::new();
    for _ in 0..(NODES_PER_PASS / rooms.iter().count().max(1)).max(1) {
        let Some(first) = due.first().copied() else { break };
        let alike = Vec::from_iter(due.extract_if(.., |pod| is_like(snapshot, first, pod)));
        turns.push((Candidate::stored(first.clone(), snapshot), alike));
    }
    if !due.is_empty() {
        timers.plan_again();
    }

    let fit = Fit::in_rooms(snapshot, rooms.clone());
    let mut notices = Vec::new();
    for (candidate, pods) in &turns {
        let misfit = match fit.verdict(candidate) {
            Verdict::Misfit(misfit) => Some(misfit),
            Verdict::Fits(_) | Verdict::Unknown => None,
        };
        for pod in pods {
            let known = timers.explanations.entry(pod.uid.clone()).or_default();
            known.due = now + ((now - known.since) / 2).clamp(LEAST_PERIOD, LONGEST_PERIOD);
            known.is_hopeless = misfit.as_ref().is_some_and(|it| !it.is_for_lack_of_room());
            if let Some(misfit) = &misfit
                && known.is_news(&misfit.problem.cause, now)
            {
                notices.push(Notice::Misfit(pod, misfit.problem.clone()));
            }
            let due = known.due;
            timers.has_passed(due);
        }
    }
    notices
}

/// Whether a notice only says that no pod is evicted, for a pod that no eviction would help.
pub(crate) fn is_beside_the_point(notice: &Notice<'_>, timers: &Timers) -> bool {
    let Notice::Waiting(pod, Status::NotEvicting(_)) = notice else { return false };
    timers.explanations.get(&pod.uid).is_some_and(|known| known.is_hopeless)
}

/// The pods that should be judged now. Those that are longest overdue come first.
pub(crate) fn due_pods<'a>(snapshot: &'a Snapshot, timers: &mut Timers) -> Vec<&'a Pod> {
    let now = timers.now();
    let mut pods = Vec::new();
    for pod in snapshot.pods().filter(|it| it.unscheduled.iter().any(|it| it.is_unschedulable)) {
        let new = || Explanation { since: now, due: now + NOTICE_DELAY, ..Explanation::default() };
        let due = timers.explanations.entry(pod.uid.clone()).or_insert_with(new).due;
        if timers.has_passed(due) {
            pods.push((due, pod));
        }
    }
    pods.sort_by_key(|(due, _)| *due);
    pods.into_iter().map(|(_, pod)| pod).collect()
}

fn is_like(snapshot: &Snapshot, a: &Pod, b: &Pod) -> bool {
    let demands = |pod| snapshot.claims_of(pod).map(|claim| &claim.demand);
    a.is_like(b) && demands(a).eq(demands(b))
}

impl Explanation {
    fn is_news(&mut self, cause: &str, now: Duration) -> bool {
        let hash = short_hash(cause, 16);
        let is_known = self.told.as_ref().is_some_and(|it| it.0 == hash && now < it.1 + REMINDER);
        if !is_known {
            self.told = Some((hash, now));
        }
        !is_known
    }
}
