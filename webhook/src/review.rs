//! Answers the reviews of a pod: the one that mutates it, and the one that validates the result.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde::de::IgnoredAny;
use shardgate_core::config::{AdmissionMode, Config, Namespace};
use shardgate_core::text::clipped;
use shardgate_k8s::watch::View;

use crate::admission::{Change, Context, Mutation, UNREADABLE_REVIEW};
use crate::cluster::{Cluster, Labels};
use crate::controllers::notices::{Notice, Notices};
use crate::envelope::{KIND, Request, Response, Review};
pub use crate::envelope::{Outcome, Reply};
use crate::mutation::validate::{self, Verdict};
use crate::mutation::{Subject, is_accelerator_pod, mutate_in};
use crate::pod::{Pod, check_size};

const UNKNOWN_NAMESPACE: &str = "unknown-namespace";
/// The `field` of a refusal's cause, if it was the validating call that refused.
pub const BY_VALIDATION: &str = "validation";

/// Answers a mutating review, taking its namespace to have no labels.
///
/// Fails only if the body is not a review, since a reply needs its UID.
pub fn answer(config: &Config, cluster: &Cluster, body: &[u8]) -> Result<Reply, String> {
    Reviewer { config, cluster, namespaces: None, notices: None }.answer(Phase::Mutating, body)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    Mutating,
    Validating,
}

pub(crate) struct Reviewer<'a> {
    pub(crate) config: &'a Config,
    pub(crate) cluster: &'a Cluster,
    /// These two are absent without a cluster.
    pub(crate) namespaces: Option<View<Labels>>,
    pub(crate) notices: Option<&'a Notices>,
}

/// What a request does to a pod.
#[derive(Clone, Copy, PartialEq)]
enum Action {
    Create,
    AddEphemeralContainers,
    Update,
}

impl Reviewer<'_> {
    pub(crate) fn answer(&self, phase: Phase, body: &[u8]) -> Result<Reply, String> {
        let body = str::from_utf8(body)
            .map_err(|_| format!("the body is not an {KIND}: it is not UTF-8"))?;
        let cause = match check_size(body).and_then(|()| Review::<Pod>::parse(body)) {
            Ok(review) => {
                return review.reply(|request| {
                    self.decide(phase, request).unwrap_or_else(|it| self.unreadable(request, &it))
                });
            }
            Err(cause) => format!("the object is not a pod that we can read: {cause}"),
        };
        // The envelope may still be readable, and its object may not be meant as a pod at all.
        let review = Review::<IgnoredAny>::parse(body);
        let review = review.map_err(|cause| format!("the body is not an {KIND}: {cause}"))?;
        review.reply(|request| match action(phase, request) {
            Some(_) => self.unreadable(request, &cause),
            None => Response::allowed(),
        })
    }

    fn namespace<'r, T>(&'r self, request: &'r Request<T>) -> Namespace<'r> {
        let name = request.namespace();
        Namespace { name, labels: self.namespaces.as_ref().and_then(|all| all.get(name)) }
    }

    fn unreadable<T>(&self, request: &Request<T>, cause: &str) -> Response {
        let namespace = self.namespace(request);
        let rules = self.config.admission.rules_in(namespace);
        if rules.is_none_or(|it| it.mode == AdmissionMode::Audit) {
            let warnings = vec![format!("shardgate: not checked: {cause}")];
            return Response { warnings, ..Response::allowed() };
        }
        // The cause may quote one of the pod's secrets, so it stays out of the log.
        tracing::info!(
            namespace = clipped(namespace.name, 253),
            code = UNREADABLE_REVIEW,
            "refused"
        );
        Response::refusal(Outcome::Invalid, UNREADABLE_REVIEW, cause)
    }

    fn decide(&self, phase: Phase, request: &Request<Pod>) -> Result<Response, String> {
        let Some(action) = action(phase, request) else { return Ok(Response::allowed()) };
        let before = || request.old_object.as_ref().ok_or("the review has no `oldObject`");
        let subject = match action {
            Action::Create => Subject::NewPod,
            _ => Subject::NewEphemeralContainers(before()?),
        };
        let pod = request.object.as_ref().ok_or("the review has no `object`")?;
        let (Self { config, cluster, .. }, namespace) = (self, self.namespace(request));
        let verdict = match (phase, action) {
            _ if self.lacks_labels(namespace, pod) => Verdict::Refuse {
                code: UNKNOWN_NAMESPACE,
                message:
                    "the webhook does not know this namespace's labels, which pick its rules; \
                          try again, or ask an administrator to run `kubectl shardgate doctor`"
                        .into(),
            },
            (Phase::Mutating, _) => return self.mutate(request, pod, subject),
            (_, Action::Update) => validate::update(config, cluster, namespace, (before()?, pod)),
            _ => validate::new_pod_or_containers(config, cluster, namespace, pod, subject),
        };
        Ok(match verdict {
            Verdict::Admit { warnings } => Response { warnings, ..Response::allowed() },
            Verdict::Refuse { code, message } => refuse(namespace, pod, code, &message).at(phase),
        })
    }

    /// Whether an accelerator pod could slip past a stricter override, in a namespace that is so
    /// new that the watch has not shown it.
    fn lacks_labels(&self, namespace: Namespace<'_>, pod: &Pod) -> bool {
        let is_unknown = self.namespaces.is_some() && namespace.labels.is_none();
        is_unknown
            && self.config.admission.selects_by_label()
            && self.config.admission.all_rules().any(|rules| rules.mode == AdmissionMode::Enforce)
            && Context::new(self.config, self.cluster, namespace, pod)
                .is_some_and(|it| is_accelerator_pod(&it))
    }

    fn mutate(
        &self,
        request: &Request<Pod>,
        pod: &Pod,
        subject: Subject<'_>,
    ) -> Result<Response, String> {
        let namespace = self.namespace(request);
        let (outcome, code) = mutate_in(self.config, self.cluster, namespace, pod, subject);
        let mutation = match outcome {
            Ok(mutation) => mutation,
            Err(denial) => return Ok(refuse(namespace, pod, denial.code(), &denial.to_string())),
        };
        // Whoever adds an ephemeral container sees the warnings themselves.
        let is_unseen = matches!(subject, Subject::NewPod) && request.dry_run != Some(true);
        if let Some((notices, controller)) = self.notices.zip(pod.controller())
            && is_unseen
            && !mutation.warnings.is_empty()
        {
            let (controller, warnings) = (controller.clone(), mutation.warnings.clone());
            notices.send(Notice {
                namespace: clipped(namespace.name, 63).into(),
                controller,
                warnings,
            });
        }
        let (namespace, pod) =
            (clipped(namespace.name, 253), pod.name().map(|it| clipped(it, 253)));
        let paths = || Vec::from_iter(mutation.changes.iter().map(|it| it.path.as_str())).join(" ");
        let refusal = mutation.would_refuse.as_deref();
        if !mutation.patch.is_empty() {
            tracing::debug!(namespace, pod, paths = %paths(), "patched");
        } else if !mutation.changes.is_empty() || refusal.is_some() {
            tracing::info!(namespace, pod, paths = %paths(), code, refusal, "audited");
        }
        admission(mutation, code).map_err(|error| error.to_string())
    }
}

