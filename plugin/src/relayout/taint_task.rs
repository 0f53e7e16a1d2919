//! Runs the taint's state machine against the API server.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1 as api;
use serde_json::json;
use shardgate_core::node::TAINT;
use shardgate_core::quantity;
use shardgate_daemon::cluster::call;
use shardgate_daemon::node;
use shardgate_daemon::objects::Node;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::taint::{Answer, Demand, RETRY, Step, Taint};
use crate::cluster::{Access, pods};

pub(crate) struct TaintTask {
    demand: watch::Sender<Demand>,
    is_effective: watch::Receiver<bool>,
    task: JoinHandle<()>,
}

impl TaintTask {
    pub(crate) fn start(access: Option<Access>) -> Self {
        let (demand, demands) = watch::channel(Demand::default());
        let (effect, is_effective) = watch::channel(false);
        Self { demand, is_effective, task: tokio::spawn(run(access, demands, effect)) }
    }

    pub(crate) fn is_effective(&self) -> bool {
        *self.is_effective.borrow()
    }

    pub(crate) async fn changed(&mut self) {
        if self.is_effective.changed().await.is_err() {
            std::future::pending().await
        }
    }

    pub(crate) fn demand(&self, mut demand: Demand) {
        self.demand.send_if_modified(|earlier| {
            // A resource that is no longer served must reach zero too.
            if let (Some(now), Some(before)) = (&mut demand.healthy, &earlier.healthy) {
                before.keys().for_each(|resource| _ = now.entry(resource.clone()).or_default());
            }
            std::mem::replace(earlier, demand) != *earlier
        });
    }

    pub(crate) async fn stop(self) {
        self.task.abort();
        drop(self.task.await);
    }
}

/// Removes the taint at once. This is the plugin's last act, whatever makes it exit.
pub(crate) async fn remove_taint(access: &Access) {
    if let Ok(Err(error)) = timeout(RETRY, set_taint(access, false)).await {
        tracing::warn!(
            error = format!("{error:#}"),
            "cannot make sure that the taint {TAINT} is gone"
        );
    }
}

async fn run(
    access: Option<Access>,
    mut demands: watch::Receiver<Demand>,
    effect: watch::Sender<bool>,
) {
    let (start, mut taint, mut last_warning) =
        (Instant::now(), Taint::Lagging(Duration::ZERO), None);
    loop {
        // A new demand never cancels a call, since a removal that landed late would undo the next taint.
        let answer = match &access {
            Some(access) => {
                ask(access, taint).await.unwrap_or_else(|it| Answer::Failed(format!("{it:#}")))
            }
            None => Answer::NoApiAccess,
        };
        let Step { state, pause, warning } =
            taint.next(&demands.borrow_and_update(), answer, start.elapsed());
        if let Some(warning) = warning.as_ref().filter(|_| warning != last_warning) {
            tracing::warn!("{warning}");
        }
        (taint, last_warning) = (state, warning);
        let is_effective = taint == Taint::Effective;
        effect.send_if_modified(|was| std::mem::replace(was, is_effective) != is_effective);
        if let Ok(Err(_)) = timeout(pause.unwrap_or(Duration::MAX), demands.changed()).await {
            return;
        }
    }
}

/// Makes the call that a state needs.
async fn ask(access: &Access, taint: Taint) -> anyhow::Result<Answer> {
    match taint {
        Taint::Absent | Taint::Binding(_) | Taint::Effective => Ok(Answer::Done),
        Taint::Adding(_) => set_taint(access, true).await.map(|()| Answer::Done),
        Taint::Removing => set_taint(access, false).await.map(|()| Answer::Done),
        Taint::Admitting(_) => {
            let are_admitted = !pods::live(access).await?.iter().any(pods::awaits_devices);
            Ok(Answer::Pods { are_admitted })
        }
        Taint::Lagging(_) => {
            let node = call(access.nodes().get(&access.node)).await?;
            let is_tainted = is_tainted(&node);
            let amounts = node.status.into_iter().flat_map(|status| status.allocatable).flatten();
            let counts =
                amounts.filter_map(|(name, it)| Some((name, quantity::parse(&it.0)? as usize)));
            Ok(Answer::Node { is_tainted, allocatable: counts.collect() })
        }
    }
}

async fn set_taint(access: &Access, wanted: bool) -> anyhow::Result<()> {
    let decide = |node: Node| {
        if is_tainted(&node) == wanted {
            return Ok(None);
        }
        let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        taints.retain(|taint| taint.key != TAINT);
        taints.extend(wanted.then(|| api::Taint {
            key: TAINT.into(),
            effect: "NoSchedule".into(),
            ..api::Taint::default()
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
