//! The ResourceClaimTemplates that pods name. These are the only API calls that a review waits for.
//!
//! Ours are made once a pod has passed validation, because a pod whose template comes late waits
//! for the claim controller's back-off. `sweep` replaces and deletes them.

mod sweep;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, bail, ensure};
use futures_util::future::try_join_all;
use k8s_openapi::api::resource::v1::{
    ResourceClaimSpec, ResourceClaimTemplate, ResourceClaimTemplateSpec,
};
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, ResourceExt as _};
use serde_json::{Value, json};
use shardgate_core::dra::{CLAIM_PREFIX, DRIVER};
use shardgate_core::resource::is_dns_subdomain;
use shardgate_k8s::api::call;
use shardgate_k8s::dra::{self, Unsupported};
use shardgate_k8s::watch::{ApiServer, View};
use tokio::sync::watch;

use super::device_class::Support;
use crate::admission::claim::{ANNOTATION, Claim};
use crate::pod::Pod;

/// On our templates, and on the claims made from them. The chart's policy keeps tenants from using it.
const LABEL: &str = "shardgate.dev/admitted";
/// When a pod last needed the template.
const USED: &str = "shardgate.dev/used";
/// A template that was used this recently is safe from the sweep, so a review need not renew it.
const FRESH: Duration = Duration::from_secs(15);
/// Bounds the calls that one pod can cause. Other templates go unread, and so cannot become claims.
const MAX_WRITTEN: usize = 16;

pub(crate) struct Templates {
    server: ApiServer,
    support: watch::Receiver<Support>,
    /// By namespace and name. The watch starts once the cluster is known to have the API.
    ours: OnceLock<watch::Receiver<View<Option<Lease>>>>,
}

/// What we keep of one of our templates.
#[derive(Clone, Debug, PartialEq)]
struct Lease {
    used: SystemTime,
    version: Option<String>,
    has_sizes: bool,
}

impl Templates {
    pub(crate) fn new(server: ApiServer, support: watch::Receiver<Support>) -> Self {
        Self { server, support, ours: OnceLock::new() }
    }

    /// The `devices` of each hand-written template that the pod names, as far as they exist.
    pub(crate) async fn written(
        &self,
        namespace: &str,
        pod: &Pod,
    ) -> anyhow::Result<BTreeMap<String, Value>> {
        let names = pod.templates().filter(|name| !name.starts_with(CLAIM_PREFIX));
        // A name becomes a part of a URL, and the API server has not validated the pod yet.
        let names = BTreeSet::from_iter(names.filter(|name| is_dns_subdomain(name)));
        let read = |name| async move {
            let devices = dra::template_devices(&self.server.client, namespace, name).await?;
            anyhow::Ok(devices.map(|devices| (name.to_owned(), devices)))
        };
        let found = try_join_all(names.into_iter().take(MAX_WRITTEN).map(read)).await?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Makes or renews the templates of ours that the pod names.
    pub(crate) async fn provide(&self, namespace: &str, pod: &Pod) -> anyhow::Result<()> {
        let named = BTreeSet::from_iter(pod.templates());
        let described = Claim::described_by(pod.annotation(ANNOTATION));
        let due = described.iter().filter(|(name, claim)| {
            named.contains(name.as_str())
                && !self.is_fresh(namespace, name, claim)
                && claim.check().is_ok()
        });
        try_join_all(due.map(|(name, claim)| self.apply(namespace, name, claim))).await.map(drop)
    }

    fn is_fresh(&self, namespace: &str, name: &str, claim: &Claim) -> bool {
        let lease =
            self.ours.get().and_then(|view| view.borrow().get(&key(namespace, name))?.clone());
        lease.is_some_and(|lease| {
            lease.has_sizes == claim.is_slice() && lease.used.elapsed().is_ok_and(|age| age < FRESH)
        })
    }

    /// A spec cannot change, so this also fails on a template that was planted under the name.
    async fn apply(&self, namespace: &str, name: &str, claim: &Claim) -> anyhow::Result<()> {
        if let Some(problem) = self.support.borrow().problem() {
            bail!(problem);
        }
        let labels = BTreeMap::from([(LABEL.to_owned(), "true".to_owned())]);
        let spec = ResourceClaimTemplateSpec {
            metadata: Some(ObjectMeta { labels: Some(labels.clone()), ..ObjectMeta::default() }),
            spec: ResourceClaimSpec { devices: serde_json::from_value(json!(claim))? },
        };
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let metadata = ObjectMeta {
            name: Some(name.to_owned()),
            labels: Some(labels),
            annotations: Some([(USED.to_owned(), now)].into()),
            ..ObjectMeta::default()
        };
        let api = self.api(namespace);
        let patch = Patch::Apply(ResourceClaimTemplate { metadata, spec });
        let stored = call(api.patch(name, &PatchParams::apply(DRIVER).force(), &patch)).await;
        let stored =
            stored.with_context(|| format!("cannot write the ResourceClaimTemplate {name}"))?;
        // The gate may have been turned off since it was last tested.
        ensure!(dra::has_sizes(&stored) == claim.is_slice(), Unsupported::GateOff);
        Ok(())
    }

    fn api(&self, namespace: &str) -> Api<ResourceClaimTemplate> {
        Api::namespaced(self.server.client.clone(), namespace)
    }
}

fn key(namespace: &str, name: &str) -> String {
    format!("{namespace}/{name}")
}

/// Returns `None` for a template that is not ours.
fn lease(template: ResourceClaimTemplate) -> Option<Lease> {
    if !template.name_any().starts_with(CLAIM_PREFIX) || !template.labels().contains_key(LABEL) {
        return None;
    }
    let used = humantime::parse_rfc3339(template.annotations().get(USED)?).ok()?;
    Some(Lease { used, has_sizes: dra::has_sizes(&template), version: template.resource_version() })
}
