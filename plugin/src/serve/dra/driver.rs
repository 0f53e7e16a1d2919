//! Keeps the driver registered and its pool published. It does nothing, and needs nothing of the
//! cluster, until the node first has a `dynamic` device.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_core::problem::{Code, Problem};
use shardgate_core::view::View;
use shardgate_k8s::api::CALL_DEADLINE;
use shardgate_k8s::dra::Unsupported;
use shardgate_k8s::retry::Backoff;
use shardgate_k8s::watch::await_answer;
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::health::{self, HealthReport};
use super::pool::{Content, Pool, Publisher, StoredSlice};
use super::preparer::Preparer;
use super::service::DraServer;
use super::{pods, slice};
use crate::observe::cluster::NodeAccess;
use crate::observe::{DraFacts, Observed, PublishedDevices};
use crate::plan::Plan;
use crate::serve::EndpointStates;

const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct DraDriver {
    preparer: Arc<Mutex<Preparer>>,
    /// Absent until the driver is first needed.
    content: watch::Sender<Option<Content>>,
    publication: watch::Receiver<Publication>,
    plan_wanted: Arc<Notify>,
    health: watch::Sender<HealthReport>,
    /// Whether no device is published any more, because the plugin is leaving.
    pub(crate) is_closed: bool,
}

#[derive(Default, PartialEq)]
struct Publication {
    /// Why the scheduler cannot have the devices.
    problem: Option<Problem>,
    /// The devices in the stored slices. Absent while they are unknown.
    published: Option<PublishedDevices>,
}

impl DraDriver {
    /// When its tasks end they leave the pool, so that a successor has no gap. The kubelet deletes
    /// the pool if none registers.
    pub(crate) fn start(
        access: Option<NodeAccess>,
        registry: PathBuf,
        preparer: Preparer,
        states: Arc<EndpointStates>,
        tasks: &mut JoinSet<()>,
    ) -> Self {
        let plan_wanted = preparer.plan_wanted.clone();
        let preparer = Arc::new(Mutex::new(preparer));
        let (content, contents) = watch::channel(None);
        let (report, publication) = watch::channel(Publication::default());
        let health = watch::Sender::default();
        if let Some(access) = access {
            let bound = Arc::new(Notify::new());
            tasks.spawn(pods::follow(access.clone(), preparer.clone(), bound.clone()));
            let task = DriverTask {
                publisher: Publisher::new(access.clone()),
                preparer: preparer.clone(),
                access,
                registry,
                states,
                bound,
                health: health.subscribe(),
                server: None,
                stored: None,
            };
            tasks.spawn(task.run(contents, report));
        } else {
            let problem = Some(unavailable("DRA needs API access", "see --node-name"));
            report.send_replace(Publication { problem, published: Some(PublishedDevices::new()) });
        }
        Self { preparer, content, publication, plan_wanted, health, is_closed: false }
    }

    /// Resolves when the pool has changed, or a claim is waiting for a newer plan.
    pub(crate) async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.publication.changed() => {}
            () = self.plan_wanted.notified() => {}
        }
    }

    pub(crate) async fn facts(&self) -> DraFacts {
        let preparer = self.preparer.lock().await;
        let publication = self.publication.borrow();
        DraFacts {
            claims: preparer.claims().clone(),
            claimed: preparer.claimed(),
            is_recovering: preparer.is_recovering,
            published: publication.published.clone(),
            problem: publication.problem.clone(),
        }
    }

    /// Prepares claims by this plan from now on. Returns `false` if it is out of date already.
    pub(crate) async fn accept(&self, plan: &Plan, observed: &Observed, at: Instant) -> bool {
        self.preparer.lock().await.update(&plan.devices, observed, at)
    }

    /// Publishes this plan's reserved devices from now on.
    pub(crate) fn publish(&self, plan: &Plan, node_uid: Option<String>) {
        let is_needed = plan.devices.iter().any(|device| device.offer.capacity.is_some());
        let report = health::report(&plan.devices);
        self.health.send_if_modified(|old| std::mem::replace(old, report) != *old);
        let devices = if self.is_closed { Vec::new() } else { slice::entries(&plan.devices) };
        let new = Content { devices, node_uid, is_needed };
        if self.content.borrow().as_ref().map_or(is_needed, |old| *old != new) {
            self.content.send_replace(Some(new));
        }
    }
}

