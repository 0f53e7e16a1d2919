//! The ResourceClaimTemplates that pods name.
//!
//! Ours are written once a pod has passed validation, because a pod whose template comes late waits
//! for the claim controller's back-off. The `sweep` writes those that a review has not, and deletes
//! those that no pod needs.

mod advances;
mod sweep;
mod views;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::try_join_all;
use k8s_openapi::api::resource::v1::{
    ResourceClaimSpec, ResourceClaimTemplate, ResourceClaimTemplateSpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Api;
use kube::api::{ObjectMeta, Patch, PatchParams};
use serde_json::json;
use shardgate_admission::claim::{ANNOTATION, ClaimSpec};
use shardgate_admission::pod::ReviewedPod;
use shardgate_admission::{Denial, Refusal, WrittenTemplates};
use shardgate_core::dra::DRIVER;
use shardgate_core::problem::{Code, Problem};
use shardgate_k8s::api::{ApiError, call};
use shardgate_k8s::dra::{self, Unsupported};
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;
use tokio::time::timeout;

use self::advances::Advances;
use self::views::{Views, count_devices};
use super::device_class::Support;
use super::registration::Registration;

/// On our templates, and on the claims made from them. The chart's policy keeps tenants from using it.
const LABEL: &str = "shardgate.dev/admitted";
/// When a pod last needed the template.
const USED: &str = "shardgate.dev/used";
/// A template that was used this recently is safe from the sweep, so a review need not renew it.
const FRESH: Duration = Duration::from_secs(15);
/// Longer than a template counts as fresh, together with the 30 s that an admission can take.
const IDLE: Duration = Duration::from_secs(60);
/// How long a review waits for a template that the sweep could write instead.
const PATIENCE: Duration = Duration::from_secs(2);
/// These two are for one namespace.
const MAX_WAITING_DEVICES: usize = 5000;
const MAX_TEMPLATES: usize = 10_000;

pub(crate) struct Templates {
    server: ApiServer,
    support: watch::Receiver<Support>,
    registration: Registration,
    /// They start once the cluster is known to have the API.
    views: OnceLock<Views>,
    advances: Arc<Advances>,
}

#[derive(Debug, thiserror::Error)]
enum WriteError {
    #[error("cannot write a ResourceClaimTemplate: {0}")]
    Api(#[from] ApiError),
    #[error("cannot encode a ResourceClaimTemplate: {0}")]
    Encoding(#[from] serde_json::Error),
    #[error(transparent)]
    Unsupported(#[from] Problem),
}

impl Templates {
    pub(crate) fn new(
        server: ApiServer,
        support: watch::Receiver<Support>,
        registration: Registration,
    ) -> Self {
        Self { server, support, registration, views: OnceLock::new(), advances: Arc::default() }
    }

    /// The `devices` of each hand-written template that the pod names, as far as they exist.
    pub(crate) async fn written(
        &self,
        namespace: &str,
        pod: &ReviewedPod,
    ) -> Result<WrittenTemplates, ApiError> {
        dra::template_devices(&self.server.client, namespace, pod.hand_written_templates()).await
    }

    /// Makes or renews the templates of ours that the pod names, or leaves that to the sweep.
    pub(crate) async fn provide(&self, namespace: &str, pod: &ReviewedPod) -> Result<(), Denial> {
        let mut due = ClaimSpec::needed(pod.annotation(ANNOTATION), pod.templates());
        if due.is_empty() {
            return Ok(());
        }
        self.check_support()?;
        let Some(views) = self.views.get().filter(|views| views.are_known()) else {
            return Ok(self.write_all(namespace, &due).await?);
        };
        check_devices(views, namespace, count_devices(&due, pod.templates()))?;
        let stored = |name: &str| views.templates.borrow().get(&key(namespace, name)).cloned();
        due.retain(|name, spec| {
            stored(name).flatten().is_none_or(|lease| {
                let is_fresh = lease.used.elapsed().is_ok_and(|age| age < FRESH);
                !is_fresh || lease.has_sizes != spec.is_slice()
            })
        });
        check_templates(
            views,
            namespace,
            due.keys().filter(|name| stored(name).is_none()).count(),
        )?;
        // Only a write shows whether a template that is not ours has the right spec.
        if due.keys().any(|name| stored(name) == Some(None)) {
            return Ok(self.write_all(namespace, &due).await?);
        }
        Ok(self.write_ahead(namespace, &due).await?)
    }

    /// What this does not write, the sweep does once the pod is stored.
    async fn write_ahead(
        &self,
        namespace: &str,
        specs: &BTreeMap<String, ClaimSpec>,
    ) -> Result<(), WriteError> {
        let names = Vec::from_iter(specs.keys().map(String::as_str));
        if names.is_empty() || !self.advances.take(namespace, &names, Instant::now()) {
            return Ok(());
        }
        match timeout(PATIENCE, self.write_all(namespace, specs)).await {
            Ok(Err(WriteError::Api(error))) if error.is_outage() => Ok(()),
            Ok(Err(refusal)) => {
                self.advances.settle(namespace, &names);
                Err(refusal)
            }
            Ok(Ok(())) | Err(_) => Ok(()),
        }
    }

    async fn write_all(
        &self,
        namespace: &str,
        specs: &BTreeMap<String, ClaimSpec>,
    ) -> Result<(), WriteError> {
        let writes = specs.iter().map(|(name, spec)| self.write(namespace, name, spec));
        try_join_all(writes).await.map(drop)
    }

    /// A spec cannot change, so this also fails on a template that was planted under the name.
    async fn write(
        &self,
        namespace: &str,
        name: &str,
        claim: &ClaimSpec,
    ) -> Result<(), WriteError> {
        self.check_support()?;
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
            owner_references: self.owner().map(|owner| vec![owner]),
            ..ObjectMeta::default()
        };
        let api = self.api(namespace);
        let patch = Patch::Apply(ResourceClaimTemplate { metadata, spec });
        let stored = call(api.patch(name, &PatchParams::apply(DRIVER).force(), &patch)).await?;
        // The gate may have been turned off since it was last tested.
        if dra::has_sizes(&stored) != claim.is_slice() {
            return Err(Problem::from(Unsupported::GateOff).into());
        }
        Ok(())
    }

    fn check_support(&self) -> Result<(), WriteError> {
        self.support.borrow().problem().map_or(Ok(()), |problem| Err(problem.into()))
    }

    fn owner(&self) -> Option<OwnerReference> {
        self.registration.as_owner()
    }

    fn api(&self, namespace: &str) -> Api<ResourceClaimTemplate> {
        Api::namespaced(self.server.client.clone(), namespace)
    }
}

impl From<WriteError> for Denial {
    fn from(error: WriteError) -> Self {
        let remedy = "try again, or ask an administrator to run `kubectl shardgate doctor`";
        let Problem { cause, remedy, .. } = match error {
            WriteError::Unsupported(problem) => problem,
            other => Problem::new(Code::DraUnavailable, other.to_string(), remedy),
        };
        Refusal::TemplateUnavailable.with(cause, remedy).context("the pod's claim cannot be made")
    }
}

fn check_devices(views: &Views, namespace: &str, new: usize) -> Result<(), Denial> {
    let waiting: usize = views.pods.borrow().in_namespace(namespace).map(|pod| pod.devices).sum();
    if waiting + new <= MAX_WAITING_DEVICES {
        return Ok(());
    }
    Err(Refusal::NamespaceLimit.with(
        format!("this namespace's unscheduled pods would claim over {MAX_WAITING_DEVICES} devices"),
        "wait for some of them to start, or delete them",
    ))
}

fn check_templates(views: &Views, namespace: &str, new: usize) -> Result<(), Denial> {
    if new == 0 || views.templates.borrow().in_namespace(namespace).count() + new <= MAX_TEMPLATES {
        return Ok(());
    }
    Err(Refusal::NamespaceLimit.with(
        format!(
            "this namespace would have over {MAX_TEMPLATES} templates for its different claims"
        ),
        "try again in a minute, or use fewer sizes",
    ))
}

fn key(namespace: &str, name: &str) -> String {
    format!("{namespace}/{name}")
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use axum::http::{Request, Response};
    use kube::client::Body;

    use super::*;

    /// Writes the template of a slice. Returns the outcome, and how many calls that took.
    async fn write(support: Support, keeps_sizes: bool) -> (Result<(), Denial>, usize) {
        let calls = Arc::new(AtomicUsize::new(0));
        let counter = calls.clone();
        let echo = move |request: Request<Body>| {
            counter.fetch_add(1, Relaxed);
            async move {
                let sent = request.into_body().collect_bytes().await.unwrap();
                let mut stored = String::from_utf8(sent.to_vec()).unwrap();
                if !keeps_sizes {
                    stored = stored.replace("capacity", "dropped");
                }
                Response::builder().body(Body::from(stored.into_bytes()))
            }
        };
        let server = ApiServer::new(kube::Client::new(tower::service_fn(echo), "default"));
        let templates = Templates::new(server, watch::channel(support).1, Registration::unknown());
        let slice = json!({"deviceClassName": DRIVER, "capacity": {"requests": {"memory": "1Mi"}}});
        let claim = json!({"requests": [{"name": "device-0", "exactly": slice}]});
        let outcome =
            templates.write("team", "name", &serde_json::from_value(claim).unwrap()).await;
        (outcome.map_err(Denial::from), calls.load(Relaxed))
    }

    #[tokio::test]
    async fn a_template_takes_one_call_and_must_keep_its_sizes() {
        assert_eq!(write(Support::Fine, true).await, (Ok(()), 1));
        let refusal = Err(WriteError::Unsupported(Unsupported::GateOff.into()).into());
        assert_eq!(write(Support::Fine, false).await, (refusal.clone(), 1));
        assert_eq!(write(Support::Lacking(Unsupported::GateOff.into()), true).await, (refusal, 0));
    }
}
