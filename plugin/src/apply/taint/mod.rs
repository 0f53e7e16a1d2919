//! Runs the taint's state machine against the API server.

mod machine;

use std::time::{Duration, Instant};

use shardgate_core::node::TAINT;
use shardgate_core::quantity;
use shardgate_k8s::api::call;
use shardgate_k8s::node;
use shardgate_k8s::retry::Backoff;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

pub(crate) use self::machine::TaintDemand;
use self::machine::{Answer, Demands, Step, Taint};
use crate::observe::cluster::{NodeAccess, pods};

pub(crate) struct TaintTask {
    demands: watch::Sender<Demands>,
    is_effective: watch::Receiver<bool>,
}

impl TaintTask {
    pub(crate) fn start(access: Option<NodeAccess>, tasks: &mut JoinSet<()>) -> Self {
        let (demands, received) = watch::channel(Demands::default());
        let (effect, is_effective) = watch::channel(false);
        tasks.spawn(run(access, received, effect));
        Self { demands, is_effective }
    }

    pub(crate) fn is_effective(&self) -> bool {
        *self.is_effective.borrow()
    }

    pub(crate) async fn changed(&mut self) {
        if self.is_effective.changed().await.is_err() {
            std::future::pending().await
        }
    }

    pub(crate) fn demand(&self, demand: TaintDemand) {
        self.demands.send_if_modified(|demands| demands.push(demand));
    }
}

/// Removes the taint, and tries for this long. It is the plugin's last act, whatever makes it exit.
pub(crate) async fn remove_taint(access: &NodeAccess, limit: Duration) {
    let mut cause = "the API server did not answer".to_owned();
    let mut backoff = retries();
    let attempts = async {
        while let Err(error) = set_taint(access, false).await {
            cause = format!("{error:#}");
            backoff.pause().await;
        }
    };
    if timeout(limit, attempts).await.is_err() {
        tracing::warn!(error = cause, "cannot make sure that the taint {TAINT} is gone");
    }
}

fn retries() -> Backoff {
    Backoff::new(Duration::from_millis(500), Duration::from_secs(30))
}

async fn run(
    access: Option<NodeAccess>,
    mut demands: watch::Receiver<Demands>,
    effect: watch::Sender<bool>,
) {
    let start = Instant::now();
    let mut taint = Taint::Starting;
    let mut last_warning = None;
    let mut seen_losses = 0;
    let mut backoff = retries();
    loop {
        // A new demand never cancels a call, since a removal that landed late would undo the next taint.
        let answer = match &access {
            Some(access) => {
                ask(access, taint).await.unwrap_or_else(|it| Answer::Failed(format!("{it:#}")))
            }
            None => Answer::NoApiAccess,
        };
        let has_failed = matches!(answer, Answer::Failed(_));
        let Demands { latest, losses } = demands.borrow_and_update().clone();
        let Step { state, mut pause, warning } =
            taint.next(&latest, losses > seen_losses, answer, start.elapsed());
        seen_losses = losses;
        if has_failed && state == taint {
            pause = pause.map(|least| least.max(backoff.next_pause()));
        } else {
            backoff.reset();
        }
        if let Some(text) = &warning
            && warning != last_warning
        {
            tracing::warn!("{text}");
        }
        taint = state;
        last_warning = warning;
        let is_effective = taint == Taint::Effective;
        effect.send_if_modified(|was| std::mem::replace(was, is_effective) != is_effective);
        if let Ok(Err(_)) = timeout(pause.unwrap_or(Duration::MAX), demands.changed()).await {
            return;
        }
    }
}

/// Makes the call that a state needs.
async fn ask(access: &NodeAccess, taint: Taint) -> anyhow::Result<Answer> {
    match taint {
        Taint::Absent | Taint::Binding(_) | Taint::Effective => Ok(Answer::Done),
        Taint::Adding(_) => set_taint(access, true).await.map(|()| Answer::Done),
        Taint::Removing => set_taint(access, false).await.map(|()| Answer::Done),
        Taint::Admitting(_) => {
            let are_admitted = !pods::live(access).await?.iter().any(pods::awaits_devices);
            Ok(Answer::Pods { are_admitted })
        }
        Taint::Starting | Taint::Lagging(_) => {
            let node = call(access.nodes().get(&access.node)).await?;
            let is_tainted = node::has_taint(&node);
            let amounts = node.status.allocatable.into_iter();
            let counts =
                amounts.filter_map(|(name, it)| Some((name, quantity::parse(&it.0)? as usize)));
            Ok(Answer::Node { is_tainted, allocatable: counts.collect() })
        }
    }
}

async fn set_taint(access: &NodeAccess, wanted: bool) -> anyhow::Result<()> {
    if node::set_taint(&access.server.client, &access.node, wanted).await? {
        tracing::info!("{} the taint {TAINT}", if wanted { "set" } else { "removed" });
    }
    Ok(())
}
