//! The AdmissionReview envelope, `admission.k8s.io/v1`.
//!
//! kube has one too, but it parses the whole object and writes the patch as a list of numbers.

use std::collections::BTreeMap;
use std::fmt::Display;

use k8s_openapi::ByteString;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardgate_admission::{BY_VALIDATION, Change, ChangeKind, Mutation, Refusal, WARNING_PREFIX};
use shardgate_core::keywords;
use shardgate_core::text::{clipped, printable, quoted};

use crate::review::Phase;

const API_VERSION: &str = "admission.k8s.io/v1";
pub(crate) const KIND: &str = "AdmissionReview";

#[derive(Debug)]
pub struct Reply {
    pub json: Vec<u8>,
    pub(crate) outcome: ReviewOutcome,
    /// What its patch does.
    pub(crate) changes: Vec<ChangeKind>,
}

keywords! {
    #[derive(Default)]
    pub(crate) enum ReviewOutcome {
        #[default]
        Unchanged = "unchanged",
        Patched = "patched",
        Refused = "refused",
        Invalid = "invalid",
    }
}

/// `T` is the kind of object, or `IgnoredAny` to read only the envelope.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Review<T> {
    api_version: String,
    kind: String,
    request: ReviewRequest<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ReviewRequest<T> {
    pub(crate) uid: String,
    pub(crate) kind: GroupKind,
    pub(crate) operation: String,
    pub(crate) sub_resource: Option<String>,
    namespace: Option<String>,
    pub(crate) dry_run: Option<bool>,
    pub(crate) object: Option<T>,
    pub(crate) old_object: Option<T>,
}

#[derive(Deserialize)]
pub(crate) struct GroupKind {
    #[serde(default)]
    pub(crate) group: String,
    pub(crate) kind: String,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ReviewResponse {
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
    outcome: ReviewOutcome,
    #[serde(skip)]
    changes: Vec<ChangeKind>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Envelope<'a> {
    api_version: &'static str,
    kind: &'static str,
    response: &'a ReviewResponse,
}

impl<T: DeserializeOwned> Review<T> {
    pub(crate) fn parse(json: &str) -> Result<Self, String> {
        // serde quotes the offending value, however long it is.
        serde_json::from_str(json).map_err(|error| printable(clipped(&error.to_string(), 200)))
    }
}

impl<T> Review<T> {
    pub(crate) fn request(&self) -> Result<&ReviewRequest<T>, String> {
        if self.api_version != API_VERSION || self.kind != KIND {
            let sent = format!("{} of {}", quoted(&self.kind), quoted(&self.api_version));
            return Err(format!("send an {KIND} of {API_VERSION}, not a {sent}"));
        }
        Ok(&self.request)
    }
}

impl<T> ReviewRequest<T> {
    pub(crate) fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or_default()
    }

    pub(crate) fn reply(&self, response: ReviewResponse) -> Result<Reply, String> {
        response.reply_to(&self.uid)
    }
}

impl ReviewResponse {
    pub(crate) fn allowed() -> Self {
        Self { allowed: true, ..Self::default() }
    }

    pub(crate) fn warning(warnings: &[impl AsRef<str>]) -> Self {
        let warnings =
            warnings.iter().map(|warning| format!("{WARNING_PREFIX}{}", warning.as_ref()));
        Self { warnings: warnings.collect(), ..Self::allowed() }
    }

    pub(crate) fn of_mutation(mutation: &Mutation) -> Self {
        let Mutation { patch, changes, would_refuse, .. } = mutation;
        let mut response = Self::warning(&mutation.warnings());
        // A controller that creates a pod shows our warnings to nobody, so the audit log gets them too.
        let audit = &mut response.audit_annotations;
        if !response.warnings.is_empty() {
            audit.insert("warnings", json!(response.warnings).to_string());
        }
        if !changes.is_empty() {
            let key = if patch.is_empty() { "would-change" } else { "changes" };
            audit
                .insert(key, json!(Vec::from_iter(changes.iter().map(Change::listed))).to_string());
        }
        if let Some(denial) = would_refuse {
            audit.insert("would-refuse", denial.to_string());
            audit.insert("would-refuse-code", denial.code.to_string());
        }
        if !patch.is_empty() {
            response.patch = Some(ByteString(patch.to_json()));
            response.patch_type = Some("JSONPatch");
            response.outcome = ReviewOutcome::Patched;
            response.changes = changes.iter().map(|change| change.kind).collect();
        }
        response
    }

    /// Marks a refusal by validation, which shows `doctor` that its test pod missed the mutation.
    pub(crate) fn in_phase(mut self, phase: Phase) -> Self {
        if let (Phase::Validating, Some(status)) = (phase, &mut self.status) {
            status["details"]["causes"][0]["field"] = BY_VALIDATION.into();
        }
        self
    }

    pub(crate) fn refusal(code: Refusal, message: impl Display) -> Self {
        let is_invalid = code == Refusal::UnreadableReview;
        let status = json!({
            "code": if is_invalid { 400 } else { 403 },
            "message": message.to_string(),
            "details": {"causes": [{"reason": code}]},
        });
        let outcome = if is_invalid { ReviewOutcome::Invalid } else { ReviewOutcome::Refused };
        let audit_annotations = [("refusal-code", code.to_string())].into();
        Self { status: Some(status), audit_annotations, outcome, ..Self::default() }
    }

    fn reply_to(mut self, uid: &str) -> Result<Reply, String> {
        self.uid = uid.to_owned();
        let envelope = Envelope { api_version: API_VERSION, kind: KIND, response: &self };
        let json = serde_json::to_vec(&envelope).map_err(|error| error.to_string())?;
        Ok(Reply { json, outcome: self.outcome, changes: self.changes })
    }
}

/// Refuses a review that we would not take in whole, if `head` starts as the API server's do.
///
/// An HTTP error would fail open, so a tenant could pad a pod to get it past the guard.
pub(crate) fn refuse_unread(head: &[u8], cause: &str) -> Option<Reply> {
    const START: &str =
        r#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{"uid":""#;
    let uid = head.strip_prefix(START.as_bytes())?.split(|byte| *byte == b'"').next()?;
    let refusal = ReviewResponse::refusal(Refusal::UnreadableReview, cause);
    refusal.reply_to(str::from_utf8(uid).ok()?).ok()
}
