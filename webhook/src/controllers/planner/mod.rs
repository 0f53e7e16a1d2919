//! Runs the planner on one replica, and carries out its actions.

mod actions;
mod election;
mod events;
mod evictions;
mod metrics;
mod rescues;
mod term;
mod watches;

use std::future::pending;
use std::time::Duration;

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
use shardgate_planner::Action;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::actions::{Executor, Written};
use self::election::Election;
use self::events::PodEvents;
pub(crate) use self::metrics::PlannerMetrics;
use self::term::{Pass, Term};
use self::watches::Watches;
use super::device_class::Support;
use crate::caches::Caches;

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
    pub(crate) caches: Caches,
    pub(crate) metrics: PlannerMetrics,
}

impl PlannerController {
    pub(crate) async fn run(self, shutdown: CancellationToken) {
        self.await_need().await;
        // A plan can take 100 ms, in which a worker could answer no review. A thread of its own
        // also keeps the allocator from holding a plan's memory once for each worker.
        let dropped = CancellationToken::new();
        let _guard = dropped.clone().drop_guard();
        let thread = spawn_blocking(move || {
            Handle::current().block_on(async {
                tokio::select! {
                    biased;
                    () = dropped.cancelled() => {}
                    () = self.campaign(shutdown) => {}
                }
            });
        });
        if let Err(error) = thread.await {
            tracing::error!(%error, "the planner has ended");
        }
    }

    async fn campaign(&self, shutdown: CancellationToken) {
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
            let outcome = match owner {
                Some(owner) => {
                    let outcome = election.stand(Some(owner)).await;
                    outcome.map_err(|error| format!("cannot use its Lease: {error}"))
                }
                None => Err(format!("podtemplate/{NAME} is missing")),
            };
            self.report(&mut last_error, &outcome, PlannerState::default());
            if outcome == Ok(true) {
                tracing::info!("this replica now runs the planner");
                tokio::select! {
                    () = election.hold() => tracing::warn!("this replica has lost the planner's Lease"),
                    () = self.lead(template, evictor) => {}
                }
            } else {
                sleep(election::PERIOD).await;
            }
        }
    }

    async fn lead(&self, template: &Template, evictor: &Evictor) {
        let (watches, watching) =
            Watches::follow(&self.server, self.config.clone(), self.caches.namespaces.clone());
        let (events, recording) = PodEvents::new(self.server.client.clone());
        let term = Term::new(&watches, events, &self.metrics);
        tokio::join!(watching, recording, self.keep_planning(term, &watches, template, evictor));
    }

    async fn keep_planning(
        &self,
        mut term: Term<'_>,
        watches: &Watches,
        template: &Template,
        evictor: &Evictor,
    ) {
        let mut changes = watches.changes();
        changes.push(retry::changes(&self.support));
        let mut last_error = LastError::default();
        loop {
            let Pass { actions, state, took } = term.plan();
            let template = template.borrow().get(NAME).cloned();
            let client = &self.server.client;
            let executor = Executor {
                client,
                caches: &self.caches,
                evictor,
                template: template.as_ref(),
                metrics: &self.metrics,
            };
            let (written, outcome) = self.apply(&executor, actions).await;
            self.report(&mut last_error, &outcome, state);
            term.learn(&written).await;

            // In a large cluster, planning must leave most of the time to reviews.
            let pause = LEAST_PAUSE.max(took * 4);
            if outcome.is_err() {
                sleep(pause.max(PAUSE_AFTER_FAILURE)).await;
            } else {
                sleep(pause).await;
                drop(timeout(term.time_to_next_plan(), changes.next()).await);
            }
        }
    }

    async fn apply(
        &self,
        executor: &Executor<'_>,
        mut actions: Vec<Action>,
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