struct DriverTask {
    access: NodeAccess,
    registry: PathBuf,
    preparer: Arc<Mutex<Preparer>>,
    states: Arc<EndpointStates>,
    publisher: Publisher,
    /// Signals that the server has started.
    bound: Arc<Notify>,
    health: watch::Receiver<HealthReport>,
    /// These two start once the cluster is known to have DRA.
    server: Option<DraServer>,
    stored: Option<watch::Receiver<View<StoredSlice>>>,
}

impl DriverTask {
    async fn run(
        mut self,
        mut contents: watch::Receiver<Option<Content>>,
        report: watch::Sender<Publication>,
    ) {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
        loop {
            let content = contents.wait_for(Option::is_some).await.map(|it| it.clone());
            let Ok(Some(content)) = content else { return };
            let outcome = self.step(&content).await;
            let is_settled = outcome.is_ok() || self.server.is_none() && !content.is_needed;
            if outcome.is_ok() {
                backoff.reset();
            }
            let new = Publication { problem: outcome.err(), published: self.published() };
            report.send_if_modified(|old| std::mem::replace(old, new) != *old);
            let stored_changes = async {
                match &mut self.stored {
                    Some(stored) => drop(stored.changed().await),
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                _ = contents.changed() => {}
                () = stored_changes => {}
                // This also ends the pause when the API server is back.
                _ = self.access.facts.changed(), if !is_settled => {}
                () = backoff.pause(), if !is_settled => {}
            }
        }
    }

    fn seen(&self) -> Arc<Pool> {
        self.stored.as_ref().and_then(|view| view.borrow().last_seen().cloned()).unwrap_or_default()
    }

    /// Absent while the watch is broken, so that no device is taken for withdrawn.
    fn published(&self) -> Option<PublishedDevices> {
        let is_stale =
            self.stored.as_ref().is_some_and(|it| matches!(*it.borrow(), View::Stale(_)));
        (!is_stale).then(|| self.seen().values().flat_map(|it| it.devices.clone()).collect())
    }

    async fn step(&mut self, content: &Content) -> Result<(), Problem> {
        if self.server.is_some() && content.is_in(&self.seen()) {
            return Ok(());
        }
        let support = self.publisher.probe().await;
        // A kubelet without DRA would refuse us, and we would never be ready. But the claims of
        // running pods must be unprepared, whatever the API server says.
        if self.server.is_none() && (support.is_ok() || self.preparer.lock().await.has_claims()) {
            self.start().await?;
        }
        let stored = self.seen();
        if support == Err(Unsupported::GateOff) && !stored.is_empty() {
            self.publish(&Content::default()).await?;
        }
        support?;
        // A pod that is bound before we have registered would wait a minute for its next try.
        if let Some(server) = &mut self.server {
            let registered = timeout(REGISTRATION_TIMEOUT, server.registered()).await;
            registered.map_err(|_| {
                unavailable(
                    "the kubelet has not registered the DRA driver",
                    "check plugin.kubeletRoot",
                )
            })?;
        }
        if !content.is_in(&stored) {
            self.publish(content).await?;
            tracing::info!(devices = content.devices.len(), "published the reserved devices");
        }
        Ok(())
    }

    async fn publish(&self, content: &Content) -> Result<(), Problem> {
        self.publisher.write(content).await.map_err(|error| {
            let cause = format!("cannot write the node's ResourceSlices: {error:#}");
            unavailable(cause, "check that the API server answers, and the chart's roles")
        })
    }

    async fn start(&mut self) -> Result<(), Problem> {
        let server = DraServer::bind(
            &self.registry,
            self.access.clone(),
            self.preparer.clone(),
            self.health.clone(),
            &self.states,
        );
        let directory = self.registry.display();
        self.server = Some(server.map_err(|error| {
            let cause = format!("cannot listen in {directory}: {error:#}");
            unavailable(cause, "check that --registry-dir is the kubelet's")
        })?);
        self.bound.notify_one();
        await_answer(self.stored.insert(self.publisher.follow()), CALL_DEADLINE).await;
        Ok(())
    }
}

fn unavailable(cause: impl Into<String>, remedy: &str) -> Problem {
    Problem::new(Code::DraUnavailable, cause, remedy)
}
