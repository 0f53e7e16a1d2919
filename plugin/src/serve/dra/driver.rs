//! Keeps the driver registered and its pool published. It does nothing, and needs nothing of the
//! cluster, until the node first has a `dynamic` device.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use shardgate_core::problem::{Code, Problem};
use shardgate_k8s::api::CALL_DEADLINE;
use shardgate_k8s::dra::Unsupported;
use shardgate_k8s::retry::Backoff;
use shardgate_k8s::watch::{View, await_answer};
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::pool::{Content, Pool, Publisher, Stored};
use super::preparer::Preparer;
use super::service::Server;
use super::{pods, slice};
use crate::observe::cluster::Access;
use crate::plan::PlannedDevice;
use crate::report::SharedStatus;

const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Driver {
    pub(crate) preparer: Arc<Mutex<Preparer>>,
    /// Absent until the driver is first needed.
    content: watch::Sender<Option<Content>>,
    state: watch::Receiver<State>,
    task: JoinSet<()>,
}

#[derive(Default)]
struct State {
    /// Why the scheduler cannot have the devices.
    problem: Option<Problem>,
    /// The devices in the stored slices.
    published: BTreeSet<String>,
}

impl Driver {
    pub(crate) fn start(
        access: Option<Access>,
        registry: PathBuf,
        preparer: Preparer,
        status: Arc<SharedStatus>,
    ) -> Self {
        let preparer = Arc::new(Mutex::new(preparer));
        let (content, contents) = watch::channel(None);
        let (report, state) = watch::channel(State::default());
        let mut task = JoinSet::new();
        match access {
            Some(access) => {
                let (publisher, preparer) = (Publisher::new(access.clone()), preparer.clone());
                let (server, stored, pods) = Default::default();
                let running =
                    Running { access, registry, preparer, status, publisher, server, stored, pods };
                task.spawn(running.run(contents, report));
            }
            None => report.send_modify(|state| {
                state.problem = Some(unavailable("DRA needs API access", "see --node-name"));
            }),
        }
        Self { preparer, content, state, task }
    }

    /// Publishes these devices from now on.
    pub(crate) fn publish(&self, devices: &[Arc<PlannedDevice>], node_uid: Option<String>) {
        let is_needed = devices.iter().any(|device| device.dynamic().is_some());
        let new = Content { devices: slice::entries(devices), node_uid };
        self.content.send_if_modified(|content| {
            let is_news = content.as_ref().map_or(is_needed, |old| *old != new);
            is_news.then(|| *content = Some(new)).is_some()
        });
    }

    pub(crate) fn problem(&self) -> Option<Problem> {
        self.state.borrow().problem.clone()
    }

    /// The keys of the devices that a claim has, or that the scheduler could still give to one.
    pub(crate) fn devices_in_use(&self, preparer: &Preparer) -> BTreeSet<String> {
        preparer.devices_in_use(&self.state.borrow().published)
    }

    /// Leaves the pool, so that a successor has no gap. The kubelet deletes it if none registers.
    pub(crate) async fn stop(mut self) {
        self.task.shutdown().await;
    }
}

struct Running {
    access: Access,
    registry: PathBuf,
    preparer: Arc<Mutex<Preparer>>,
    status: Arc<SharedStatus>,
    publisher: Publisher,
    /// These three start once the cluster is known to have DRA.
    server: Option<Server>,
    stored: Option<watch::Receiver<View<Stored>>>,
    pods: JoinSet<()>,
}

impl Running {
    async fn run(
        mut self,
        mut contents: watch::Receiver<Option<Content>>,
        report: watch::Sender<State>,
    ) {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
        loop {
            let content = contents.wait_for(Option::is_some).await.map(|it| it.clone());
            let Ok(Some(content)) = content else { return };
            let outcome = self.step(&content).await;
            let is_settled = outcome.is_ok() || self.server.is_none() && content.devices.is_empty();
            if outcome.is_ok() {
                backoff.reset();
            }
            report.send_replace(State {
                problem: outcome.err(),
                published: self.seen().values().flat_map(|slice| slice.devices.clone()).collect(),
            });
            let stored_changes = async {
                match &mut self.stored {
                    Some(stored) => drop(stored.changed().await),
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                _ = contents.changed() => {}
                () = stored_changes => {}
                () = backoff.pause(), if !is_settled => {}
            }
        }
    }

    fn seen(&self) -> Arc<Pool> {
        match self.stored.as_ref().map(|view| view.borrow().clone()) {
            Some(View::Known(pool)) => pool,
            _ => Arc::default(),
        }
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
            tracing::info!(devices = content.devices.len(), "published the dynamic devices");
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
        let (access, preparer) = (self.access.clone(), self.preparer.clone());
        let server = Server::bind(&self.registry, access.clone(), preparer.clone(), &self.status);
        let directory = self.registry.display();
        self.server = Some(server.map_err(|error| {
            let cause = format!("cannot listen in {directory}: {error:#}");
            unavailable(cause, "check that --registry-dir is the kubelet's")
        })?);
        self.pods.spawn(pods::follow(access, preparer));
        await_answer(self.stored.insert(self.publisher.follow()), CALL_DEADLINE).await;
        Ok(())
    }
}

fn unavailable(cause: impl Into<String>, remedy: &str) -> Problem {
    Problem::new(Code::DraUnavailable, cause, remedy)
}
