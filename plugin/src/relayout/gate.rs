//! Keeps the scheduler away from the node while IDs are withdrawn.
//!
//! The scheduler counts by the Node's status, which lags the kubelet by up to ten seconds. Each
//! pod that it sends in that time fails, which frees room for the next, until the queue is gone.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use k8s_openapi::api::core::v1::Taint;
use serde_json::json;
use shardgate_core::node::TAINT;
use shardgate_core::quantity;
use shardgate_daemon::cluster::call;
use shardgate_daemon::last_error::LastError;
use shardgate_daemon::node;
use shardgate_daemon::objects::Node;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::pods;
use crate::node::Access;

/// For the scheduler to see the taint, and to finish bindings that it had decided on.
const BINDING: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(3);
/// After this long without the API server, we go on as if we had none.
const OUTAGE: Duration = Duration::from_secs(15);
/// For the kubelet. A node is not kept closed for one that does not answer.
const PATIENCE: Duration = Duration::from_secs(45);

/// What the plugin needs of the gate.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Wish {
    /// Some IDs wait to be withdrawn.
    pub(crate) close: bool,
    /// The number of healthy IDs in every resource that we have served; absent until known.
    pub(crate) healthy: Option<BTreeMap<String, usize>>,
}

pub(crate) struct Gate {
    wish: watch::Sender<Wish>,
    closed: watch::Receiver<bool>,
    task: JoinHandle<()>,
}

impl Gate {
    pub(crate) fn start(access: Option<Access>) -> Self {
        let ((wish, wishes), (closing, closed)) =
            (watch::channel(Wish::default()), watch::channel(false));
        Self { wish, closed, task: tokio::spawn(keep(access, wishes, closing)) }
    }

    pub(crate) fn is_closed(&self) -> bool {
        *self.closed.borrow()
    }

    pub(crate) async fn changed(&mut self) {
        if self.closed.changed().await.is_err() {
            std::future::pending().await
        }
    }

    pub(crate) fn wish(&self, mut wish: Wish) {
        self.wish.send_if_modified(|earlier| {
            // A resource that is no longer served must reach zero too.
            if let (Some(now), Some(before)) = (&mut wish.healthy, &earlier.healthy) {
                before.keys().for_each(|resource| _ = now.entry(resource.clone()).or_default());
            }
            std::mem::replace(earlier, wish) != *earlier
        });
    }

    pub(crate) async fn stop(self) {
        self.task.abort();
        drop(self.task.await);
    }
}

/// Removes the taint at once. Whatever makes the plugin exit, this comes last.
pub(crate) async fn reopen(access: &Access) {
    if let Ok(Err(error)) = timeout(RETRY, set_taint(access, false)).await {
        tracing::warn!(
            error = format!("{error:#}"),
            "cannot make sure that the taint {TAINT} is gone"
        );
    }
}

async fn keep(
    access: Option<Access>,
    mut wishes: watch::Receiver<Wish>,
    closed: watch::Sender<bool>,
) {
    let latest = wishes.clone();
    loop {
        // This comes first, since an instance that crashed may have left the taint.
        if let Some(access) = &access {
            tokio::select! {
                _ = timeout(PATIENCE, caught_up(access, &latest)) => {}
                _ = wishes.wait_for(|wish| wish.close) => {}
            }
            // Never cut short: a removal that landed late would undo the next taint.
            open(access, &latest).await;
        }
        if wishes.wait_for(|wish| wish.close).await.is_err() {
            return;
        }
        if let Err(error) = close(access.as_ref()).await {
            tracing::warn!(
                error = format!("{error:#}"),
                "pods that are queued for the retiring IDs may fail"
            );
        }
        closed.send_replace(true);
        drop(wishes.wait_for(|wish| !wish.close).await);
        closed.send_replace(false);
    }
}

async fn close(access: Option<&Access>) -> anyhow::Result<()> {
    const UNGUARDED: &str = "withdrawing them without a taint";
    let access = access.context("there is no API access; see --node-name").context(UNGUARDED)?;
    // The IDs are still healthy, so there is time to outlast a hiccup.
    let began = Instant::now();
    while let Err(error) = set_taint(access, true).await {
        if began.elapsed() > OUTAGE {
            return Err(error.context(UNGUARDED));
        }
        sleep(BINDING).await;
    }
    sleep(BINDING).await;
    let admitted = async {
        while !pods::live(access).await.is_ok_and(|pods| !pods.iter().any(pods::awaits_devices)) {
            sleep(POLL).await;
        }
    };
    timeout(PATIENCE, admitted).await.context("not every bound pod is known to be admitted")
}

async fn caught_up(access: &Access, wishes: &watch::Receiver<Wish>) {
    loop {
        match call(access.nodes().get(&access.node)).await {
            Ok(node) if !is_tainted(&node) || shows(&node, &wishes.borrow()) => return,
            Ok(_) => sleep(POLL).await,
            Err(_) => sleep(RETRY).await,
        }
    }
}

async fn open(access: &Access, wishes: &watch::Receiver<Wish>) {
    let mut last_error = LastError::default();
    while !wishes.borrow().close {
        let outcome = set_taint(access, false).await;
        if let Some(error) = last_error.news(&outcome) {
            tracing::warn!(%error, "cannot make sure that the taint {TAINT} is gone; trying again");
        }
        if outcome.is_ok() {
            return;
        }
        sleep(RETRY).await;
    }
}

/// Whether the scheduler counts no more IDs than are healthy.
fn shows(node: &Node, wish: &Wish) -> bool {
    let allocatable = node.status.as_ref().and_then(|status| status.allocatable.as_ref());
    let counted =
        |resource| allocatable.and_then(|it| quantity::parse(&it.get(resource)?.0)).unwrap_or(0.0);
    wish.healthy
        .as_ref()
        .is_some_and(|all| all.iter().all(|(resource, ids)| counted(resource) <= *ids as f64))
}

async fn set_taint(access: &Access, wanted: bool) -> anyhow::Result<()> {
    let decide = |node: Node| {
        if is_tainted(&node) == wanted {
            return Ok(None);
        }
        let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        taints.retain(|taint| taint.key != TAINT);
        taints.extend(wanted.then(|| Taint {
            key: TAINT.into(),
            effect: "NoSchedule".into(),
            ..Taint::default()
        }));
        Ok(Some(json!({"spec": {"taints": taints}})))
    };
    if node::edit(&access.client, &access.node, decide).await? {
        tracing::info!("{} the taint {TAINT}", if wanted { "set" } else { "removed" });
    }
    Ok(())
}

fn is_tainted(node: &Node) -> bool {
    node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).any(|taint| taint.key == TAINT)
}
