//! Answers the reviews of a pod: the one that mutates it, and the one that validates the result.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use shardgate_admission::cluster::Cluster;
use shardgate_admission::pod::{ReviewedPod, check_size};
use shardgate_admission::{
    Context, Denial, Mutation, Refusal, Subject, WrittenTemplates, mutate, validate,
    validate_update,
};
use shardgate_core::config::{AdmissionMode, Config, Namespace};
use shardgate_core::text::clipped;
use tokio::sync::OwnedSemaphorePermit;

use crate::connection::ClusterConnection;
use crate::controllers::notices::Notice;
use crate::envelope::{KIND, Reply, Review, ReviewRequest, ReviewResponse};

pub(crate) type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Mutating,
    Validating,
}

pub struct Reviewer<'a> {
    pub(crate) config: &'a Config,
    pub(crate) cluster: &'a Cluster,
    pub(crate) connection: Option<&'a ClusterConnection>,
}

/// What a request does to a pod.
#[derive(Clone, Copy, PartialEq)]
enum PodOperation {
    Create,
    AddEphemeralContainers,
    Update,
}

/// The review of one pod that could be read.
struct PodReview<'a> {
    namespace: Namespace<'a>,
    pod: &'a ReviewedPod,
    subject: Subject<'a>,
    /// Whether the pod is new, and will be stored if we admit it.
    creates_pod: bool,
}

impl<'a> Reviewer<'a> {
    /// For a webhook without an API server.
    pub fn new(config: &'a Config, cluster: &'a Cluster) -> Self {
        Self { config, cluster, connection: None }
    }

    /// Fails only if the body is not a review, since a reply needs its UID.
    pub async fn answer(&self, phase: Phase, body: &[u8]) -> Result<Reply, String> {
        let body = str::from_utf8(body)
            .map_err(|_| format!("the body is not an {KIND}: it is not UTF-8"))?;
        let parsed = check_size(body).and_then(|()| Review::parse(body).map_err(not_a_pod));
        let denial = match parsed {
            Ok(review) => {
                let request = review.request()?;
                let response = self.decide(phase, request).await;
                return request.reply(response.unwrap_or_else(|it| self.unreadable(request, &it)));
            }
            Err(denial) => denial,
        };
        // The envelope may still be readable, and its object may not be meant as a pod at all.
        let review = Review::<IgnoredAny>::parse(body);
        let review = review.map_err(|cause| format!("the body is not an {KIND}: {cause}"))?;
        let request = review.request()?;
        request.reply(match operation(phase, request) {
            Some(_) => self.unreadable(request, &denial),
            None => ReviewResponse::allowed(),
        })
    }

    /// Fails for a review that lacks its pod.
    async fn decide(
        &self,
        phase: Phase,
        request: &ReviewRequest<ReviewedPod>,
    ) -> Result<ReviewResponse, Denial> {
        let Some(operation) = operation(phase, request) else {
            return Ok(ReviewResponse::allowed());
        };
        let pod = request.object.as_ref().ok_or_else(|| not_a_pod("the review has no `object`"))?;
        let before = || {
            request.old_object.as_ref().ok_or_else(|| not_a_pod("the review has no `oldObject`"))
        };
        let subject = match operation {
            PodOperation::Create => Subject::NewPod,
            _ => Subject::NewEphemeralContainers(before()?),
        };
        let current = self.current_labels(request.namespace()).await;
        let lacks_labels = current.is_none() && self.needs_labels();
        let labels = current.or_else(|| self.last_seen_labels(request.namespace()));
        let namespace = Namespace { name: request.namespace(), labels: labels.as_ref() };
        let creates_pod = operation == PodOperation::Create && request.dry_run != Some(true);
        let review = PodReview { namespace, pod, subject, creates_pod };
        let judged = if operation == PodOperation::Update { before()? } else { pod };
        let Some(context) = Context::new(self.config, self.cluster, namespace, judged) else {
            return Ok(ReviewResponse::allowed());
        };
        let context = context.in_review(&request.uid);
        let turn = self.await_turn(&context, &review).await;
        let outcome = if let Err(refusal) = &turn {
            Err(refusal.clone())
        } else if lacks_labels && context.asks_for_devices() {
            Err(Refusal::UnknownNamespace.with(
                "the webhook does not know this namespace's labels, which pick its rules",
                "try again, or ask an administrator to run `kubectl shardgate doctor`",
            ))
        } else if phase == Phase::Mutating {
            self.mutate(&context, &review).await
        } else if operation == PodOperation::Update {
            validate_update(&context, pod).map(|warnings| ReviewResponse::warning(&warnings))
        } else {
            self.validate(&context, &review).await
        };
        Ok(outcome.unwrap_or_else(|denial| {
            let namespace = clipped(namespace.name, 253);
            let code = denial.code.as_str();
            tracing::info!(namespace, pod = review.name(), code, reason = %denial, "refused");
            ReviewResponse::refusal(denial.code, &denial).in_phase(phase)
        }))
    }

