//! The kubelet's side: one registered endpoint for each resource.
//!
//! When another plugin registers the same name, the kubelet calls that one from then on. Our
//! stream stays open, so only the kubelet's checkpoint and the Node show that it has happened.

mod directory;
mod endpoint;
mod server;
mod service;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::task::JoinHandle;

pub(crate) use self::directory::Directory;
use self::endpoint::Endpoint;
pub(crate) use self::service::listed_size;
use crate::offer::Offer;
use crate::report::Board;
use crate::scheduled::Volcano;

/// Twice the time between the kubelet's reports to the Node.
const REPORTED_WITHIN: Duration = Duration::from_secs(20);

/// Each endpoint is a task of its own, so one that fails does not hold up the others.
pub(crate) struct Endpoints {
    directory: Directory,
    board: Arc<Board>,
    volcano: Arc<Volcano>,
    running: BTreeMap<String, Running>,
}

struct Running {
    /// Dropping this ends the endpoint, once the kubelet has been sent the last offer.
    offers: watch::Sender<Arc<Offer>>,
    task: JoinHandle<()>,
    /// Since when the Node has shown none of our healthy IDs.
    uncounted: Option<Instant>,
}

impl Endpoints {
    pub(crate) fn new(directory: Directory, board: Arc<Board>, volcano: Arc<Volcano>) -> Self {
        directory.remove_stale_sockets();
        Self { directory, board, volcano, running: BTreeMap::new() }
    }

    /// Serves exactly these resources from now on.
    pub(crate) async fn publish(
        &mut self,
        offers: BTreeMap<String, Offer>,
        contested: &BTreeSet<String>,
    ) {
        let gone =
            Vec::from_iter(self.running.extract_if(.., |name, _| !offers.contains_key(name)));
        for (resource, offer) in offers {
            match self.running.get(&resource) {
                Some(running) if **running.offers.borrow() == offer => {}
                // The kubelet would take our list, and ask the other plugin for our IDs.
                Some(_) if contested.contains(&resource) => {
                    self.reclaim(resource, offer.into(), "another plugin has registered it").await;
                }
                Some(running) => drop(running.offers.send_replace(offer.into())),
                None => self.start(resource, offer.into()),
            }
        }
        // Without an empty list, the kubelet would count the old IDs for five more minutes.
        for (_, running) in &gone {
            running.offers.send_replace(Arc::default());
        }
        stop(gone).await;
    }

    /// Takes back what another plugin took and then left. Registering again is harmless while
    /// the Node shows none, since no pods are sent.
    pub(crate) async fn revive(&mut self, none_allocatable: &BTreeSet<String>) {
        let mut lost = Vec::new();
        for (resource, Running { offers, uncounted, .. }) in &mut self.running {
            let offer = offers.borrow().clone();
            if !none_allocatable.contains(resource) || offer.healthy() == 0 {
                *uncounted = None;
            } else if uncounted.get_or_insert_with(Instant::now).elapsed() > REPORTED_WITHIN {
                lost.push((resource.clone(), offer));
            }
        }
        for (resource, offer) in lost {
            self.reclaim(resource, offer, "the Node shows none of our healthy IDs").await;
        }
    }

    /// Ends every stream and removes every socket.
    pub(crate) async fn close(self) {
        stop(self.running).await;
    }

    async fn reclaim(&mut self, resource: String, offer: Arc<Offer>, reason: &str) {
        tracing::warn!(%resource, reason, "registering again");
        stop(self.running.remove_entry(&resource)).await;
        self.start(resource, offer);
    }

    fn start(&mut self, resource: String, offer: Arc<Offer>) {
        let (offers, receiver) = watch::channel(offer);
        let meter = self.board.meter(&resource);
        let endpoint = Endpoint::new(self.directory.clone(), meter, self.volcano.clone(), receiver);
        let task = tokio::spawn(endpoint.run());
        self.running.insert(resource, Running { offers, task, uncounted: None });
    }
}

async fn stop(endpoints: impl IntoIterator<Item = (String, Running)>) {
    let tasks: Vec<_> = endpoints.into_iter().map(|(_, running)| running.task).collect();
    futures_util::future::join_all(tasks).await;
}
