//! Compares this node's pods with the prepared claims, and repairs the three ways that they differ.
//!
//! - A pod waits, because its prepare failed or never reached us. The kubelet would try again only
//!   after a minute, but does so at once when the pod changes.
//! - A pod runs, and our record of its claim was lost.
//! - A claim has no pod, because the kubelet's own record was lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::json;
use shardgate_core::pod::PREPARE_AGAIN;
use shardgate_core::view::View;
use shardgate_k8s::api::call;
use shardgate_k8s::retry::{Backoff, Next, changes, keep};
use tokio::sync::{Mutex, Notify};

use super::fit::allocated;
use super::preparer::Preparer;
use crate::model::PreparedClaims;
use crate::observe::cluster::{LivePod, NodeAccess};

const TICK: Duration = Duration::from_millis(500);
/// How long the kubelet gets to prepare a claim unprompted.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Long enough for the containers of a force-deleted pod to have ended.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(600);

/// A pod with claims that we have not prepared.
struct Unsettled {
    due: Instant,
    backoff: Backoff,
    /// Those of its claims that are another driver's.
    foreign: BTreeSet<String>,
    /// The devices that it waits for.
    awaited: BTreeSet<String>,
}

/// Does nothing until the driver's socket is `bound`.
pub(super) async fn follow(access: NodeAccess, preparer: Arc<Mutex<Preparer>>, bound: Arc<Notify>) {
    bound.notified().await;
    if preparer.lock().await.is_recovering {
        let failure = "cannot read the claims that the state directory has lost";
        let inputs = vec![changes(&access.pods)];
        keep(failure, Backoff::default(), inputs, || recover_all(&access, &preparer)).await;
    }
    let mut unsettled = BTreeMap::<String, Unsettled>::new();
    let mut orphans = BTreeMap::new();
    loop {
        tokio::time::sleep(TICK).await;
        let View::Known(pods) = access.pods.borrow().clone() else { continue };
        let known = release_orphans(&mut *preparer.lock().await, &pods, &mut orphans);
        let is_prepared = |pod: &LivePod, claim: &String| {
            let is_answered = known.get(&(pod.namespace.clone(), claim.clone()));
            is_answered.is_some_and(|is_answered| *is_answered || pod.has_sandbox)
        };
        let is_open = |pod: &LivePod| !pod.claims.iter().all(|claim| is_prepared(pod, claim));
        unsettled.retain(|uid, _| pods.get(uid).is_some_and(is_open));
        for (uid, pod) in pods.iter().filter(|(_, pod)| is_open(pod)) {
            let state = unsettled.entry(uid.clone()).or_insert_with(Unsettled::new);
            let open = pod.claims.difference(&state.foreign).filter(|it| !is_prepared(pod, it));
            let open = Vec::from_iter(open.cloned());
            if state.due <= Instant::now() {
                state.due = Instant::now() + state.backoff.next_pause();
                if let Err(error) = state.repair(&access, &preparer, uid, pod, open).await {
                    let LivePod { namespace, name: pod, .. } = pod;
                    tracing::warn!(namespace, pod, %error, "cannot settle a pod's claims");
                }
            }
        }
        preparer.lock().await.awaited =
            unsettled.values().flat_map(|it| it.awaited.clone()).collect();
    }
}

/// A pod without a sandbox may have been prepared too, but those with one have the first right.
async fn recover_all(access: &NodeAccess, preparer: &Mutex<Preparer>) -> anyhow::Result<Next> {
    let View::Known(pods) = access.pods.borrow().clone() else { return Ok(Next::OnChange) };
    let mut pods = Vec::from_iter(pods.values());
    pods.sort_by_key(|pod| !pod.has_sandbox);
    for pod in pods {
        let claims = access.api::<ResourceClaim>(&pod.namespace);
        for name in &pod.claims {
            if let Some(claim) = call(claims.get_opt(name)).await? {
                // It fails for another driver's claim, and for one that must wait for room.
                drop(preparer.lock().await.recover(&claim));
            }
        }
    }
    preparer.lock().await.finish_recovery();
    Ok(Next::Never)
}

