//! The AdmissionReview envelope, `admission.k8s.io/v1`.
//!
//! kube has one too, but it parses the whole object and writes the patch as a list of numbers.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardgate_core::config::{Config, Enforcement};
use shardgate_core::keywords;
use shardgate_core::text::{clipped, printable, quoted};

use crate::admission::{Change, ChangeKind, Mutation, UNREADABLE_REVIEW};
use crate::cluster::Cluster;
use crate::mutation::{Subject, mutate_with_code};
use crate::pod::{Pod, check_size};

const API_VERSION: &str = "admission.k8s.io/v1";
const KIND: &str = "AdmissionReview";

/// The signature of [`answer`]. The benchmark serves a yardstick in its place.
pub type Answer = fn(&Config, &Cluster, &[u8]) -> Result<Reply, String>;

#[derive(Debug)]
pub struct Reply {
    pub json: Vec<u8>,
    pub outcome: Outcome,
    /// What its patch does.
    pub changes: Vec<ChangeKind>,
}

keywords! {
    #[derive(Default)]
    pub enum Outcome {
        #[default]
        Unchanged = "unchanged",
        Patched = "patched",
        Refused = "refused",
        Invalid = "invalid",
    }
}

/// Answers a review. Fails only if the body is not a review, since a reply needs its UID.
pub fn answer(config: &Config, cluster: &Cluster, body: &[u8]) -> Result<Reply, String> {
    let body =
        str::from_utf8(body).map_err(|_| format!("the body is not an {KIND}: it is not UTF-8"))?;
    match check_size(body).and_then(|()| Review::<Pod>::parse(body)) {
        Ok(review) => reply(config, review, |request| decide(config, cluster, request)),
        // The envelope may still be readable, and its object may not be meant as a pod at all.
        Err(cause) => {
            let review = Review::<IgnoredAny>::parse(body);
            let review = review.map_err(|cause| format!("the body is not an {KIND}: {cause}"))?;
            reply(config, review, |request| match request.is_ours() {
                true => Err(format!("the object is not a pod that we can read: {cause}")),
                false => Ok(Response::allowed()),
            })
        }
    }
}

fn reply<T>(
    config: &Config,
    Review { api_version, kind, request }: Review<T>,
    decide: impl FnOnce(&Request<T>) -> Result<Response, String>,
) -> Result<Reply, String> {
    if api_version != API_VERSION || kind != KIND {
        let (api_version, kind) = (quoted(&api_version), quoted(&kind));
        return Err(format!("send an {KIND} of {API_VERSION}, not a {kind} of {api_version}"));
    }
    let mut response = decide(&request).unwrap_or_else(|cause| {
        let namespace = request.namespace();
        if config.admission.rules_for(namespace).is_none_or(|it| it.mode == Enforcement::Audit) {
            let warnings = vec![format!("shardgate: not checked: {cause}")];
            return Response { warnings, ..Response::allowed() };
        }
        // The cause may quote one of the pod's secrets, so it stays out of the log.
        tracing::info!(namespace = clipped(namespace, 253), code = UNREADABLE_REVIEW, "refused");
        refusal(Outcome::Invalid, UNREADABLE_REVIEW, &cause)
    });
    response.uid = request.uid;
    let envelope = Envelope { api_version: API_VERSION, kind: KIND, response: &response };
    let json = serde_json::to_vec(&envelope).map_err(|error| error.to_string())?;
    Ok(Reply { json, outcome: response.outcome, changes: response.changes })
}

fn decide(config: &Config, cluster: &Cluster, request: &Request<Pod>) -> Result<Response, String> {
    if !request.is_ours() {
        return Ok(Response::allowed());
    }
    let subject = match (&*request.operation, &request.old_object) {
        ("CREATE", _) => Subject::NewPod,
        (_, Some(before)) => Subject::NewEphemeralContainers(before),
        (_, None) => return Err("the review has no `oldObject`".to_owned()),
    };
    let pod = request.object.as_ref().ok_or("the review has no `object`")?;
    let (outcome, code) = mutate_with_code(config, cluster, request.namespace(), pod, subject);
    let namespace = clipped(request.namespace(), 253);
    let pod = pod.name().map(|name| clipped(name, 253));
    let mutation = match outcome {
        Ok(mutation) => mutation,
        Err(denial) => {
            tracing::info!(namespace, pod, code, reason = %denial, "refused");
            return Ok(refusal(Outcome::Refused, denial.code(), &denial.to_string()));
        }
    };
    let paths = || Vec::from_iter(mutation.changes.iter().map(|it| it.path.as_str())).join(" ");
    let refusal = mutation.would_refuse.as_deref();
    if !mutation.patch.is_empty() {
        tracing::debug!(namespace, pod, paths = %paths(), "patched");
    } else if !mutation.changes.is_empty() || refusal.is_some() {
        tracing::info!(namespace, pod, paths = %paths(), code, refusal, "audited");
    }
    admission(mutation, code).map_err(|error| error.to_string())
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

fn refusal(outcome: Outcome, code: &str, message: &str) -> Response {
    let status = json!({
        "code": if outcome == Outcome::Invalid { 400 } else { 403 },
        "message": message,
        "details": {"causes": [{"reason": code}]},
    });
    let audit_annotations = [("refusal-code", code.to_owned())].into();
    Response { status: Some(status), audit_annotations, outcome, ..Response::default() }
}

/// `T` is [`Pod`], or [`IgnoredAny`] to read only the envelope.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Review<T> {
    api_version: String,
    kind: String,
    request: Request<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<T> {
    uid: String,
    kind: Kind,
    operation: String,
    sub_resource: Option<String>,
    namespace: Option<String>,
    object: Option<T>,
    old_object: Option<T>,
}

impl<T: DeserializeOwned> Review<T> {
    fn parse(json: &str) -> Result<Self, String> {
        // serde quotes the offending value, however long it is.
        serde_json::from_str(json).map_err(|error| printable(clipped(&error.to_string(), 200)))
    }
}

impl<T> Request<T> {
    fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or_default()
    }

    /// The fields that we set are immutable, so a patch to any other update would fail it.
    fn is_ours(&self) -> bool {
        let action = (&*self.operation, self.sub_resource.as_deref().unwrap_or_default());
        (&*self.kind.group, &*self.kind.kind) == ("", "Pod")
            && matches!(action, ("CREATE", "") | ("UPDATE", "ephemeralcontainers"))
    }
}

#[derive(Deserialize)]
struct Kind {
    #[serde(default)]
    group: String,
    kind: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Envelope<'a> {
    api_version: &'static str,
    kind: &'static str,
    response: &'a Response,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    uid: String,
    allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<ByteString>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch_type: Option<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    audit_annotations: BTreeMap<&'static str, String>,
    #[serde(skip)]
    outcome: Outcome,
    #[serde(skip)]
    changes: Vec<ChangeKind>,
}

impl Response {
    fn allowed() -> Self {
        Self { allowed: true, ..Self::default() }
    }
}