impl Response {
    /// Marks a refusal by validation, which shows `doctor` that its test pod missed the mutation.
    fn at(mut self, phase: Phase) -> Self {
        if let (Phase::Validating, Some(status)) = (phase, &mut self.status) {
            status["details"]["causes"][0]["field"] = BY_VALIDATION.into();
        }
        self
    }
}

/// Refuses a review that we would not take in whole, if `head` starts as the API server's do.
///
/// An HTTP error would fail open, so a tenant could pad a pod to get it past the guard.
pub(crate) fn refuse_unread(head: &[u8], cause: &str) -> Option<Reply> {
    const START: &str =
        r#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{"uid":""#;
    let uid = head.strip_prefix(START.as_bytes())?.split(|byte| *byte == b'"').next()?;
    let refusal = Response::refusal(Outcome::Invalid, UNREADABLE_REVIEW, cause);
    refusal.reply_to(str::from_utf8(uid).ok()?.to_owned()).ok()
}

/// The fields that we set are immutable, so a patch to a plain update would fail it.
fn action<T>(phase: Phase, request: &Request<T>) -> Option<Action> {
    if (&*request.kind.group, &*request.kind.kind) != ("", "Pod") {
        return None;
    }
    match (&*request.operation, request.sub_resource.as_deref().unwrap_or_default()) {
        ("CREATE", "") => Some(Action::Create),
        ("UPDATE", "ephemeralcontainers") => Some(Action::AddEphemeralContainers),
        ("UPDATE", "") if phase == Phase::Validating => Some(Action::Update),
        _ => None,
    }
}

fn refuse(namespace: Namespace<'_>, pod: &Pod, code: &str, reason: &str) -> Response {
    let (namespace, pod) = (clipped(namespace.name, 253), pod.name().map(|it| clipped(it, 253)));
    tracing::info!(namespace, pod, code, %reason, "refused");
    Response::refusal(Outcome::Refused, code, reason)
}

/// A controller that creates a pod shows our warnings to nobody, so the audit log gets them too.
fn admission(mutation: Mutation, waived_code: Option<&str>) -> serde_json::Result<Response> {
    let Mutation { patch, changes, warnings, would_refuse } = mutation;
    let mut audit_annotations = BTreeMap::from_iter(would_refuse.map(|it| ("would-refuse", it)));
    audit_annotations.extend(waived_code.map(|code| ("would-refuse-code", code.to_owned())));
    if !changes.is_empty() {
        let key = if patch.is_empty() { "would-change" } else { "changes" };
        audit_annotations.insert(key, serde_json::to_string(&changes)?);
    }
    if !warnings.is_empty() {
        audit_annotations.insert("warnings", serde_json::to_string(&warnings)?);
    }
    let mut response = Response { warnings, audit_annotations, ..Response::allowed() };
    if !patch.is_empty() {
        response.patch = Some(ByteString(patch.json().to_vec()));
        response.patch_type = Some("JSONPatch");
        response.outcome = Outcome::Patched;
        response.changes = changes.iter().filter_map(Change::kind).collect();
    }
    Ok(response)
}
