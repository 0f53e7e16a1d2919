//! Keeps our labels and annotations on the Node.

use std::time::Duration;

use serde_json::json;
use shardgate_core::node::{CORDON, INJECTION};
use shardgate_core::problem::Code;
use shardgate_core::reservation::DYNAMIC_DEVICES;
use shardgate_k8s::api::merge_patch;
use shardgate_k8s::retry::{Backoff, Next, changes, keep};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::labels::{self, Edit};
use crate::observe::Observed;
use crate::observe::cluster::NodeAccess;
use crate::plan::Proposal;

/// Several passes of the reconciler.
const SEEN_WITHIN: Duration = Duration::from_secs(5);

/// Labels and annotations are patched apart, so that a policy that refuses one does not hold up
/// the other.
pub(crate) struct NodeWriter {
    gfd_labels: bool,
    /// These two have the changes that the Node still needs.
    labels: watch::Sender<Edit>,
    annotations: watch::Sender<Edit>,
}

impl NodeWriter {
    pub(crate) fn start(
        access: Option<&NodeAccess>,
        gfd_labels: bool,
        tasks: &mut JoinSet<()>,
    ) -> Self {
        let writer =
            Self { gfd_labels, labels: Default::default(), annotations: Default::default() };
        if let Some(access) = access {
            tasks.spawn(patch(access.clone(), "labels", writer.labels.subscribe()));
            tasks.spawn(patch(access.clone(), "annotations", writer.annotations.subscribe()));
        }
        writer
    }

    /// `own_labels` is the setting `node.labels`.
    pub(crate) fn update(&self, observed: &Observed, proposal: &Proposal, own_labels: bool) {
        let mut labels = Edit::new();
        let mut annotations = Edit::new();
        if let Some(seen) = &observed.seen_node
            && observed.is_complete
        {
            let mut devices =
                Vec::from_iter(proposal.plan.devices.iter().map(|it| &it.layout.device));
            devices.retain(|device| {
                device.fault.as_ref().is_none_or(|it| it.code != Code::DeviceGone)
            });
            labels = labels::ours(if own_labels { &devices } else { &[] });
            if self.gfd_labels {
                labels.extend(labels::of_feature_discovery(&devices, &seen.labels));
            }
            labels.retain(|key, value| seen.labels.get(key) != value.as_ref());

            let report = (!devices.is_empty()).then(|| json!(proposal.injection).to_string());
            let dynamic =
                (!proposal.dynamic.is_empty()).then(|| json!(proposal.dynamic).to_string());
            annotations.insert(INJECTION.to_owned(), report);
            annotations.insert(DYNAMIC_DEVICES.to_owned(), dynamic);
            annotations.retain(|key, value| seen.annotations.get(key) != value.as_ref());
            if seen.cordon.is_empty() && !observed.node.cordon.is_empty() {
                annotations.insert(CORDON.to_owned(), Some(observed.node.cordon.join(",")));
            }
        }
        for (sender, edit) in [(&self.labels, labels), (&self.annotations, annotations)] {
            sender.send_if_modified(|old| std::mem::replace(old, edit) != *old);
        }
    }
}

async fn patch(access: NodeAccess, field: &str, edits: watch::Receiver<Edit>) {
    let failure = format!("cannot edit the Node's {field}");
    keep(&failure, Backoff::default(), vec![changes(&edits)], || async {
        let edit = edits.borrow().clone();
        if edit.is_empty() {
            return Ok(Next::OnChange);
        }
        merge_patch(&access.nodes(), &access.node, json!({"metadata": {field: edit}})).await?;
        // The edit stands until a pass has seen its effect. Sending it again before that could undo
        // what someone has done since, such as an uncordon.
        let mut later = edits.clone();
        let is_seen = timeout(SEEN_WITHIN, later.wait_for(|it| *it != edit)).await.is_ok();
        Ok(if is_seen { Next::OnChange } else { Next::AfterPause })
    })
    .await;
}
