//! Reads the planner's view of the cluster from the API server alone, with all lists side by side.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{self as api, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt as _};
use shardgate_core::view::View;
use shardgate_k8s::objects;
use shardgate_k8s::watch::{ApiObject, namespaced_key};
use shardgate_planner::Snapshot;
use shardgate_planner::objects::{Claim, Node, Pod, Reservation};

use crate::cluster::{for_each, list, status_code};

pub(crate) const LIVE_PODS: &str = "status.phase!=Succeeded,status.phase!=Failed";
pub(crate) const UNSCHEDULED_PODS: &str = "spec.nodeName=,status.phase=Pending";

/// The Nodes without their images, which are most of their size.
pub(crate) async fn nodes(client: &Client, params: ListParams) -> anyhow::Result<Vec<api::Node>> {
    let nodes: Vec<objects::Node> = list(Api::all(client.clone()), params).await?;
    Ok(nodes.into_iter().map(From::from).collect())
}

/// All that decides whether a pod fits.
pub(crate) async fn whole(client: &Client) -> anyhow::Result<Snapshot> {
    let (nodes, rest) =
        tokio::try_join!(nodes(client, ListParams::default()), without_nodes(client))?;
    Ok(Snapshot { nodes: of_nodes(nodes), ..rest })
}

pub(crate) async fn without_nodes(client: &Client) -> anyhow::Result<Snapshot> {
    let (claims, pods, volume_claims, volumes) = tokio::try_join!(
        claims(client),
        of_pods(client),
        view(client, |it: &PersistentVolumeClaim| namespaced_key(it), From::from),
        view(client, PersistentVolume::name_any, From::from),
    )?;
    Ok(Snapshot { claims, volume_claims, volumes, ..pods })
}

pub(crate) fn of_nodes(nodes: Vec<api::Node>) -> View<Box<Node>> {
    let entry = |node: api::Node| (node.name_any(), Box::new(Node::from(node)));
    nodes.into_iter().map(entry).collect()
}

pub(crate) async fn claims(client: &Client) -> anyhow::Result<View<Box<Claim>>> {
    view(client, |it: &ResourceClaim| namespaced_key(it), |claim| Box::new(claim.into())).await
}

/// The pods and the reservations.
pub(crate) async fn of_pods(client: &Client) -> anyhow::Result<Snapshot> {
    let mut pods = Vec::new();
    let mut reservations = Vec::new();
    let live = ListParams::default().fields(LIVE_PODS);
    for_each(Api::all(client.clone()), live, |pod: api::Pod| {
        let uid = pod.uid().unwrap_or_default();
        if crate::scheduling::is_reservation(&pod) {
            reservations.extend(Reservation::of(pod).map(|it| (uid, Box::new(it))));
        } else {
            pods.extend(Pod::of(pod).map(|it| (uid, Box::new(it))));
        }
    })
    .await?;
    let (pods, reservations) = (View::from_iter(pods), View::from_iter(reservations));
    Ok(Snapshot { pods, reservations, ..Snapshot::default() })
}

/// A kind that the cluster does not serve has no objects.
async fn view<K: ApiObject, T>(
    client: &Client,
    key: impl Fn(&K) -> String,
    keep: impl Fn(K) -> T,
) -> anyhow::Result<View<T>> {
    let mut all = BTreeMap::new();
    let add = |object| drop(all.insert(key(&object), keep(object)));
    match for_each(Api::all(client.clone()), ListParams::default(), add).await {
        Err(error) if status_code(&error) != Some(404) => Err(error),
        _ => Ok(View::Known(Arc::new(all))),
    }
}
