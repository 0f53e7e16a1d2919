//! Runs the planner on one replica, and carries out its actions.

mod actions;
mod election;
mod events;
mod evictions;
mod metrics;
mod watches;

use std::future::pending;
use std::time::{Duration, Instant, UNIX_EPOCH};

use futures_util::{FutureExt as _, StreamExt as _, stream};
use k8s_openapi::api::core::v1::PodTemplate;
use kube::api::ListParams;
use kube::{Api, Resource as _};
use shardgate_core::reservation::NAME;
use shardgate_core::view::View;
use shardgate_daemon::config::Loaded;
use shardgate_k8s::api::{CALL_DEADLINE, call};
use shardgate_k8s::client;
use shardgate_k8s::eviction::Evictor;
use shardgate_k8s::objects::Pod;
use shardgate_k8s::retry::{self, Backoff, LastError};
use shardgate_k8s::watch::{ApiServer, await_answer};
use shardgate_planner::{Action, Plan, Snapshot, Timers, plan};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::actions::{Executor, Written};
use self::election::Election;
use self::events::PodEvents;
pub(crate) use self::metrics::PlannerMetrics;
use self::metrics::Waits;
use self::watches::Watches;
use super::device_class::Support;
use crate::review::Labels;

/// Lets one pass cover the changes of a burst.
const LEAST_PAUSE: Duration = Duration::from_millis(20);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
const CALLS_AT_ONCE: usize = 8;
/// The chart's policies require this label on our Evictions.
const PLANNED: &str = "shardgate.dev/planned";

type Template = watch::Receiver<View<PodTemplate>>;

/// What this replica reports of the planner.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct PlannerState {
    pub(crate) is_leader: bool,
    pub(crate) error: Option<String>,
    /// The numbers of waiting slices and of reservations, which only the leader knows.
    pub(crate) waiting: usize,
    pub(crate) pending: usize,
    pub(crate) bound: usize,
}

pub(crate) struct PlannerController {
    pub(crate) server: ApiServer,
    pub(crate) config: watch::Receiver<Loaded>,
    pub(crate) support: watch::Receiver<Support>,
    pub(crate) state: watch::Sender<PlannerState>,
    pub(crate) namespaces: watch::Receiver<View<Labels>>,
    pub(crate) metrics: PlannerMetrics,
}

impl PlannerController {
    pub(crate) async fn run(self, shutdown: CancellationToken) {
        self.await_need().await;
        // The same settings have made the server's client. Should they fail now, the process restarts.
        let Ok(evictor) = client::own_config().await.and_then(Evictor::new) else { return };
        let evictor = evictor.labelled(PLANNED);
        let client = &self.server.client;
        let templates = Api::default_namespaced(client.clone());
        let mut template = self.server.follow_named(templates, NAME, |template| template);
        await_answer(&mut template, CALL_DEADLINE).await;
        let mut election = Election::new(client.clone());
        shutdown.run_until_cancelled(self.take_turns(&mut election, &template, &evictor)).await;
        election.resign().await;
        pending().await
    }

    /// Waits until there can be slices, unless an earlier configuration has left reservations.
    async fn await_need(&self) {
        let mut support = self.support.clone();
        let leftovers = async {
            let pods = Api::<Pod>::default_namespaced(self.server.client.clone());
            let any_reservation =
                ListParams::default().labels("app.kubernetes.io/component=reservation").limit(1);
            let mut backoff = Backoff::default();
            let found = loop {
                match call(pods.list_metadata(&any_reservation)).await {
                    Ok(list) => break list.items,
                    Err(_) => backoff.pause().await,
                }
            };
            if found.is_empty() {
                pending().await
            }
        };
        tokio::select! {
            () = support.wait_for(|support| *support == Support::Fine).map(drop) => {}
            () = leftovers => {}
        }
    }

    async fn take_turns(&self, election: &mut Election, template: &Template, evictor: &Evictor) {
        let mut last_error = LastError::default();
        loop {
            let owner = template.borrow().get(NAME).and_then(|template| template.owner_ref(&()));
            let outcome = election.stand(owner).await;
            let outcome = outcome.map_err(|error| format!("cannot use its Lease: {error}"));
            self.report(&mut last_error, &outcome, PlannerState::default());
            if outcome == Ok(true) {
                tracing::info!("this replica now runs the planner");
                let (events, recording) = PodEvents::new(self.server.client.clone());
                tokio::select! {
                    () = recording => {}
                    () = election.hold() => tracing::warn!("this replica has lost the planner's Lease"),
                    () = self.lead(template, evictor, &events) => {}
                }
            } else {
                sleep(election::PERIOD).await;
            }
        }
    }

