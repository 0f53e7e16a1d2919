//! How one instance gives way to the next without failing a pod.
//!
//! The kubelet fails a pod that arrives while no plugin is registered, and it cannot have two at
//! once. So the new instance gets ready beside the old one, and the taint covers only the switch.
//! Whichever instance holds the lock on the state directory owns the taint.

use std::fs::File;
use std::time::Duration;

use serde_json::json;
use shardgate_core::reservation::DYNAMIC_DEVICES;
use shardgate_k8s::api::merge_patch;
use tokio::time::{sleep, timeout};

use crate::model::NodeFacts;
use crate::observe::cluster::NodeAccess;
use crate::observe::discovery::Source;
use crate::reconciler::{Reconciler, Setup};
use crate::serve::device_plugin::Directory;
use crate::store::StateDir;

/// How long the pods that are already bound get to be admitted.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(15);
/// Twice the time between the kubelet's reports to the Node.
const REPORT_TIMEOUT: Duration = Duration::from_secs(20);
const SIGN_OFF_TIMEOUT: Duration = Duration::from_secs(2);

/// Waits for the lock, and looks for the devices meanwhile, so that the switch is short.
///
/// With `offers`, this instance counts as ready while it could take over. That lets a rollout end
/// the old one.
pub(super) async fn await_turn(setup: &mut Setup, offers: bool) -> anyhow::Result<File> {
    let Setup { store, directory, source, status, .. } = setup;
    let stand_by = async {
        let mut signal = None;
        loop {
            if offers && source.is_settled() {
                let verdict = could_take_over(store, directory, source);
                signal = verdict.as_ref().ok().and_then(|()| signal.or_else(|| store.stand_by()));
                status.standby.store(Some(verdict.into()));
            }
            source.idle().await;
        }
    };
    let lock = tokio::select! {
        biased;
        lock = store.lock() => lock,
        never = stand_by => never,
    };
    status.standby.store(None);
    lock
}

/// The error says what a rollout would break, such as by a wrong `--driver-root`.
fn could_take_over(store: &StateDir, directory: &Directory, source: &Source) -> Result<(), String> {
    let socket = directory.kubelet_socket();
    if !socket.exists() {
        return Err(format!("there is no {}; is --plugin-dir the kubelet's?", socket.display()));
    }
    source.lacks_vendor_of(&store.load()).map_or(Ok(()), |vendor| {
        let cause =
            source.problems_of(vendor).next().map(|it| format!(" ({it})")).unwrap_or_default();
        Err(format!(
            "this instance cannot read the {vendor} devices that the running one serves{cause}"
        ))
    })
}

/// Stops serving behind the taint, and releases the lock. The caller removes the taint if no
/// successor has taken the lock by then.
pub(super) async fn leave(
    mut reconciler: Reconciler,
    store: &StateDir,
    access: Option<&NodeAccess>,
    lock: &mut Option<File>,
    wait: Duration,
) -> anyhow::Result<()> {
    // A claim that arrived now could not be released unless a successor came.
    if !store.has_standby() {
        reconciler.close_to_claims();
    }
    // An uninstall has revoked our permissions by the end of this wait, so we never set a taint
    // that we could not remove.
    let waited = reconciler.run(sleep(wait), |_| store.has_standby()).await;
    let has_successor = store.has_standby();
    tracing::info!(has_successor, "leaving once no pod is on its way to this node");
    reconciler.prepare_to_leave();
    let tainted = reconciler.run(sleep(ADMISSION_TIMEOUT), Reconciler::is_tainted).await;

    let resources = reconciler.resources();
    let claims = reconciler.claims().await;
    reconciler.stop().await;
    if let Some(access) = access
        && !store.has_standby()
    {
        sign_off(access, &claims).await;
    }
    *lock = None;
    // Either the successor lifts the taint, or the scheduler learns that our resources are gone.
    let is_safe =
        |node: &NodeFacts| !node.is_tainted || resources.is_subset(&node.none_allocatable);
    if let Some(access) = access {
        access.await_facts(REPORT_TIMEOUT, is_safe).await;
    }
    waited.and(tainted)
}

/// Tells the planner that the node has no `dynamic` devices, so that it ends their reservations.
/// Those must stay while there are claims.
async fn sign_off(access: &NodeAccess, claims: &[String]) {
    if !claims.is_empty() {
        return tracing::warn!(?claims, "their pods cannot end until the plugin is back");
    }
    if access.facts().is_some_and(|node| node.annotations.contains_key(DYNAMIC_DEVICES)) {
        let patch = json!({"metadata": {"annotations": {DYNAMIC_DEVICES: null}}});
        let nodes = access.nodes();
        let removal = timeout(SIGN_OFF_TIMEOUT, merge_patch(&nodes, &access.node, patch));
        if !matches!(removal.await, Ok(Ok(()))) {
            tracing::warn!("cannot remove {DYNAMIC_DEVICES} from the Node");
        }
    }
}
