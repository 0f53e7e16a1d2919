//! What the leader watches. The watches end when this is dropped.

use std::sync::Arc;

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
    /// A change copies a view while a snapshot has it, and the `Arc`s keep that cheap.
    reservations: Receiver<View<Arc<Reservation>>>,
    nodes: Receiver<View<Arc<Node>>>,
    pods: Receiver<View<Arc<Pod>>>,
    claims: Receiver<View<Arc<Claim>>>,
    budgets: Receiver<View<Budget>>,
    volume_claims: Receiver<View<VolumeClaim>>,
    volumes: Receiver<View<Volume>>,
}

impl Watches {
    pub(super) fn follow(
        server: &ApiServer,
        config: Receiver<Loaded>,
        namespaces: Receiver<View<Labels>>,
    ) -> Self {
        let client = || server.client.clone();
        let live = "status.phase!=Succeeded,status.phase!=Failed";
        let uid = |pod: &core::Pod| pod.uid().unwrap_or_default();
        let ours = Api::<core::Pod>::default_namespaced(client());
        let reservation = |pod| Reservation::of(pod).map(Arc::new);
        let budgets = Api::<PodDisruptionBudget>::all(client());
        let volume_claims = Api::<core::PersistentVolumeClaim>::all(client());
        Self {
            config,
            namespaces,
            reservations: server.follow_some(ours, "", core::Pod::name_any, reservation),
            nodes: server.follow(Api::<core::Node>::all(client()), "", shared),
            pods: server.follow_some(Api::all(client()), live, uid, |it| Pod::of(it).map(Arc::new)),
            claims: server.follow_by(Api::<ResourceClaim>::all(client()), "", key, shared),
            budgets: server.follow_by(budgets, "", key, From::from),
            volume_claims: server.follow_by(volume_claims, "", key, From::from),
            volumes: server.follow(Api::<core::PersistentVolume>::all(client()), "", From::from),
        }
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

fn shared<K, T: From<K>>(object: K) -> Arc<T> {
    Arc::new(object.into())
}