/// `orphans` has when each claim lost its pods. Returns the namespace and name of each claim that
/// stays, and whether we have answered its prepare.
fn release_orphans(
    preparer: &mut Preparer,
    pods: &BTreeMap<String, LivePod>,
    orphans: &mut BTreeMap<String, Instant>,
) -> BTreeMap<(String, String), bool> {
    let users = users(preparer.claims(), pods);
    preparer.set_pods(&users);
    let podless = users.into_iter().filter(|(_, pods)| pods.is_empty());
    let since = |uid: &String| orphans.get(uid).copied().unwrap_or_else(Instant::now);
    *orphans = podless.map(|(uid, _)| (uid.clone(), since(&uid))).collect();
    preparer.release(|uid, claim| {
        orphans.get(uid).is_some_and(|since| claim.is_recovered || since.elapsed() > ORPHAN_TIMEOUT)
    });
    let claims = preparer.claims().0.iter();
    claims
        .map(|(uid, it)| ((it.namespace.clone(), it.name.clone()), preparer.answered.contains(uid)))
        .collect()
}

/// The UIDs of the pods that use each claim, by the claim's UID.
///
/// The kubelet has us prepare a shared claim only for its first pod, and a group's claim is reserved
/// for no pod at all. So a pod also counts if it names the claim, once the kubelet has let it start.
fn users(
    claims: &PreparedClaims,
    pods: &BTreeMap<String, LivePod>,
) -> BTreeMap<String, BTreeSet<String>> {
    let mut users = BTreeMap::from_iter(claims.0.keys().map(|uid| (uid.clone(), BTreeSet::new())));
    for (pod_uid, pod) in pods {
        for name in &pod.claims {
            let named = claims
                .0
                .iter()
                .filter(|(_, claim)| claim.name == *name && claim.namespace == pod.namespace);
            // We may still have the record of an earlier claim of this name.
            let mut used =
                Vec::from_iter(named.clone().filter(|(_, claim)| claim.pods.contains(pod_uid)));
            if used.is_empty() && pod.has_sandbox {
                used.extend(named);
            }
            for (uid, _) in used {
                users.entry(uid.clone()).or_default().insert(pod_uid.clone());
            }
        }
    }
    users
}

impl Unsettled {
    fn new() -> Self {
        let due = Instant::now() + FIRST_PAUSE;
        let backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        Self { due, backoff, foreign: BTreeSet::new(), awaited: BTreeSet::new() }
    }

    async fn repair(
        &mut self,
        access: &NodeAccess,
        preparer: &Mutex<Preparer>,
        uid: &str,
        pod: &LivePod,
        open: Vec<String>,
    ) -> anyhow::Result<()> {
        let claims = access.api::<ResourceClaim>(&pod.namespace);
        let mut awaited = BTreeSet::new();
        for name in open {
            let claim = call(claims.get(&name)).await?;
            if allocated(&claim).next().is_none() {
                self.foreign.insert(name);
            } else if pod.has_sandbox {
                preparer.lock().await.recover(&claim).map_err(anyhow::Error::msg)?;
            } else {
                awaited.extend(allocated(&claim).map(|result| result.device.clone()));
            }
        }
        self.awaited = awaited;
        if !self.awaited.is_empty() {
            let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
            access
                .annotate_pod(&pod.namespace, &pod.name, uid, json!({PREPARE_AGAIN: now}))
                .await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_is_used_by_every_started_pod_that_names_it() {
        let claim = |name: &str, pods: &[&str]| json!({"namespace": "team", "name": name, "pods": pods, "parts": [], "isRecovered": false});
        let claims = json!({
            "of-group": claim("gang", &[]),
            "shared": claim("pair", &["ended"]),
            "earlier": claim("again", &["ended"]),
            "later": claim("again", &["new"]),
            "in-the-way": claim("blocked", &["ended"]),
        });
        let pod = |uid: &str, namespace: &str, claim: &str, has_sandbox| {
            let claims = [claim.to_owned()].into();
            let namespace = namespace.into();
            (uid.into(), LivePod { namespace, claims, has_sandbox, ..LivePod::default() })
        };
        let pods = BTreeMap::from([
            pod("member", "team", "gang", true),
            pod("stranger", "other", "gang", true),
            pod("second", "team", "pair", true),
            pod("new", "team", "again", true),
            pod("waiting", "team", "blocked", false),
        ]);
        assert_eq!(
            json!(users(&serde_json::from_value(claims).unwrap(), &pods)),
            json!({"of-group": ["member"], "shared": ["second"], "earlier": [], "later": ["new"], "in-the-way": []})
        );
    }
}
