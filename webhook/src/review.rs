//! The AdmissionReview envelope, `admission.k8s.io/v1`.
//!
//! kube has one too, but it parses the whole object and writes the patch as a list of numbers.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use shardgate_core::config::{Config, Enforcement};
use shardgate_core::keywords;
use shardgate_core::text::{clipped, printable, quoted};

use crate::cluster::Cluster;
use crate::mutation::{Change, ChangeKind, Mutation, Subject, mutate};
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
    pub enum Outcome {
        Unchanged = "unchanged",
        Patched = "patched",
        Refused = "refused",
        Invalid = "invalid",
    }
}

/// Answers a review. The error is for a body that is no review, and so has no UID to answer.
pub fn answer(config: &Config, cluster: &Cluster, body: &[u8]) -> Result<Reply, String> {
    let body =
        str::from_utf8(body).map_err(|_| format!("the body is not an {KIND}: it is not UTF-8"))?;
    match check_size(body).and_then(|()| Review::<Pod>::parse(body)) {
        Ok(review) => reply(config, review, |request| decide(config, cluster, request)),
        // We may still find whom to answer, and it may be about no pod at all.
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
    let response = decide(&request).unwrap_or_else(|cause| {
        match config.admission.rules_for(request.namespace()).map(|rules| rules.mode) {
            Some(Enforcement::Enforce) => refusal(400, cause),
            Some(Enforcement::Audit) | None => {
                let warnings = vec![format!("shardgate: not checked: {cause}")];
                Response { warnings, ..Response::allowed() }
            }
        }
    });
    let mut response = Response { uid: request.uid, ..response };
    let (outcome, changes) = (response.outcome(), std::mem::take(&mut response.changes));
    let envelope = Envelope { api_version: API_VERSION, kind: KIND, response };
    let mut json = Vec::with_capacity(4 << 10);
    serde_json::to_writer(&mut json, &envelope).map_err(|error| error.to_string())?;
    Ok(Reply { json, outcome, changes })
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
    let (namespace, name) =
        (clipped(request.namespace(), 253), pod.name().map(|it| clipped(it, 253)));
    let mutation = match mutate(config, cluster, request.namespace(), pod, subject) {
        Ok(mutation) => mutation,
        Err(denial) => {
            tracing::info!(namespace, pod = name, reason = %denial, "refused");
            return Ok(refusal(403, denial.to_string()));
        }
    };
    let paths = || Vec::from_iter(mutation.changes.iter().map(|it| it.path.as_str())).join(" ");
    if !mutation.patch.is_empty() {
        tracing::debug!(namespace, pod = name, paths = %paths(), "patched");
    } else if !mutation.changes.is_empty() || mutation.would_refuse.is_some() {
        tracing::info!(namespace, pod = name, paths = %paths(), refusal = mutation.would_refuse, "audited");
    }
    admission(mutation).map_err(|error| error.to_string())
}

/// Warnings often go to a controller and no further, so the audit log gets all of it too.
fn admission(mutation: Mutation) -> serde_json::Result<Response> {
    let Mutation { patch, changes, warnings, would_refuse } = mutation;
    let mut audit_annotations = BTreeMap::from_iter(would_refuse.map(|it| ("would-refuse", it)));
    if !changes.is_empty() {
        let key = if patch.is_empty() { "would-change" } else { "changes" };
        audit_annotations.insert(key, serde_json::to_string(&changes)?);
    }
    if !warnings.is_empty() {
        audit_annotations.insert("warnings", serde_json::to_string(&warnings)?);
    }
    let patch = (!patch.is_empty()).then(|| base64_string(patch.json())).transpose()?;
    let patch_type = patch.as_ref().map(|_| "JSONPatch");
    Ok(Response {
        allowed: true,
        changes: changes.iter().filter(|_| patch.is_some()).filter_map(Change::kind).collect(),
        patch,
        patch_type,
        warnings,
        audit_annotations,
        ..Response::default()
    })
}

/// As a String it would be searched for what to escape, byte by byte.
fn base64_string(bytes: &[u8]) -> serde_json::Result<Box<RawValue>> {
    RawValue::from_string(["\"", &BASE64_STANDARD.encode(bytes), "\""].concat())
}

fn refusal(code: u16, message: String) -> Response {
    Response { allowed: false, status: Some(Status { code, message }), ..Response::default() }
}

/// `T` is what its objects are read as.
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

    /// What we set is immutable, so a patch at any other time would fail the request.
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
struct Envelope {
    api_version: &'static str,
    kind: &'static str,
    response: Response,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    uid: String,
    allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch_type: Option<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    audit_annotations: BTreeMap<&'static str, String>,
    #[serde(skip)]
    changes: Vec<ChangeKind>,
}

impl Response {
    fn allowed() -> Self {
        Self { allowed: true, ..Self::default() }
    }

    fn outcome(&self) -> Outcome {
        match self {
            Self { status: Some(Status { code: 400, .. }), .. } => Outcome::Invalid,
            Self { allowed: false, .. } => Outcome::Refused,
            Self { patch: Some(_), .. } => Outcome::Patched,
            Self { .. } => Outcome::Unchanged,
        }
    }
}

#[derive(Debug, Serialize)]
struct Status {
    code: u16,
    message: String,
}
