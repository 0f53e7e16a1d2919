//! Evicts the victims for one waiting pod, and tells each why.

use anyhow::Context as _;
use shardgate_k8s::eviction::{self, Evictor};
use shardgate_planner::objects::Pod;
use shardgate_planner::{Eviction, Ground};

use super::actions::{Executor, Written};
use super::events;

impl Executor<'_> {
    /// A victim that cannot be evicted is returned as [`Written::Refusal`], beside any error.
    pub(super) async fn evict(
        &self,
        Eviction { waiting, victims }: &Eviction,
        written: &mut Vec<Written>,
    ) -> anyhow::Result<()> {
        // If a later one were refused, the earlier ones would have gone for nothing.
        for (victim, _) in victims.iter().skip(1) {
            if !try_eviction(&self.evictor.dry_run(), victim, written).await? {
                return Ok(());
            }
        }
        for (victim, ground) in victims {
            if !try_eviction(self.evictor, victim, written).await? {
                return Ok(());
            }
            written.push(Written::Eviction(victim.uid.clone()));
            let (counter, reason, note) = match ground {
                Ground::LowerPriority => {
                    let note = format!(
                        "Evicted for {}, which has a higher priority",
                        name(waiting, victim)
                    );
                    (&self.metrics.preemptions, "Preempted", note)
                }
                Ground::Idle => {
                    let note = format!(
                        "Evicted for {}, because this pod left its devices idle",
                        name(waiting, victim)
                    );
                    (&self.metrics.reclaims, "Reclaimed", note)
                }
            };
            counter.inc();
            let waiting = format!("{}/{}", waiting.namespace, waiting.name);
            let (namespace, pod) = (victim.namespace.as_str(), &victim.name);
            tracing::info!(namespace, pod, waiting, reason, "evicted");
            events::on(self.client, victim).warning(reason, note).await;
        }
        Ok(())
    }
}

/// Returns whether the eviction was accepted.
async fn try_eviction(
    evictor: &Evictor,
    victim: &Pod,
    written: &mut Vec<Written>,
) -> anyhow::Result<bool> {
    let outcome = evictor.evict(&victim.namespace, &victim.name, &victim.uid).await;
    let is_accepted = matches!(outcome, Ok(eviction::Eviction::Begun));
    if !is_accepted {
        written.push(Written::Refusal(victim.uid.clone()));
    }
    outcome.map(|_| is_accepted).context("cannot evict a pod")
}

/// The waiting pod, as far as the victim's author may know of it.
fn name(waiting: &Pod, victim: &Pod) -> String {
    if waiting.namespace == victim.namespace {
        format!("pod/{}", waiting.name)
    } else {
        "a pod of another namespace".to_owned()
    }
}
