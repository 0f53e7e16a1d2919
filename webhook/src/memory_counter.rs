//! Gives every Node more of the memory counter than its pods could ever ask for.
//!
//! The counter exists for quotas, but the scheduler keeps a pod off any node that lacks a resource.

use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;
use shardgate_core::resource::{MEMORY_COUNTER, MEMORY_COUNTER_CAPACITY};
use shardgate_daemon::backoff::Backoff;
use shardgate_daemon::cluster::call;
use shardgate_daemon::config::Current;
use shardgate_daemon::last_error::LastError;
use shardgate_daemon::objects::Node;
use tokio::sync::watch;

use crate::cluster::Nodes;

/// The counter stays when the setting is turned off, because running pods still request it.
pub(crate) async fn keep(
    client: Client,
    mut config: watch::Receiver<Current>,
    mut nodes: watch::Receiver<Nodes>,
) {
    let (api, amount) =
        (Api::<Node>::all(client), json!({MEMORY_COUNTER: MEMORY_COUNTER_CAPACITY.to_string()}));
    // The kubelet would copy the capacity itself, but only at its next report.
    let patch = Patch::Merge(json!({"status": {"capacity": amount, "allocatable": amount}}));
    let (mut last_error, mut backoff) = (LastError::default(), Backoff::default());
    loop {
        let is_on = config.borrow_and_update().loaded.config.admission.charges_memory();
        let lacking = if is_on { without_counter(&nodes.borrow_and_update()) } else { Vec::new() };
        let mut outcome = Ok(());
        for name in &lacking {
            let patched = call(api.patch_status(name, &PatchParams::default(), &patch)).await;
            outcome = outcome.and(patched.map(drop));
        }
        if let Some(error) = last_error.news(&outcome) {
            tracing::warn!(%error, "cannot give a Node {MEMORY_COUNTER}; trying again");
        }
        if !lacking.is_empty() {
            // The watch needs a moment to show a success, too.
            backoff.pause().await;
            if outcome.is_ok() {
                backoff.reset();
            }
            continue;
        }
        tokio::select! {
            Ok(()) = config.changed() => {}
            Ok(()) = nodes.changed(), if is_on => {}
            else => return,
        }
    }
}

fn without_counter(nodes: &Nodes) -> Vec<String> {
    let all = nodes.summary().into_iter().flat_map(|summary| summary.by_node.iter());
    let lacking = all.filter(|(_, node)| !node.resources.iter().any(|it| it == MEMORY_COUNTER));
    lacking.map(|(name, _)| name.clone()).collect()
}
