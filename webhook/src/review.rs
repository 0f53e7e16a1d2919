//! The AdmissionReview envelope, `admission.k8s.io/v1`.
//!
//! kube has one too, but it parses the whole object and writes the patch as a list of numbers.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use shardgate_core::config::{Config, Enforcement};
use shardgate_core::keywords;
use shardgate_core::text::{clipped, printable, quoted};

use crate::cluster::Cluster;
use crate::mutation::{Change, ChangeKind, Mutation, Subject, mutate};
use crate::pod::Pod;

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
    let Review { api_version, kind, request } = serde_json::from_slice(body)
        .map_err(|error| format!("the body is not an {KIND}: {}", cause(&error)))?;
    if api_version != API_VERSION || kind != KIND {
        let (api_version, kind) = (quoted(&api_version), quoted(&kind));
        return Err(format!("send an {KIND} of {API_VERSION}, not a {kind} of {api_version}"));
    }
    let response = decide(config, cluster, &request).unwrap_or_else(|cause| {
        match config.admission.rules_for(request.namespace()).map(|rules| rules.mode) {
            Some(Enforcement::Enforce) => refusal(400, cause),
            Some(Enforcement::Audit) | None => {
                let warnings = vec![format!("shardgate: not checked: {cause}")];
                Response { allowed: true, warnings, ..Response::default() }
            }
        }
    });
    let mut response = Response { uid: request.uid, ..response };
    let (outcome, changes) = (response.outcome(), std::mem::take(&mut response.changes));
    let json = serde_json::to_vec(&Envelope { api_version: API_VERSION, kind: KIND, response });
    Ok(Reply { json: json.map_err(|error| error.to_string())?, outcome, changes })
}

fn decide(config: &Config, cluster: &Cluster, request: &Request<'_>) -> Result<Response, String> {
    let parse = |object: Option<&RawValue>, field: &str| {
        let object = object.ok_or_else(|| format!("the review has no `{field}`"))?;
        Pod::parse(object.get()).map_err(|error| {
            format!("the {field} is not a pod that we can read: {}", cause(&error))
        })
    };
    let is_pod = request.kind.group.is_empty() && request.kind.kind == "Pod";
    let before = match (&*request.operation, request.sub_resource.as_deref().unwrap_or_default()) {
        ("CREATE", "") if is_pod => None,
        ("UPDATE", "ephemeralcontainers") if is_pod => {
            Some(parse(request.old_object, "oldObject")?)
        }
        // What we set is immutable, so a patch at any other time would fail the request.
        _ => return Ok(Response { allowed: true, ..Response::default() }),
    };
    let subject = before.as_ref().map_or(Subject::NewPod, Subject::NewEphemeralContainers);
    let pod = parse(request.object, "object")?;
    let (namespace, name) =
        (clipped(request.namespace(), 253), pod.name().map(|it| clipped(it, 253)));
    let mutation = match mutate(config, cluster, request.namespace(), &pod, subject) {
        Ok(mutation) => mutation,
        Err(denial) => {
            tracing::info!(namespace, pod = name, reason = %denial, "refused");
            return Ok(refusal(403, denial.to_string()));
        }
    };
    let paths = || Vec::from_iter(mutation.changes.iter().map(|it| it.path.as_str())).join(" ");
    if !mutation.patch.is_empty() {
        tracing::info!(namespace, pod = name, paths = %paths(), "patched");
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
    let patch =
        (!patch.is_empty()).then(|| serde_json::to_vec(&patch).map(ByteString)).transpose()?;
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

fn refusal(code: u16, message: String) -> Response {
    Response { allowed: false, status: Some(Status { code, message }), ..Response::default() }
}

/// serde quotes the offending value, however long it is.
fn cause(error: &serde_json::Error) -> String {
    printable(clipped(&error.to_string(), 200))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Review<'a> {
    api_version: String,
    kind: String,
    #[serde(borrow)]
    request: Request<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a> {
    uid: String,
    kind: Kind,
    operation: String,
    sub_resource: Option<String>,
    namespace: Option<String>,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
}

impl Request<'_> {
    fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or_default()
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
    patch: Option<ByteString>,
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
