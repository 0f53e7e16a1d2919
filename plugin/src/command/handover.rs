//! How one instance gives way to the next without failing a pod.
//!
//! The kubelet fails a pod that arrives while no plugin is registered, and it cannot have two at
//! once. So the new instance gets ready beside the old one, and the taint covers only the switch.
//! Whichever instance holds the lock on the state directory owns the taint.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::model::NodeFacts;
use crate::observe::discovery::Source;
use crate::reconciler::Reconciler;
use crate::report::SharedStatus;
use crate::serve::device_plugin::Directory;
use crate::store::StateDir;

/// How long the pods that are already bound get to be admitted.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(15);
/// Twice the time between the kubelet's reports to the Node.
const REPORT_TIMEOUT: Duration = Duration::from_secs(20);

/// Waits for the lock, and looks for the devices meanwhile, so that the switch is short.
///
/// With `offers`, this instance counts as ready while it could take over. That lets a rollout end
/// the old one.
pub(super) async fn await_turn(
    (store, directory): (&StateDir, &Directory),
    source: &mut Source,
    status: &SharedStatus,
    offers: bool,
) -> anyhow::Result<File> {
    let stand_by = async {
        let mut signal = None;
        loop {
            if offers && source.is_settled() {
                let verdict = could_take_over(store, directory, source);
                signal = verdict.as_ref().ok().and_then(|()| signal.or_else(|| store.stand_by()));
                status.standby.store(Some(verdict.into()));
            }
            source.tick().await;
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
pub(super) async fn leave(mut reconciler: Reconciler, lock: &mut Option<File>, wait: Duration) {
    // An uninstall has revoked our permissions by the end of this wait, so we never set a taint
    // that we could not remove.
    serve_until(&mut reconciler, wait, |it| it.store.has_standby()).await;
    let has_successor = reconciler.store.has_standby();
    tracing::info!(has_successor, "leaving once no pod is on its way to this node");
    reconciler.is_leaving = true;
    serve_until(&mut reconciler, ADMISSION_TIMEOUT, |it| it.taint.is_effective()).await;

    let resources = BTreeSet::from_iter(reconciler.endpoints.healthy().into_keys());
    let node = reconciler.node.take();
    reconciler.stop().await;
    *lock = None;
    // Either the successor lifts the taint, or the scheduler learns that our resources are gone.
    let is_safe =
        |node: &NodeFacts| !node.is_tainted || resources.is_subset(&node.none_allocatable);
    if let Some(mut node) = node {
        node.await_facts(REPORT_TIMEOUT, is_safe).await;
    }
}

async fn serve_until(
    reconciler: &mut Reconciler,
    limit: Duration,
    is_done: impl Fn(&Reconciler) -> bool,
) {
    let deadline = Instant::now() + limit;
    // Only the wait may be cut short. A pass must never be left half done.
    while !is_done(reconciler) && reconciler.pass(false).await.is_ok() {
        if timeout_at(deadline, reconciler.tick()).await.is_err() {
            break;
        }
    }
}