    async fn lead(&self, template: &Template, evictor: &Evictor, events: &PodEvents) {
        let watches = Watches::follow(&self.server, self.config.clone(), self.namespaces.clone());
        let mut changes = watches.changes();
        changes.push(retry::changes(&self.support));
        let mut timers = Timers::default();
        let mut waits = Waits::default();
        let mut last_error = LastError::default();
        // Pods' times are the wall clock's, but a step of that clock must not move the timers.
        let (start, unix_start) = (Instant::now(), UNIX_EPOCH.elapsed().unwrap_or_default());
        let clock = || unix_start + start.elapsed();
        loop {
            let snapshot = watches.snapshot();
            let now = clock();
            let Plan { actions, notices, waiting } =
                block_in_place(|| plan(&snapshot, &mut timers, now));
            let took = clock() - now;
            self.metrics.plans.observe(took.as_secs_f64());
            waits.update(&self.metrics, &snapshot, &waiting, now);
            notices.iter().for_each(|notice| events.send(notice));

            let template = template.borrow().get(NAME).cloned();
            let client = &self.server.client;
            let executor =
                Executor { client, evictor, template: template.as_ref(), metrics: &self.metrics };
            let (written, outcome) = self.apply(&executor, actions).await;
            self.report(&mut last_error, &outcome, leading(&snapshot, waiting.len()));
            drop(snapshot);
            drop(timeout(CALL_DEADLINE, await_shown(&watches, &written)).await);
            let mut due = timers.due();
            for written in &written {
                if let Written::Refusal(uid) = written {
                    timers.spare(uid);
                    due = Some(now);
                }
            }

            // In a large cluster, planning must leave most of the time to reviews.
            let pause = LEAST_PAUSE.max(took * 4);
            if outcome.is_err() {
                sleep(pause.max(PAUSE_AFTER_FAILURE)).await;
                continue;
            }
            sleep(pause).await;
            let patience = due.map_or(Duration::MAX, |due| due.saturating_sub(clock()));
            drop(timeout(patience, changes.next()).await);
        }
    }

    async fn apply(
        &self,
        executor: &Executor<'_>,
        mut actions: Vec<Action<'_>>,
    ) -> (Vec<Written>, anyhow::Result<()>) {
        if *self.support.borrow() != Support::Fine {
            actions.retain(|action| !matches!(action, Action::Reserve(_)));
        }
        let calls = Vec::from_iter(actions.iter().map(|action| async move {
            let mut written = Vec::new();
            let outcome = executor.apply(action, &mut written).await;
            if outcome.is_ok() {
                self.metrics.actions.get_or_create(&[("action", action.name())]).inc();
            }
            (written, outcome)
        }));
        let (written, outcomes): (Vec<_>, Vec<_>) =
            stream::iter(calls).buffer_unordered(CALLS_AT_ONCE).unzip().await;
        (written.into_iter().flatten().collect(), outcomes.into_iter().collect())
    }

    fn report<T>(
        &self,
        last_error: &mut LastError,
        outcome: &Result<T, impl std::fmt::Display>,
        state: PlannerState,
    ) {
        if let Some(error) = last_error.news(outcome) {
            tracing::warn!(%error, "the planner has failed; trying again");
        }
        let error = last_error.current().map(str::to_owned);
        self.state.send_replace(PlannerState { error, ..state });
    }
}

/// Returns once the watches show all that was done.
async fn await_shown(watches: &Watches, written: &[Written]) {
    let mut changes = watches.changes();
    while !written.iter().all(|it| it.is_shown_by(&watches.snapshot())) {
        changes.next().await;
    }
}

fn leading(snapshot: &Snapshot, waiting: usize) -> PlannerState {
    let bound = snapshot.reservations().filter(|reservation| reservation.node.is_some()).count();
    let pending = snapshot.reservations().count() - bound;
    PlannerState { is_leader: true, error: None, waiting, pending, bound }
}
