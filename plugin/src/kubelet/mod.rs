//! The kubelet's side: one registered endpoint for each resource.

mod directory;
mod endpoint;
mod server;
mod service;

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinHandle;

pub(crate) use self::directory::Directory;
use self::endpoint::Endpoint;
pub(crate) use self::service::listed_size;
use crate::offer::Offer;
use crate::report::Board;
use crate::scheduled::Volcano;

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
}

impl Endpoints {
    pub(crate) fn new(directory: Directory, board: Arc<Board>, volcano: Arc<Volcano>) -> Self {
        directory.remove_stale_sockets();
        Self { directory, board, volcano, running: BTreeMap::new() }
    }

    /// Serves exactly these resources from now on.
    pub(crate) async fn publish(&mut self, offers: BTreeMap<String, Offer>) {
        let gone =
            Vec::from_iter(self.running.extract_if(.., |name, _| !offers.contains_key(name)));
        for (resource, offer) in offers {
            match self.running.get(&resource) {
                Some(running) if **running.offers.borrow() == offer => {}
                Some(running) => drop(running.offers.send_replace(Arc::new(offer))),
                None => self.start(resource, offer),
            }
        }
        // Without an empty list, the kubelet would count the old IDs for five more minutes.
        for (_, running) in &gone {
            running.offers.send_replace(Arc::default());
        }
        stop(gone).await;
    }

    /// Ends every stream and removes every socket.
    pub(crate) async fn close(self) {
        stop(self.running).await;
    }

    fn start(&mut self, resource: String, offer: Offer) {
        let (offers, receiver) = watch::channel(Arc::new(offer));
        let meter = self.board.meter(&resource);
        let endpoint = Endpoint::new(self.directory.clone(), meter, self.volcano.clone(), receiver);
        self.running.insert(resource, Running { offers, task: tokio::spawn(endpoint.run()) });
    }
}

async fn stop(endpoints: impl IntoIterator<Item = (String, Running)>) {
    let tasks: Vec<_> = endpoints.into_iter().map(|(_, running)| running.task).collect();
    futures_util::future::join_all(tasks).await;
}
