//! Keeps exactly those of our templates that a pod may need. A scheduled pod has its claims already.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use kube::api::{DeleteParams, Preconditions};
use kube::{Api, ResourceExt as _};
use shardgate_admission::claim::{ANNOTATION, ClaimSpec};
use shardgate_core::view::View;
use shardgate_k8s::api::call;
use shardgate_k8s::objects::Pod;
use shardgate_k8s::retry::{Backoff, Next, keep};

use super::{Lease, Support, Templates, key, lease};

/// Longer than a template counts as fresh, together with the 30 s that an admission can take.
const IDLE: Duration = Duration::from_secs(60);
const PERIOD: Duration = Duration::from_secs(5);

/// The templates of ours that a pod names, by [`key`].
type Needed = BTreeMap<String, ClaimSpec>;

impl Templates {
    pub(crate) async fn keep_swept(self: Arc<Self>) {
        drop(self.support.clone().wait_for(|support| *support == Support::Fine).await);
        let client = &self.server.client;
        let key_of = |template: &ResourceClaimTemplate| {
            key(&template.namespace().unwrap_or_default(), &template.name_any())
        };
        let ours = self
            .ours
            .get_or_init(|| self.server.follow_by(Api::all(client.clone()), "", key_of, lease));
        let unscheduled = "spec.nodeName=,status.phase=Pending";
        let uid = |pod: &Pod| pod.uid().unwrap_or_default();
        let pods = self.server.follow_by(Api::all(client.clone()), unscheduled, uid, needed_by);
        let sweep = || async {
            let stored = ours.borrow().clone();
            let pods = pods.borrow().clone();
            if let (View::Known(stored), View::Known(pods)) = (stored, pods) {
                self.sweep(&stored, pods.values().flatten().collect()).await?;
            }
            Ok(Next::Within(PERIOD))
        };
        let failure = "cannot keep the ResourceClaimTemplates up to date";
        keep(failure, Backoff::new(PERIOD, IDLE), Vec::new(), sweep).await;
    }

    async fn sweep(
        &self,
        stored: &BTreeMap<String, Option<Lease>>,
        needed: BTreeMap<&String, &ClaimSpec>,
    ) -> anyhow::Result<()> {
        let mut outcome = Ok(());
        // Validation may have failed open, or someone may have deleted the template.
        for (key, claim) in &needed {
            if !stored.contains_key(*key) {
                let (namespace, name) = key.split_once('/').unwrap_or_default();
                outcome = outcome.and(self.apply(namespace, name, claim).await.map_err(Into::into));
            }
        }
        for (key, lease) in stored {
            if let Some(lease) = lease
                && !needed.contains_key(key)
                && lease.used.elapsed().is_ok_and(|age| age > IDLE)
            {
                outcome = outcome.and(self.delete(key, lease).await);
            }
        }
        outcome
    }

    async fn delete(&self, key: &str, lease: &Lease) -> anyhow::Result<()> {
        let (namespace, name) = key.split_once('/').unwrap_or_default();
        // A review may have renewed it since, or another replica deleted it.
        let unchanged = Preconditions { resource_version: lease.version.clone(), uid: None };
        let params = DeleteParams::default().preconditions(unchanged);
        match call(self.api(namespace).delete(name, &params)).await {
            Err(error) if !matches!(error.code(), Some(404 | 409)) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn needed_by(pod: Pod) -> Needed {
    let namespace = pod.namespace().unwrap_or_default();
    let claims = pod.spec.resource_claims.iter();
    let named = claims.filter_map(|claim| claim.resource_claim_template_name.as_deref());
    let needed = ClaimSpec::needed(pod.annotations().get(ANNOTATION).map(String::as_str), named);
    needed.into_iter().map(|(name, claim)| (key(&namespace, &name), claim)).collect()
}