    /// Ordinary pods never wait, and audit mode refuses none.
    async fn await_turn(
        &self,
        context: &Context<'_>,
        review: &PodReview<'_>,
    ) -> Result<Option<OwnedSemaphorePermit>, Denial> {
        let is_costly = context.asks_for_devices() || review.pod.templates().next().is_some();
        match self.connection {
            Some(connection) if is_costly && !context.is_audited() => {
                connection.turns.take(review.namespace.name).await.map(Some)
            }
            _ => Ok(None),
        }
    }

    async fn mutate(
        &self,
        context: &Context<'_>,
        review: &PodReview<'_>,
    ) -> Result<ReviewResponse, Denial> {
        let mutation = mutate(context, review.subject, &self.written_templates(review).await)?;
        // A controller shows our warnings to nobody. Whoever adds an ephemeral container sees them.
        if review.creates_pod
            && let Some(connection) = self.connection
            && let Some(controller) = review.pod.controller()
            && !mutation.warnings().is_empty()
        {
            connection.notices.send(Notice {
                namespace: clipped(review.namespace.name, 63).into(),
                controller: controller.clone(),
                warnings: mutation.warnings().into_iter().map(str::to_owned).collect(),
            });
        }
        review.log(&mutation);
        Ok(ReviewResponse::of_mutation(&mutation))
    }

    /// Our templates are made only now, so that a pod which is refused leaves none behind.
    async fn validate(
        &self,
        context: &Context<'_>,
        review: &PodReview<'_>,
    ) -> Result<ReviewResponse, Denial> {
        let warnings = validate(context, review.subject)?;
        if review.creates_pod
            && let Some(connection) = self.connection
        {
            connection.templates.provide(review.namespace.name, review.pod).await?;
        }
        Ok(ReviewResponse::warning(&warnings))
    }

    async fn written_templates(&self, review: &PodReview<'_>) -> WrittenTemplates {
        let is_needed = matches!(review.subject, Subject::NewPod) && self.config.has_dynamic_rule();
        let found = match self.connection {
            Some(connection) if is_needed => {
                connection.templates.written(review.namespace.name, review.pod).await
            }
            _ => Ok(WrittenTemplates::new()),
        };
        // They may well be another driver's. If not, the chart's policy refuses their claims.
        found.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot read a pod's ResourceClaimTemplates");
            WrittenTemplates::new()
        })
    }

    /// The namespace may be newer than the watch, or the watch may be broken.
    async fn current_labels(&self, namespace: &str) -> Option<Labels> {
        let connection = self.connection?;
        let is_known = connection.caches.namespaces.borrow().is_known();
        match self.last_seen_labels(namespace) {
            Some(labels) if is_known => Some(labels),
            _ if self.needs_labels() => connection.fetch_labels(namespace).await,
            _ => None,
        }
    }

    fn last_seen_labels(&self, namespace: &str) -> Option<Labels> {
        self.connection?.caches.namespaces.borrow().get(namespace).cloned()
    }

    /// Whether a pod could slip past a stricter override if its namespace's labels were unknown.
    fn needs_labels(&self) -> bool {
        let admission = &self.config.admission;
        self.connection.is_some()
            && admission.selects_by_label()
            && admission.all_rules().any(|rules| rules.mode == AdmissionMode::Enforce)
    }

    fn unreadable<T>(&self, request: &ReviewRequest<T>, denial: &Denial) -> ReviewResponse {
        let labels = self.last_seen_labels(request.namespace());
        let namespace = Namespace { name: request.namespace(), labels: labels.as_ref() };
        let rules = self.config.admission.rules_in(namespace);
        if rules.is_none_or(|rules| rules.mode == AdmissionMode::Audit) {
            return ReviewResponse::warning(&[format!("not checked: {denial}")]);
        }
        // The cause may quote one of the pod's secrets, so it stays out of the log.
        let namespace = clipped(namespace.name, 253);
        tracing::info!(namespace, code = denial.code.as_str(), "refused");
        ReviewResponse::refusal(denial.code, denial)
    }
}

