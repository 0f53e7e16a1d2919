//! Gives every Node more of the memory counter than its pods could ever ask for.
//!
//! The counter exists for quotas, but the scheduler keeps a pod off any node that lacks a resource.

use std::time::Duration;

use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;
use shardgate_admission::cluster::Nodes;
use shardgate_core::resource::{MEMORY_COUNTER, MEMORY_COUNTER_CAPACITY};
use shardgate_daemon::config::Loaded;
use shardgate_k8s::api::call;
use shardgate_k8s::objects::Node;
use shardgate_k8s::retry::{Backoff, Next, changes, keep};
use tokio::sync::watch;

/// The watch needs a moment to show a write.
const SETTLE: Duration = Duration::from_secs(1);

/// The counter stays when the setting is turned off, because running pods still request it.
pub(crate) async fn run(
    client: Client,
    config: watch::Receiver<Loaded>,
    nodes: watch::Receiver<Nodes>,
) {
    let api = Api::<Node>::all(client);
    let amount = json!({MEMORY_COUNTER: MEMORY_COUNTER_CAPACITY.to_string()});
    // The kubelet would copy the capacity itself, but only at its next report.
    let patch = Patch::Merge(json!({"status": {"capacity": amount, "allocatable": amount}}));
    let inputs = vec![changes(&config), changes(&nodes)];
    let write = || async {
        let is_on = config.borrow().config.admission.charges_memory();
        let lacking = if is_on { without_counter(&nodes.borrow()) } else { Vec::new() };
        if lacking.is_empty() {
            return Ok(Next::OnChange);
        }
        let mut outcome = Ok(Next::Within(Duration::ZERO));
        for name in &lacking {
            if let Err(error) = call(api.patch_status(name, &PatchParams::default(), &patch)).await
            {
                outcome = Err(error.into());
            }
        }
        tokio::time::sleep(SETTLE).await;
        outcome
    };
    keep(&format!("cannot give a Node {MEMORY_COUNTER}"), Backoff::default(), inputs, write).await;
}

fn without_counter(nodes: &Nodes) -> Vec<String> {
    let all = nodes.summary().into_iter().flat_map(|summary| summary.by_node.iter());
    let lacking = all.filter(|(_, node)| !node.lists(MEMORY_COUNTER));
    lacking.map(|(name, _)| name.clone()).collect()
}
