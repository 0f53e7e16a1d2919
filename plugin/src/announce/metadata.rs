//! Keeps our labels and annotations on the Node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kube::api::{Patch, PatchParams};
use serde_json::json;
use shardgate_core::node::{INJECTION, InjectionReport};
use shardgate_daemon::cluster::call;
use shardgate_daemon::last_error::LastError;
use tokio::sync::watch;

use crate::node::{Access, NodeFacts};
use crate::report::Overview;

const RETRY: Duration = Duration::from_secs(5);

/// The keys to set, and with `None` those to remove.
pub(crate) type Edit = BTreeMap<String, Option<String>>;

/// What the Node lacks.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct NodeEdits {
    labels: Edit,
    annotations: Edit,
}

/// Each is patched apart, so that a policy that refuses one does not hold up the other.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Labels,
    Annotations,
}

impl NodeEdits {
    pub(crate) fn new(
        node: &NodeFacts,
        mut labels: Edit,
        report: Option<&InjectionReport>,
    ) -> Self {
        labels.retain(|key, value| node.labels.get(key) != value.as_ref());
        let report = report.map(|report| json!(report).to_string());
        let annotation = (report != node.injection).then(|| (INJECTION.to_owned(), report));
        Self { labels, annotations: annotation.into_iter().collect() }
    }
}

impl Part {
    fn of(self, overview: &Overview) -> (&'static str, &Edit) {
        match self {
            Self::Labels => ("labels", &overview.node_edits.labels),
            Self::Annotations => ("annotations", &overview.node_edits.annotations),
        }
    }
}

pub(crate) async fn apply(
    access: Access,
    mut overviews: watch::Receiver<Arc<Overview>>,
    part: Part,
) {
    let nodes = access.nodes();
    let mut last_error = LastError::default();
    loop {
        let due = overviews.wait_for(|overview| !part.of(overview).1.is_empty()).await;
        let Ok(overview) = due.map(|overview| overview.clone()) else { return };
        let (field, edit) = part.of(&overview);
        let patch = Patch::Merge(json!({"metadata": {field: edit}}));
        let outcome = call(nodes.patch(&access.node, &PatchParams::default(), &patch)).await;
        if let Some(error) = last_error.news(&outcome) {
            tracing::warn!(%error, "cannot edit the Node's {field}; trying again");
        }
        // The edit stands in the overview until the watch on the Node has caught up.
        drop(tokio::time::timeout(RETRY, overviews.wait_for(|it| part.of(it).1 != edit)).await);
    }
}
