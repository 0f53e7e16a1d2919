//! Gets a pod going that would otherwise wait for ever.

use anyhow::Context as _;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimSpec};
use kube::api::{DeleteParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, ResourceExt as _};
use serde_json::{from_value, json};
use shardgate_admission::claim::ClaimSpec;
use shardgate_core::text::short_hash;
use shardgate_k8s::api::call;
use shardgate_planner::{Impasse, Widening, objects};

use super::actions::{Executor, unless_outdated};
use super::events;

impl Executor<'_> {
    /// The pod's version makes this fail if a container has started since the plan.
    pub(super) async fn replace(&self, pod: &objects::Pod, impasse: Impasse) -> anyhow::Result<()> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        let mut resource_version = pod.unstarted_version().map(str::to_owned);
        // Such a pod has a new version many times a second, so we check its state instead.
        if impasse == Impasse::ClaimLost {
            let current = call(pods.get_opt(&pod.name)).await.context("cannot read a pod")?;
            if !current.is_some_and(|current| objects::Pod::new(current).has_lost_claim()) {
                return Ok(());
            }
            resource_version = None;
        }
        let same = Preconditions { uid: Some(pod.uid.to_string()), resource_version };
        let params = DeleteParams::default().preconditions(same);
        let deleted = call(pods.delete(&pod.name, &params)).await.map(drop);
        if deleted.is_ok() {
            let cause = impasse.cause();
            tracing::warn!(namespace = pod.namespace.as_str(), pod = pod.name, cause, "replaced");
            let note = format!("Deleted so that its controller makes another, as {cause}");
            events::on(self.client, pod).warning("Replaced", note).await;
        }
        unless_outdated(deleted).context("cannot replace a pod")
    }

    /// A claim cannot be changed. But when a pod's claim is deleted, Kubernetes gives the pod any
    /// other that it owns for the same entry, before it would make one from the template.
    pub(super) async fn widen(&self, widening: &Widening) -> anyhow::Result<()> {
        let (namespace, name) = widening.claim.split_once('/').unwrap_or_default();
        let claims = Api::<ResourceClaim>::namespaced(self.client.clone(), namespace);
        let old = call(claims.get_opt(name)).await.context("cannot read a claim")?;
        let Some(old) = old else { return Ok(()) };
        let Some(new) = self.wider(&old, widening) else { return Ok(()) };
        let created = call(claims.create(&PostParams::default(), &new)).await.map(drop);
        unless_outdated(created).context("cannot create a wider claim")?;

        // If the scheduler has allocated it meanwhile, the new one stays unused and goes with the pod.
        let same = Preconditions { uid: old.uid(), resource_version: old.resource_version() };
        let deleted = call(claims.delete(name, &DeleteParams::default().preconditions(same))).await;
        unless_outdated(deleted.map(drop)).context("cannot delete a narrow claim")?;
        tracing::info!(namespace, claim = name, sizes = ?widening.sizes, "widened");
        Ok(())
    }

    fn wider(&self, old: &ResourceClaim, widening: &Widening) -> Option<ResourceClaim> {
        if old.status.as_ref().is_some_and(|status| status.allocation.is_some()) {
            return None;
        }
        let spec: ClaimSpec = from_value(json!(old.spec.devices)).ok()?;
        let spec = spec.widened(&self.caches.current(), &widening.sizes, widening.is_charged)?;
        // An attempt that is repeated makes no third claim.
        let name = old.metadata.generate_name.clone()? + &short_hash(&old.uid()?, 5);
        let mut owners = old.owner_references().to_vec();
        // Blocking would take the right to update the pod's finalizers.
        owners.iter_mut().for_each(|owner| owner.block_owner_deletion = None);
        let metadata = ObjectMeta {
            name: Some(name),
            generate_name: old.metadata.generate_name.clone(),
            labels: old.metadata.labels.clone(),
            annotations: old.metadata.annotations.clone(),
            owner_references: Some(owners),
            ..ObjectMeta::default()
        };
        let spec = ResourceClaimSpec { devices: from_value(json!(spec)).ok()? };
        Some(ResourceClaim { metadata, spec, status: None })
    }
}