impl PodReview<'_> {
    fn name(&self) -> Option<&str> {
        self.pod.name().map(|name| clipped(name, 253))
    }

    fn log(&self, mutation: &Mutation) {
        let namespace = clipped(self.namespace.name, 253);
        let pod = self.name();
        let paths = || Vec::from_iter(mutation.changes.iter().map(|it| it.path.as_str())).join(" ");
        let denial = mutation.would_refuse.as_ref();
        if !mutation.patch.is_empty() {
            tracing::debug!(namespace, pod, paths = %paths(), "patched");
        } else if !mutation.changes.is_empty() || denial.is_some() {
            let code = denial.map(|denial| denial.code.as_str());
            let refusal = denial.map(Denial::to_string);
            tracing::info!(namespace, pod, paths = %paths(), code, refusal, "audited");
        }
    }
}

fn not_a_pod(cause: impl AsRef<str>) -> Denial {
    let cause = format!("the object is not a pod that we can read: {}", cause.as_ref());
    Refusal::UnreadableReview.with(cause, "correct that field")
}

/// The fields that we set are immutable, so a patch to a plain update would fail it.
fn operation<T>(phase: Phase, request: &ReviewRequest<T>) -> Option<PodOperation> {
    if !request.kind.group.is_empty() || request.kind.kind != "Pod" {
        return None;
    }
    match (&*request.operation, request.sub_resource.as_deref().unwrap_or_default()) {
        ("CREATE", "") => Some(PodOperation::Create),
        ("UPDATE", "ephemeralcontainers") => Some(PodOperation::AddEphemeralContainers),
        ("UPDATE", "") if phase == Phase::Validating => Some(PodOperation::Update),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;
    use serde_json::{Value, json};

    use super::*;

    fn gpu_pod() -> Value {
        let resources = json!({"limits": {"nvidia.com/gpu.shared": "1"}});
        json!({"spec": {"containers": [{"securityContext": {"privileged": true}, "resources": resources}]}})
    }

    fn respond(config: &str, pod: Value) -> Value {
        let request =
            json!({"uid": "u", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": pod});
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": KIND, "request": request});
        let config = Config::parse(config.as_bytes()).unwrap();
        let cluster = Cluster::of(Vec::new(), &[]);
        let body = review.to_string();
        let reply = Reviewer::new(&config, &cluster)
            .answer(Phase::Mutating, body.as_bytes())
            .now_or_never();
        serde_json::from_slice::<Value>(&reply.unwrap().unwrap().json).unwrap()["response"].take()
    }

    #[test]
    fn a_refusal_carries_its_code_to_the_client_and_the_audit_log() {
        let cases =
            [(gpu_pod(), 403, "privileged"), (json!({"spec": 3}), 400, "unreadable-review")];
        for (pod, status, code) in cases {
            let response = respond("admission: {privilege: {action: deny}}", pod);
            assert_eq!(response["allowed"], false);
            assert_eq!(response["status"]["code"], status);
            assert_eq!(response["status"]["details"]["causes"][0]["reason"], code);
            assert_eq!(response["auditAnnotations"], json!({"refusal-code": code}));
        }
    }

    #[test]
    fn audit_mode_reports_the_code_that_it_waives() {
        let response = respond("admission: {mode: audit, privilege: {action: deny}}", gpu_pod());
        assert_eq!(response["allowed"], true);
        assert_eq!(response["auditAnnotations"]["would-refuse-code"], "privileged");
    }
}
