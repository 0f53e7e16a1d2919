//! Keeps exactly those of our templates that a pod may need. A scheduled pod has its claims already.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kube::api::{DeleteParams, Preconditions};
use kube::{Api, ResourceExt as _};
use shardgate_daemon::backoff::Backoff;
use shardgate_daemon::cluster::{View, call, follow_by};
use shardgate_daemon::dra::Template;
use shardgate_daemon::last_error::LastError;
use shardgate_daemon::objects::ClaimingPod;
use tokio::sync::watch;

use super::{Lease, Templates, key};
use crate::admission::claim::{ANNOTATION, Claim};

/// Longer than a template counts as fresh, together with the 30 s that an admission can take.
const IDLE: Duration = Duration::from_secs(60);
const PERIOD: Duration = Duration::from_secs(5);

/// The templates of ours that a pod names, by [`key`].
type Needed = BTreeMap<String, Claim>;

pub(super) async fn run(templates: Arc<Templates>, ours: watch::Receiver<View<Option<Lease>>>) {
    let (unscheduled, uid) =
        ("spec.nodeName=,status.phase=Pending", |pod: &ClaimingPod| pod.uid().unwrap_or_default());
    let pods = follow_by(Api::all(templates.client.clone()), unscheduled, uid, needed_by);
    let (mut last_error, mut backoff) = (LastError::default(), Backoff::new(PERIOD, IDLE));
    loop {
        backoff.pause().await;
        let views = (ours.borrow().clone(), pods.borrow().clone());
        let (View::Known(stored), View::Known(pods)) = views else { continue };
        let needed = BTreeMap::from_iter(pods.values().flatten());
        let mut outcome = Ok(());
        // Validation may have failed open, or someone may have deleted the template.
        for (key, claim) in needed.iter().filter(|(key, _)| !stored.contains_key(**key)) {
            let (namespace, name) = key.split_once('/').unwrap_or_default();
            outcome = outcome.and(templates.apply(namespace, name, claim).await);
        }
        for (key, lease) in stored.iter().filter(|(key, _)| !needed.contains_key(key)) {
            if let Some(lease) =
                lease.as_ref().filter(|it| it.used.elapsed().is_ok_and(|age| age > IDLE))
            {
                outcome = outcome.and(delete(&templates, key, lease).await);
            }
        }
        if let Some(error) = last_error.news(&outcome) {
            tracing::warn!(%error, "cannot keep the ResourceClaimTemplates up to date; trying again");
        }
        if outcome.is_ok() {
            backoff.reset();
        }
    }
}

fn needed_by(pod: ClaimingPod) -> Needed {
    let (namespace, claims) =
        (pod.namespace().unwrap_or_default(), pod.spec.resource_claims.iter());
    let named = BTreeSet::from_iter(claims.flat_map(|claim| &claim.resource_claim_template_name));
    let described = Claim::described_by(pod.annotations().get(ANNOTATION).map(String::as_str));
    let needed =
        described.into_iter().filter(|(name, claim)| named.contains(name) && claim.check().is_ok());
    needed.map(|(name, claim)| (key(&namespace, &name), claim)).collect()
}

async fn delete(templates: &Templates, key: &str, lease: &Lease) -> anyhow::Result<()> {
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    let api = Api::<Template>::namespaced(templates.client.clone(), namespace);
    // A review may have renewed it since, or another replica deleted it.
    let unchanged = Preconditions { resource_version: lease.version.clone(), uid: None };
    let deletion = async {
        match api.delete(name, &DeleteParams::default().preconditions(unchanged)).await {
            Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => Ok(()),
            outcome => outcome.map(drop),
        }
    };
    call(deletion).await
}
