//! What the leader watches. The watches end when this is dropped.

use std::fmt::Debug;

use futures_util::FutureExt as _;
use futures_util::future::join_all;
use futures_util::stream::{self, SelectAll};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use kube::{Api, ResourceExt as _};
use shardgate_core::dra::CLAIM_PREFIX;
use shardgate_core::footprint::footprint;
use shardgate_core::view::View;
use shardgate_daemon::config::Loaded;
use shardgate_k8s::retry::{Changes, changes};
use shardgate_k8s::watch::{ApiServer, namespaced_key as key};
use shardgate_planner::Snapshot;
use shardgate_planner::objects::{Budget, Claim, Node, Pod, Reservation, Volume, VolumeClaim};
use tokio::sync::watch::Receiver;

use crate::review::Labels;

/// What a view takes for an object's key.
const ENTRY_BYTES: usize = 200;

pub(super) struct Watches {
    config: Receiver<Loaded>,
    namespaces: Receiver<View<Labels>>,
    reservations: Receiver<View<Box<Reservation>>>,
    nodes: Receiver<View<Box<Node>>>,
    pods: Receiver<View<Box<Pod>>>,
    claims: Receiver<View<Box<Claim>>>,
    templates: Receiver<View<()>>,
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
        let pod = |pod| Pod::of(pod).map(Box::new);
        let (pods, of_pods) = server.mirror(Api::all(client()), live, uid, pod, |pod| pod.cost());
        let ours = Api::default_namespaced(client());
        let reservation = |pod| Reservation::of(pod).map(Box::new);
        let (reservations, of_reservations) =
            server.mirror(ours, "", core::Pod::name_any, reservation, |_| 0);
        let (nodes, of_nodes) =
            server.mirror(Api::all(client()), "", core::Node::name_any, boxed, |_| 0);
        let all = Api::<ResourceClaim>::all(client());
        let (claims, of_claims) =
            server.mirror(all, "", key, boxed::<_, Claim>, |claim| claim.cost());
        let (templates, of_templates) =
            server.mirror(Api::all(client()), "", key, hand_written, |()| ENTRY_BYTES);
        let all = Api::<PodDisruptionBudget>::all(client());
        let (budgets, of_budgets) = server.mirror(all, "", key, |it| Some(it.into()), with_entry);
        let all = Api::<core::PersistentVolumeClaim>::all(client());
        let (volume_claims, of_volume_claims) =
            server.mirror(all, "", key, |it| Some(it.into()), with_entry);
        let watches = Self {
            config,
            namespaces,
            reservations,
            nodes,
            pods,
            claims,
            templates,
            budgets,
            volume_claims,
            volumes: server.follow(Api::<core::PersistentVolume>::all(client()), "", From::from),
        };
        let all = [
            of_pods,
            of_reservations,
            of_nodes,
            of_claims,
            of_templates,
            of_budgets,
            of_volume_claims,
        ];
        (watches, join_all(all).map(drop))
    }

    pub(super) fn changes(&self) -> SelectAll<Changes> {
        stream::select_all([
            changes(&self.config),
            changes(&self.namespaces),
            changes(&self.reservations),
            changes(&self.nodes),
            changes(&self.pods),
            changes(&self.claims),
            changes(&self.templates),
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
            templates: self.templates.borrow().clone(),
            budgets: self.budgets.borrow().clone(),
            volume_claims: self.volume_claims.borrow().clone(),
            volumes: self.volumes.borrow().clone(),
        }
    }
}

fn hand_written(template: ResourceClaimTemplate) -> Option<()> {
    (!template.name_any().starts_with(CLAIM_PREFIX) && Claim::is_asked_by(template)).then_some(())
}

fn with_entry(value: &impl Debug) -> usize {
    ENTRY_BYTES + footprint(value)
}

/// A map's nodes are half empty, so large values take less memory outside it.
fn boxed<K, T: From<K>>(object: K) -> Option<Box<T>> {
    Some(Box::new(object.into()))
}
