//! What the leader watches. The watches end when this is dropped.

use futures_util::FutureExt as _;
use futures_util::future::join_all;
use futures_util::stream::{self, SelectAll};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, Resource, ResourceExt as _};
use shardgate_core::view::View;
use shardgate_daemon::config::Loaded;
use shardgate_k8s::retry::{Changes, changes};
use shardgate_k8s::watch::ApiServer;
use shardgate_planner::Snapshot;
use shardgate_planner::objects::{
    self, Budget, Claim, Node, Pod, Reservation, Volume, VolumeClaim,
};
use tokio::sync::watch::Receiver;

use crate::review::Labels;

pub(super) struct Watches {
    config: Receiver<Loaded>,
    namespaces: Receiver<View<Labels>>,
    reservations: Receiver<View<Box<Reservation>>>,
    nodes: Receiver<View<Box<Node>>>,
    pods: Receiver<View<Box<Pod>>>,
    claims: Receiver<View<Box<Claim>>>,
    budgets: Receiver<View<Budget>>,
    volume_claims: Receiver<View<VolumeClaim>>,
    volumes: Receiver<View<Volume>>,
}

impl Watches {
    /// The future keeps the large views current.
    ///
    /// A change copies a whole view if a snapshot has it at that moment. So the task that takes the
    /// snapshots should poll this future, and keep none across an `await`.
    pub(super) fn follow(
        server: &ApiServer,
        config: Receiver<Loaded>,
        namespaces: Receiver<View<Labels>>,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let client = || server.client.clone();
        let live = "status.phase!=Succeeded,status.phase!=Failed";
        let uid = |pod: &core::Pod| pod.uid().unwrap_or_default();
        let (pods, of_pods) =
            server.mirror(Api::all(client()), live, uid, |pod| Pod::of(pod).map(Box::new));
        let ours = Api::default_namespaced(client());
        let (reservations, of_reservations) =
            server.mirror(ours, "", core::Pod::name_any, |pod| Reservation::of(pod).map(Box::new));
        let (nodes, of_nodes) = server.mirror(Api::all(client()), "", core::Node::name_any, boxed);
        let (claims, of_claims) =
            server.mirror(Api::<ResourceClaim>::all(client()), "", key, boxed);
        let budgets = Api::<PodDisruptionBudget>::all(client());
        let volume_claims = Api::<core::PersistentVolumeClaim>::all(client());
        let watches = Self {
            config,
            namespaces,
            reservations,
            nodes,
            pods,
            claims,
            budgets: server.follow_by(budgets, "", key, From::from),
            volume_claims: server.follow_by(volume_claims, "", key, From::from),
            volumes: server.follow(Api::<core::PersistentVolume>::all(client()), "", From::from),
        };
        (watches, join_all([of_pods, of_reservations, of_nodes, of_claims]).map(drop))
    }

    pub(super) fn changes(&self) -> SelectAll<Changes> {
        stream::select_all([
            changes(&self.config),
            changes(&self.namespaces),
            changes(&self.reservations),
            changes(&self.nodes),
            changes(&self.pods),
            changes(&self.claims),
            changes(&self.budgets),
            changes(&self.volume_claims),
            changes(&self.volumes),
        ])
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        Snapshot {
            config: self.config.borrow().config.clone(),
            namespaces: self.namespaces.borrow().clone(),
            reservations: self.reservations.borrow().clone(),
            nodes: self.nodes.borrow().clone(),
            pods: self.pods.borrow().clone(),
            claims: self.claims.borrow().clone(),
            budgets: self.budgets.borrow().clone(),
            volume_claims: self.volume_claims.borrow().clone(),
            volumes: self.volumes.borrow().clone(),
        }
    }
}

fn key(object: &impl Resource) -> String {
    objects::key(object.meta())
}

/// A map's nodes are half empty, so large values take less memory outside it.
fn boxed<K, T: From<K>>(object: K) -> Option<Box<T>> {
    Some(Box::new(object.into()))
}
