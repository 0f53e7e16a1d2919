//! Finds the pods that would be stranded if the plugin left their node.
//!
//! The kubelet cannot finish deleting a pod with a claim, or start it again after a reboot, without
//! the claim's driver.

use std::collections::BTreeSet;
use std::future::ready;
use std::pin::pin;

use futures_util::{Stream, TryStreamExt as _};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{ListParams, ObjectMeta};
use kube::core::PartialObjectMeta;
use kube::{Api, Client, ResourceExt as _};
use shardgate_core::dra::{CLAIM_PREFIX, DRIVER};
use shardgate_core::problem::Problem;
use shardgate_core::reservation::{DeviceState, reported_devices};
use shardgate_core::text::some_of;

use crate::api::{ApiError, SMALL_PAGE, call, in_pages};
use crate::objects::Pod;
use crate::watch::namespaced_key;

/// Says who holds claims on the first of the nodes that the plugin `leaves`, if any has holders.
pub async fn stranded(
    client: &Client,
    leaves: impl Fn(&ObjectMeta) -> bool,
) -> Result<Option<Problem<()>>, ApiError> {
    let nodes = Api::<PartialObjectMeta<Node>>::all(client.clone());
    let mut nodes = pin!(in_pages(nodes, ListParams::default().limit(250)));
    while let Some(node) = nodes.try_next().await? {
        if may_have_claims(&node.metadata)
            && leaves(&node.metadata)
            && let Some(problem) = stranded_on(client, &node.name_any()).await?
        {
            return Ok(Some(problem));
        }
    }
    Ok(None)
}

/// Says who holds claims on this node, if anyone does.
pub async fn stranded_on(client: &Client, node: &str) -> Result<Option<Problem<()>>, ApiError> {
    let holders = BTreeSet::from_iter(holders_on(client, node).await?);
    let names = some_of(&holders);
    let cause = format!("pods on {node} have claims, and cannot end without the plugin: {names}");
    let remedy = format!("end them first, as `kubectl drain {node} --ignore-daemonsets` does");
    Ok((!holders.is_empty()).then(|| Problem::new((), cause, remedy)))
}

/// Goes by what the node's plugin has last reported.
pub fn may_have_claims(node: &ObjectMeta) -> bool {
    let devices = reported_devices(node.annotations.as_ref());
    devices.iter().any(|device| device.state == DeviceState::Reserved)
}

/// Each as its namespace and name.
pub async fn holders_on(client: &Client, node: &str) -> Result<Vec<String>, ApiError> {
    let mut holders = Vec::new();
    let mut pods = pin!(live_pods(client, node));
    while let Some(pod) = pods.try_next().await? {
        if has_claim_of_ours(client, &pod).await? {
            holders.push(namespaced_key(&pod));
        }
    }
    Ok(holders)
}

/// The pods of a node that have not ended.
pub fn live_pods(client: &Client, node: &str) -> impl Stream<Item = Result<Pod, ApiError>> + use<> {
    let params = ListParams::default().fields(&format!("spec.nodeName={node}")).limit(SMALL_PAGE);
    let is_live = |pod: &Pod| !matches!(&*pod.status.phase, "Succeeded" | "Failed");
    in_pages(Api::all(client.clone()), params).try_filter(move |pod| ready(is_live(pod)))
}

async fn has_claim_of_ours(client: &Client, pod: &Pod) -> Result<bool, ApiError> {
    let entries = &pod.spec.resource_claims;
    let mut templates = entries.iter().flat_map(|entry| &entry.resource_claim_template_name);
    if templates.any(|name| name.starts_with(CLAIM_PREFIX)) {
        return Ok(true);
    }
    // Where the webhook is exempt, a claim can have any name.
    let claims =
        Api::<ResourceClaim>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    let entries = entries.iter().chain(&pod.status.resource_claim_statuses);
    for name in Vec::from_iter(entries.flat_map(|entry| &entry.resource_claim_name)) {
        let claim = call(claims.get_opt(name)).await?;
        let results = claim.and_then(|claim| claim.status?.allocation?.devices?.results);
        if results.into_iter().flatten().any(|result| result.driver == DRIVER) {
            return Ok(true);
        }
    }
    Ok(false)
}
