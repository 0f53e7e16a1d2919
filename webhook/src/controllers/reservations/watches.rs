//! What the leader watches. The watches end when this is dropped.

use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, Resource, ResourceExt as _};
use shardgate_core::config::Config;
use shardgate_core::view::View;
use shardgate_k8s::retry::{Changes, changes};
use shardgate_k8s::watch::ApiServer;
use shardgate_planner::Snapshot;
use shardgate_planner::objects::{self, Claim, Node, Pod, Reservation, Volume, VolumeClaim};
use tokio::sync::watch::Receiver;

pub(super) struct Watches {
    pub(super) reservations: Receiver<View<Option<Reservation>>>,
    nodes: Receiver<View<Arc<Node>>>,
    pods: Receiver<View<Arc<Pod>>>,
    claims: Receiver<View<Arc<Claim>>>,
    volume_claims: Receiver<View<VolumeClaim>>,
    volumes: Receiver<View<Volume>>,
}

impl Watches {
    pub(super) fn follow(server: &ApiServer) -> Self {
        let client = || server.client.clone();
        let live = "status.phase!=Succeeded,status.phase!=Failed";
        let uid = |pod: &core::Pod| pod.uid().unwrap_or_default();
        let volume_claims = Api::<core::PersistentVolumeClaim>::all(client());
        Self {
            reservations: server.follow(Api::default_namespaced(client()), "", Reservation::of),
            nodes: server.follow(Api::<core::Node>::all(client()), "", shared),
            pods: server.follow_by(Api::all(client()), live, uid, shared),
            claims: server.follow_by(Api::<ResourceClaim>::all(client()), "", key, shared),
            volume_claims: server.follow_by(volume_claims, "", key, From::from),
            volumes: server.follow(Api::<core::PersistentVolume>::all(client()), "", From::from),
        }
    }

    pub(super) fn changes(&self) -> Vec<Changes> {
        let Self { reservations, nodes, pods, claims, volume_claims, volumes } = self;
        let of_volumes = [changes(volume_claims), changes(volumes)];
        let others = [changes(reservations), changes(nodes), changes(pods), changes(claims)];
        others.into_iter().chain(of_volumes).collect()
    }

    pub(super) fn snapshot(&self, config: Arc<Config>) -> Snapshot {
        Snapshot {
            config,
            reservations: self.reservations.borrow().clone(),
            nodes: self.nodes.borrow().clone(),
            pods: self.pods.borrow().clone(),
            claims: self.claims.borrow().clone(),
            volume_claims: self.volume_claims.borrow().clone(),
            volumes: self.volumes.borrow().clone(),
        }
    }
}

fn key(object: &impl Resource) -> String {
    objects::key(object.meta())
}

/// A change copies a view while a snapshot has it, and this keeps that cheap.
fn shared<K, T: From<K>>(object: K) -> Arc<T> {
    Arc::new(object.into())
}
