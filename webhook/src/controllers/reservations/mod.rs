//! Runs the planner on one replica, and carries out its actions.

mod actions;
mod election;
mod watches;

use std::future::pending;
use std::time::{Duration, Instant};

use futures_util::{FutureExt as _, StreamExt as _, stream};
use k8s_openapi::api::core::v1::PodTemplate;
use kube::api::ListParams;
use kube::{Api, Resource as _};
use shardgate_core::reservation::{NAME, is_reservation};
use shardgate_core::view::View;
use shardgate_daemon::config::Loaded;
use shardgate_k8s::api::{CALL_DEADLINE, call};
use shardgate_k8s::objects::Pod;
use shardgate_k8s::retry::{self, Backoff, LastError};
use shardgate_k8s::watch::{ApiServer, await_answer};
use shardgate_planner::{Action, Snapshot, Timers, plan};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::election::Election;
use self::watches::Watches;
use super::device_class::Support;
use crate::metrics::Counters;

/// Lets one pass cover the changes of a burst.
const LEAST_PAUSE: Duration = Duration::from_millis(20);
/// How often the planner's timers are looked at.
const TICK: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
const CALLS_AT_ONCE: usize = 8;

type Template = watch::Receiver<View<PodTemplate>>;

/// What this replica reports of the planner.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct PlannerState {
    pub(crate) is_leader: bool,
    pub(crate) error: Option<String>,
    /// The numbers of reservations, which only the leader knows.
    pub(crate) pending: usize,
    pub(crate) bound: usize,
}

pub(crate) struct Reservations {
    pub(crate) server: ApiServer,
    pub(crate) config: watch::Receiver<Loaded>,
    pub(crate) support: watch::Receiver<Support>,
    pub(crate) state: watch::Sender<PlannerState>,
    pub(crate) actions: Counters,
}

impl Reservations {
    pub(crate) async fn run(self, shutdown: CancellationToken) {
        self.await_need().await;
        let client = &self.server.client;
        let templates = Api::default_namespaced(client.clone());
        let mut template = self.server.follow_named(templates, NAME, |template| template);
        await_answer(&mut template, CALL_DEADLINE).await;
        let mut election = Election::new(client.clone());
        shutdown.run_until_cancelled(self.take_turns(&mut election, &template)).await;
        election.resign().await;
        pending().await
    }

    /// Waits until there can be slices, unless an earlier configuration has left reservations.
    async fn await_need(&self) {
        let mut support = self.support.clone();
        let leftovers = async {
            let pods = Api::<Pod>::default_namespaced(self.server.client.clone());
            let mut backoff = Backoff::default();
            let found = loop {
                match call(pods.list(&ListParams::default())).await {
                    Ok(list) => break list.items,
                    Err(_) => backoff.pause().await,
                }
            };
            if !found.iter().any(|pod| is_reservation(pod.spec.priority_class_name.as_deref())) {
                pending().await
            }
        };
        tokio::select! {
            () = support.wait_for(|support| *support == Support::Fine).map(drop) => {}
            () = leftovers => {}
        }
    }

    async fn take_turns(&self, election: &mut Election, template: &Template) {
        let mut last_error = LastError::default();
        loop {
            let owner = template.borrow().get(NAME).and_then(|template| template.owner_ref(&()));
            let outcome = election.stand(owner).await;
            let outcome = outcome.map_err(|error| format!("cannot use its Lease: {error}"));
            self.report(&mut last_error, &outcome, PlannerState::default());
            if outcome == Ok(true) {
                tracing::info!("this replica now runs the planner");
                tokio::select! {
                    () = election.hold() => tracing::warn!("this replica has lost the planner's Lease"),
                    () = self.lead(template) => {}
                }
            } else {
                sleep(election::PERIOD).await;
            }
        }
    }

    async fn lead(&self, template: &Template) {
        let mut watches = Watches::follow(&self.server);
        let mut changes = stream::select_all(watches.changes());
        changes.extend([retry::changes(&self.config), retry::changes(&self.support)]);
        let mut timers = Timers::default();
        let mut last_error = LastError::default();
        let start = Instant::now();
        loop {
            let snapshot = watches.snapshot(self.config.borrow().config.clone());
            let now = start.elapsed();
            let actions = tokio::task::block_in_place(|| plan(&snapshot, &mut timers, now));
            // In a large cluster, planning must leave most of the time to reviews.
            let pause = LEAST_PAUSE.max((start.elapsed() - now) * 4);
            let template = template.borrow().get(NAME).cloned();
            let outcome = self.apply(actions, template.as_ref(), &mut watches).await;
            self.report(&mut last_error, &outcome, leading(&snapshot));
            let patience =
                if timers.are_running() || outcome.is_err() { TICK } else { Duration::MAX };
            drop(snapshot);
            sleep(if outcome.is_ok() { pause } else { pause.max(PAUSE_AFTER_FAILURE) }).await;
            drop(timeout(patience, changes.next()).await);
        }
    }

    /// Returns once the watch shows what was done, since the next plan would otherwise do it again.
    async fn apply(
        &self,
        mut actions: Vec<Action<'_>>,
        template: Option<&PodTemplate>,
        watches: &mut Watches,
    ) -> anyhow::Result<()> {
        if *self.support.borrow() != Support::Fine {
            actions.retain(|action| !matches!(action, Action::Reserve(_)));
        }
        let calls = Vec::from_iter(actions.iter().map(|action| async move {
            let written = actions::apply(&self.server.client, template, action).await?;
            self.actions.get_or_create(&[("action", action.name())]).inc();
            anyhow::Ok(written)
        }));
        let outcomes: Vec<_> = stream::iter(calls).buffer_unordered(CALLS_AT_ONCE).collect().await;
        let written = Vec::from_iter(outcomes.iter().flatten().flatten());
        let shown =
            watches.reservations.wait_for(|view| written.iter().all(|it| it.is_shown_by(view)));
        drop(timeout(CALL_DEADLINE, shown.map(drop)).await);
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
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

fn leading(snapshot: &Snapshot) -> PlannerState {
    let bound = snapshot.reservations().filter(|reservation| reservation.node.is_some()).count();
    let pending = snapshot.reservations().count() - bound;
    PlannerState { is_leader: true, error: None, pending, bound }
}
