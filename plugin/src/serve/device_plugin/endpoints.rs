//! Starts and stops the endpoints, as resources come and go.
//!
//! When another plugin registers the same name, the kubelet calls that one from then on. Our
//! stream stays open, so only the kubelet's checkpoint and the Node show that it has happened.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::directory::Directory;
use super::endpoint::Endpoint;
use super::service::{Peers, PluginService};
use crate::plan::{Plan, ServedResource, resources};
use crate::serve::EndpointStates;

/// Twice the time between the kubelet's reports to the Node.
const REPORTED_WITHIN: Duration = Duration::from_secs(20);

/// Each endpoint is a task of its own, so one that fails does not hold up the others.
pub(crate) struct Endpoints {
    directory: Directory,
    states: Arc<EndpointStates>,
    peers: Peers,
    running: BTreeMap<String, Running>,
}

struct Running {
    /// Dropping this ends the endpoint, once the kubelet has been sent the last list.
    updates: watch::Sender<Arc<ServedResource>>,
    task: JoinHandle<()>,
    /// Since when the Node has shown none of our healthy IDs.
    uncounted: Option<Instant>,
}

impl Endpoints {
    pub(crate) fn new(directory: Directory, states: Arc<EndpointStates>, peers: Peers) -> Self {
        directory.remove_stale_sockets();
        Self { directory, states, peers, running: BTreeMap::new() }
    }

    /// Serves exactly this plan's resources from now on.
    pub(crate) async fn publish(&mut self, plan: &Plan) {
        let resources = resources(&plan.devices);
        let gone =
            Vec::from_iter(self.running.extract_if(.., |name, _| !resources.contains_key(name)));
        for (name, resource) in resources {
            match self.running.get(&name) {
                Some(running) if **running.updates.borrow() == resource => {}
                // The kubelet would accept our new list, but send Allocate to the other plugin.
                Some(_) if plan.contested.contains(&name) => {
                    self.reclaim(name, resource.into(), "another plugin has registered it").await;
                }
                Some(running) => drop(running.updates.send_replace(resource.into())),
                None => self.start(name, resource.into()),
            }
        }
        // Without an empty list, the kubelet would count the old IDs for five more minutes.
        for (_, running) in &gone {
            running.updates.send_replace(Arc::default());
        }
        stop(gone).await;
    }

    /// Registers again for a resource that another plugin took over and then left. That is harmless,
    /// because the scheduler sends no pods while the Node shows none of it.
    pub(crate) async fn revive(&mut self, none_allocatable: &BTreeSet<String>) {
        let mut lost = Vec::new();
        for (name, Running { updates, uncounted, .. }) in &mut self.running {
            let resource = updates.borrow().clone();
            if !none_allocatable.contains(name) || resource.healthy() == 0 {
                *uncounted = None;
            } else if uncounted.get_or_insert_with(Instant::now).elapsed() > REPORTED_WITHIN {
                lost.push((name.clone(), resource));
            }
        }
        for (name, resource) in lost {
            self.reclaim(name, resource, "the Node shows none of our healthy IDs").await;
        }
    }

    /// The number of healthy IDs in each resource that is served.
    pub(crate) fn healthy(&self) -> BTreeMap<String, usize> {
        self.running
            .iter()
            .map(|(name, it)| (name.clone(), it.updates.borrow().healthy()))
            .collect()
    }

    /// Ends every stream and removes every socket.
    pub(crate) async fn close(self) {
        stop(self.running).await;
    }

    async fn reclaim(&mut self, name: String, resource: Arc<ServedResource>, reason: &str) {
        tracing::warn!(resource = name, reason, "registering again");
        stop(self.running.remove_entry(&name)).await;
        self.start(name, resource);
    }

    fn start(&mut self, name: String, resource: Arc<ServedResource>) {
        let (updates, receiver) = watch::channel(resource);
        let service = PluginService {
            state: self.states.add(&name),
            peers: self.peers.clone(),
            updates: receiver,
            streams: Default::default(),
            stop: Default::default(),
        };
        let task = tokio::spawn(Endpoint::new(self.directory.clone(), service).run());
        self.running.insert(name, Running { updates, task, uncounted: None });
    }
}

async fn stop(endpoints: impl IntoIterator<Item = (String, Running)>) {
    let tasks: Vec<_> = endpoints.into_iter().map(|(_, running)| running.task).collect();
    futures_util::future::join_all(tasks).await;
}
