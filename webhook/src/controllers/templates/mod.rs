//! The ResourceClaimTemplates that pods name. These are the only API calls that a review waits for.
//!
//! Ours are made once a pod has passed validation, because a pod whose template comes late waits
//! for the claim controller's back-off. `sweep` replaces and deletes them.

mod sweep;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use futures_util::future::try_join_all;
use k8s_openapi::api::resource::v1::{
    ResourceClaimSpec, ResourceClaimTemplate, ResourceClaimTemplateSpec,
};
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, ResourceExt as _};
use serde_json::json;
use shardgate_admission::claim::{ANNOTATION, ClaimSpec};
use shardgate_admission::pod::ReviewedPod;
use shardgate_admission::{Denial, Refusal, WrittenTemplates};
use shardgate_core::dra::{CLAIM_PREFIX, DRIVER};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::view::View;
use shardgate_k8s::api::{ApiError, call};
use shardgate_k8s::dra::{self, Unsupported};
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;

use super::device_class::Support;

/// On our templates, and on the claims made from them. The chart's policy keeps tenants from using it.
const LABEL: &str = "shardgate.dev/admitted";
/// When a pod last needed the template.
const USED: &str = "shardgate.dev/used";
/// A template that was used this recently is safe from the sweep, so a review need not renew it.
const FRESH: Duration = Duration::from_secs(15);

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
        pod: &ReviewedPod,
    ) -> Result<WrittenTemplates, ApiError> {
        dra::template_devices(&self.server.client, namespace, pod.hand_written_templates()).await
    }

    /// Makes or renews the templates of ours that the pod names.
    pub(crate) async fn provide(&self, namespace: &str, pod: &ReviewedPod) -> Result<(), Denial> {
        let needed = ClaimSpec::needed(pod.annotation(ANNOTATION), pod.templates());
        let due = needed.iter().filter(|(name, claim)| !self.is_fresh(namespace, name, claim));
        try_join_all(due.map(|(name, claim)| self.apply(namespace, name, claim))).await.map(drop)
    }

    fn is_fresh(&self, namespace: &str, name: &str, claim: &ClaimSpec) -> bool {
        let lease =
            self.ours.get().and_then(|view| view.borrow().get(&key(namespace, name))?.clone());
        lease.is_some_and(|lease| {
            lease.has_sizes == claim.is_slice() && lease.used.elapsed().is_ok_and(|age| age < FRESH)
        })
    }

    /// A spec cannot change, so this also fails on a template that was planted under the name.
    async fn apply(&self, namespace: &str, name: &str, claim: &ClaimSpec) -> Result<(), Denial> {
        if let Some(problem) = self.support.borrow().problem() {
            return Err(unavailable(problem));
        }
        let labels = BTreeMap::from([(LABEL.to_owned(), "true".to_owned())]);
        let spec = ResourceClaimTemplateSpec {
            metadata: Some(ObjectMeta { labels: Some(labels.clone()), ..ObjectMeta::default() }),
            spec: ResourceClaimSpec {
                devices: serde_json::from_value(json!(claim))
                    .map_err(|error| unwritten(name, error))?,
            },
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
        let stored = stored.map_err(|error| unwritten(name, error))?;
        // The gate may have been turned off since it was last tested.
        if dra::has_sizes(&stored) != claim.is_slice() {
            return Err(unavailable(Unsupported::GateOff.into()));
        }
        Ok(())
    }

    fn api(&self, namespace: &str) -> Api<ResourceClaimTemplate> {
        Api::namespaced(self.server.client.clone(), namespace)
    }
}

fn unavailable(Problem { cause, remedy, .. }: Problem) -> Denial {
    Refusal::TemplateUnavailable.with(cause, remedy).context("the pod's claim cannot be made")
}

fn unwritten(name: &str, error: impl Display) -> Denial {
    let cause = format!("cannot write the ResourceClaimTemplate {name}: {error}");
    let remedy = "try again, or ask an administrator to run `kubectl shardgate doctor`";
    unavailable(Problem::new(Code::DraUnavailable, cause, remedy))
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
        let templates = Templates::new(server, watch::channel(support).1);
        let slice = json!({"deviceClassName": DRIVER, "capacity": {"requests": {"memory": "1Mi"}}});
        let claim = json!({"requests": [{"name": "device-0", "exactly": slice}]});
        let outcome =
            templates.apply("team", "name", &serde_json::from_value(claim).unwrap()).await;
        (outcome, calls.load(Relaxed))
    }

    #[tokio::test]
    async fn a_template_takes_one_call_and_must_keep_its_sizes() {
        assert_eq!(write(Support::Fine, true).await, (Ok(()), 1));
        let refusal = Err(unavailable(Unsupported::GateOff.into()));
        assert_eq!(write(Support::Fine, false).await, (refusal.clone(), 1));
        assert_eq!(write(Support::Lacking(Unsupported::GateOff.into()), true).await, (refusal, 0));
    }
}
