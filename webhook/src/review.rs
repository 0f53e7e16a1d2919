//! The AdmissionReview envelope, `admission.k8s.io/v1`.
//!
//! kube has one too, but it parses the whole object and writes the patch as a list of numbers.

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use shardgate_core::config::Config;
use shardgate_core::keywords;
use shardgate_core::text::{printable, quoted};

use crate::mutation::{Cluster, mutate};
use crate::pod::Pod;

const API_VERSION: &str = "admission.k8s.io/v1";
const KIND: &str = "AdmissionReview";

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Reply {
    api_version: &'static str,
    kind: &'static str,
    response: Response,
}

keywords! {
    pub(crate) enum Outcome {
        Unchanged = "unchanged",
        Patched = "patched",
        Refused = "refused",
        Invalid = "invalid",
    }
}

/// Answers a review. The error is for a body that is no review, and so has no UID to answer.
pub(crate) fn answer(config: &Config, cluster: &Cluster, body: &[u8]) -> Result<Reply, String> {
    let Review { api_version, kind, request } = serde_json::from_slice(body)
        .map_err(|error| format!("the body is not an {KIND}: {}", cause(&error)))?;
    if api_version != API_VERSION || kind != KIND {
        let (api_version, kind) = (quoted(&api_version), quoted(&kind));
        return Err(format!("send an {KIND} of {API_VERSION}, not a {kind} of {api_version}"));
    }
    let response = decide(config, cluster, &request).unwrap_or_else(|cause| refusal(400, cause));
    let response = Response { uid: request.uid, ..response };
    Ok(Reply { api_version: API_VERSION, kind: KIND, response })
}

impl Reply {
    pub(crate) fn outcome(&self) -> Outcome {
        match &self.response {
            Response { status: Some(Status { code: 400, .. }), .. } => Outcome::Invalid,
            Response { allowed: false, .. } => Outcome::Refused,
            Response { patch: Some(_), .. } => Outcome::Patched,
            Response { .. } => Outcome::Unchanged,
        }
    }
}

fn decide(config: &Config, cluster: &Cluster, request: &Request<'_>) -> Result<Response, String> {
    let mut response = Response { allowed: true, ..Response::default() };
    // What we set is immutable, so a patch at any other time would fail the request.
    if !request.creates_pod() {
        return Ok(response);
    }
    let object = request.object.ok_or("the review of a new pod has no `object`")?;
    let pod: Pod = serde_json::from_str(object.get())
        .map_err(|error| format!("the object is not a pod: {}", cause(&error)))?;
    let (namespace, name) = (request.namespace.as_deref(), pod.name());
    let mutation = match mutate(config, cluster, &pod) {
        Ok(mutation) => mutation,
        Err(denial) => {
            tracing::info!(namespace, pod = name, reason = %denial, "refused");
            return Ok(refusal(403, denial.to_string()));
        }
    };
    if !mutation.patch.is_empty() {
        let paths: Vec<_> = mutation.patch.iter().map(|op| op.path().as_str()).collect();
        tracing::info!(namespace, pod = name, paths = %paths.join(" "), "patched");
        let patch = serde_json::to_vec(&mutation.patch).map_err(|error| error.to_string())?;
        response.patch = Some(ByteString(patch));
        response.patch_type = Some("JSONPatch");
    }
    for warning in &mutation.warnings {
        tracing::debug!(namespace, pod = name, %warning, "warned");
    }
    Ok(Response { warnings: mutation.warnings, ..response })
}

fn refusal(code: u16, message: String) -> Response {
    Response { allowed: false, status: Some(Status { code, message }), ..Response::default() }
}

/// serde quotes the offending value, however long it is.
fn cause(error: &serde_json::Error) -> String {
    printable(&error.to_string().chars().take(200).collect::<String>())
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
}

#[derive(Deserialize)]
struct Kind {
    #[serde(default)]
    group: String,
    kind: String,
}

impl Request<'_> {
    fn creates_pod(&self) -> bool {
        self.operation == "CREATE"
            && self.kind.group.is_empty()
            && self.kind.kind == "Pod"
            && self.sub_resource.as_deref().is_none_or(str::is_empty)
    }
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
}

#[derive(Debug, Serialize)]
struct Status {
    code: u16,
    message: String,
}
