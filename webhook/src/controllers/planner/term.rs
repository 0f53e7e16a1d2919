//! What a replica keeps from one plan to the next, for as long as it leads.

use std::time::{Duration, Instant, UNIX_EPOCH};

use futures_util::StreamExt as _;
use shardgate_k8s::api::CALL_DEADLINE;
use shardgate_planner::{Action, Plan, Timers, plan};
use tokio::time::timeout;

use super::PlannerState;
use super::actions::Written;
use super::events::PodEvents;
use super::metrics::{PlannerMetrics, Waits};
use super::watches::Watches;

pub(super) struct Term<'a> {
    watches: &'a Watches,
    events: PodEvents,
    metrics: &'a PlannerMetrics,
    timers: Timers,
    waits: Waits,
    /// One moment, by the two clocks. A step of the wall clock must not move the timers.
    started: Instant,
    started_unix: Duration,
}

pub(super) struct Pass {
    pub(super) actions: Vec<Action>,
    pub(super) state: PlannerState,
    pub(super) took: Duration,
}

impl<'a> Term<'a> {
    pub(super) fn new(
        watches: &'a Watches,
        events: PodEvents,
        metrics: &'a PlannerMetrics,
    ) -> Self {
        Self {
            watches,
            events,
            metrics,
            timers: Timers::default(),
            waits: Waits::default(),
            started: Instant::now(),
            started_unix: UNIX_EPOCH.elapsed().unwrap_or_default(),
        }
    }

    pub(super) fn plan(&mut self) -> Pass {
        let snapshot = self.watches.snapshot();
        let now = self.now();
        let Plan { actions, notices, waiting } = plan(&snapshot, &mut self.timers, now);
        let took = self.now() - now;
        self.metrics.plans.observe(took.as_secs_f64());
        self.waits.update(self.metrics, &snapshot, &waiting, now);
        notices.iter().for_each(|notice| self.events.send(notice));
        let bound = snapshot.reservations().filter(|it| it.node.is_some()).count();
        let pending = snapshot.reservations().count() - bound;
        let state =
            PlannerState { is_leader: true, error: None, waiting: waiting.len(), pending, bound };
        Pass { actions, state, took }
    }

    /// Returns once the next plan will know of all that was done.
    pub(super) async fn learn(&mut self, written: &[Written]) {
        for written in written {
            if let Written::Refusal(uid) = written {
                self.timers.spare(uid);
            }
        }
        let mut changes = self.watches.changes();
        let shown = async {
            while !written.iter().all(|it| it.is_shown_by(&self.watches.snapshot())) {
                changes.next().await;
            }
        };
        drop(timeout(CALL_DEADLINE, shown).await);
    }

    /// If nothing changes.
    pub(super) fn time_to_next_plan(&self) -> Duration {
        self.timers.due().map_or(Duration::MAX, |due| due.saturating_sub(self.now()))
    }

    fn now(&self) -> Duration {
        self.started_unix + self.started.elapsed()
    }
}
