//! Keeps our labels and annotations on the Node.

use std::sync::Arc;

use kube::api::{Patch, PatchParams};
use serde_json::json;
use shardgate_k8s::api::call;
use shardgate_k8s::retry::{Backoff, LastError};
use tokio::sync::watch;

use super::labels::Edit;
use super::node::NodeStatus;
use crate::observe::cluster::Access;

/// Each is patched apart, so that a policy that refuses one does not hold up the other.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Labels,
    Annotations,
}

impl Part {
    fn of(self, status: &NodeStatus) -> (&'static str, &Edit) {
        match self {
            Self::Labels => ("labels", &status.node_edits.labels),
            Self::Annotations => ("annotations", &status.node_edits.annotations),
        }
    }
}

pub(crate) async fn apply(
    access: Access,
    mut statuses: watch::Receiver<Arc<NodeStatus>>,
    part: Part,
) {
    let nodes = access.nodes();
    let (mut last_error, mut backoff) = (LastError::default(), Backoff::default());
    loop {
        let due = statuses.wait_for(|status| !part.of(status).1.is_empty()).await;
        let Ok(status) = due.map(|status| status.clone()) else { return };
        let (field, edit) = part.of(&status);
        let patch = Patch::Merge(json!({"metadata": {field: edit}}));
        let outcome = call(nodes.patch(&access.node, &PatchParams::default(), &patch)).await;
        if let Some(error) = last_error.news(&outcome) {
            tracing::warn!(%error, "cannot edit the Node's {field}; trying again");
        }
        // The edit stands in the status until the watch on the Node has caught up.
        let caught_up = statuses.wait_for(|it| part.of(it).1 != edit);
        if tokio::time::timeout(backoff.next_pause(), caught_up).await.is_ok() {
            backoff.reset();
        }
    }
}
