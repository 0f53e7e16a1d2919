//! Refuses an edit that would take the plugin off a node where pods have claims.
//!
//! That is an edit of a Node's labels, or an edit or the deletion of the plugin's DaemonSet.

use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Node;
use kube::api::ObjectMeta;
use kube::{Api, Client, ResourceExt as _};
use serde::Deserialize;
use serde_json::Value;
use shardgate_admission::Refusal;
use shardgate_core::problem::Problem;
use shardgate_k8s::api::call;
use shardgate_k8s::claims::{stranded, stranded_on};
use shardgate_planner::objects;
use tokio::time::timeout;

use crate::envelope::{Reply, Review, ReviewRequest, ReviewResponse};

const DAEMON_SET: &str = "shardgate-plugin";
/// If the API server gave up on us first, it would allow the edit.
const LIST_TIMEOUT: Duration = Duration::from_secs(3);

/// Fails only if the body is not a review. An edit that cannot be judged is allowed.
pub(crate) async fn answer(client: Option<&Client>, body: &[u8]) -> Result<Reply, String> {
    let review = Review::<Value>::parse(&String::from_utf8_lossy(body));
    let review = review.map_err(|cause| format!("the body is no review: {cause}"))?;
    let request = review.request()?;
    let Some(client) = client else { return request.reply(ReviewResponse::allowed()) };
    request.reply(match check(client, request).await {
        Ok(None) => ReviewResponse::allowed(),
        Ok(Some(problem)) => {
            let problem = problem.context("this would stop Shardgate's plugin");
            tracing::info!(%problem, "refused an edit");
            ReviewResponse::refusal(Refusal::StrandsClaims, problem)
        }
        Err(error) => {
            tracing::warn!(error = format!("{error:#}"), "cannot check an edit for claims");
            ReviewResponse::warning(&[format!("not checked for claims: {error:#}")])
        }
    })
}

async fn check(
    client: &Client,
    request: &ReviewRequest<Value>,
) -> anyhow::Result<Option<Problem<()>>> {
    let Some(before) = &request.old_object else { return Ok(None) };
    let after = request.object.as_ref();
    if request.kind.kind == "DaemonSet" {
        let before = DaemonSet::deserialize(before)?;
        let after = after.map(DaemonSet::deserialize).transpose()?;
        let leaves = |node: &ObjectMeta| {
            runs_on(&before, node) && !after.as_ref().is_some_and(|after| runs_on(after, node))
        };
        return Ok(stranded(client, leaves).await?);
    }
    let Some(after) = after else { return Ok(None) };
    let before = Node::deserialize(before)?;
    let after = Node::deserialize(after)?;
    let plugin = call(Api::default_namespaced(client.clone()).get_opt(DAEMON_SET)).await?;
    if plugin.is_some_and(|it| runs_on(&it, &before.metadata) && !runs_on(&it, &after.metadata)) {
        // The chart sends only nodes with a reserved device, and those seldom have no claim.
        let cause = "the API server is slow to say whether pods on this node have claims";
        let found = timeout(LIST_TIMEOUT, stranded_on(client, &after.name_any())).await;
        return Ok(found.unwrap_or_else(|_| Ok(Some(Problem::new((), cause, "try again"))))?);
    }
    Ok(None)
}

fn runs_on(plugin: &DaemonSet, node: &ObjectMeta) -> bool {
    let node = objects::Node::from(Node { metadata: node.clone(), ..Node::default() });
    let pod = plugin.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
    pod.is_some_and(|pod| node.is_selected_by(pod))
}
