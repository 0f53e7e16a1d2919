//! What the real API server checks in the calls that we make, and how it says no.

use std::collections::BTreeSet;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

const MAX_ANNOTATION_BYTES: usize = 256 << 10;

/// The kinds that are served: the API prefix, the plural, and whether objects have a namespace.
const KINDS: [(&str, &str, bool); 11] = [
    ("/api/v1/", "configmaps", true),
    ("/api/v1/", "limitranges", true),
    ("/api/v1/", "namespaces", false),
    ("/api/v1/", "nodes", false),
    ("/api/v1/", "pods", true),
    ("/api/v1/", "resourcequotas", true),
    ("/apis/admissionregistration.k8s.io/v1/", "mutatingwebhookconfigurations", false),
    ("/apis/events.k8s.io/v1/", "events", true),
    ("/apis/node.k8s.io/v1/", "runtimeclasses", false),
    ("/apis/resource.k8s.io/v1/", "deviceclasses", false),
    ("/apis/resource.k8s.io/v1/", "resourceclaimtemplates", true),
];

/// A failed call. It is sent as a `Status` object.
pub(super) struct Refusal(pub(super) StatusCode, pub(super) String);

/// The objects that a request is about.
pub(super) struct Selection {
    pub(super) plural: &'static str,
    pub(super) namespace: Option<String>,
    pub(super) name: Option<String>,
    /// Each term has a JSON pointer, a value, and whether the two must be equal or differ.
    terms: Vec<(String, String, bool)>,
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(code, message) = self;
        let reason = match code {
            StatusCode::UNPROCESSABLE_ENTITY => "Invalid".to_owned(),
            _ => code.canonical_reason().unwrap().replace(' ', ""),
        };
        let status = json!({
            "kind": "Status", "status": "Failure", "code": code.as_u16(), "reason": reason, "message": message,
        });
        (code, Json(status)).into_response()
    }
}

impl Selection {
    pub(super) fn parse(path: &str, field_selector: &str) -> Result<Self, Refusal> {
        let selection = KINDS.into_iter().find_map(|(prefix, plural, is_namespaced)| {
            let segments = Vec::from_iter(path.strip_prefix(prefix)?.split('/'));
            let (namespace, rest) = match &segments[..] {
                ["namespaces", namespace, rest @ ..] if is_namespaced => (Some(*namespace), rest),
                rest => (None, rest),
            };
            let name = match *rest {
                [kind] if kind == plural => None,
                [kind, name] if kind == plural && namespace.is_some() == is_namespaced => {
                    Some(name)
                }
                _ => return None,
            };
            let (namespace, name) = (namespace.map(str::to_owned), name.map(str::to_owned));
            Some(Self { plural, namespace, name, terms: Vec::new() })
        });
        let unknown = "the server could not find the requested resource";
        let mut selection = selection.ok_or(Refusal(StatusCode::NOT_FOUND, unknown.into()))?;
        for term in field_selector.split_terminator(',') {
            selection.add_term(term)?;
        }
        Ok(selection)
    }

    pub(super) fn matches(&self, object: &Value) -> bool {
        let field = |pointer: &str| object.pointer(pointer).and_then(Value::as_str).unwrap_or("");
        self.namespace.as_ref().is_none_or(|it| it == field("/metadata/namespace"))
            && self.name.as_ref().is_none_or(|it| it == field("/metadata/name"))
            && self.terms.iter().all(|(pointer, value, equal)| (field(pointer) == value) == *equal)
    }

    fn add_term(&mut self, term: &str) -> Result<(), Refusal> {
        let (left, value) = term.split_once('=').unwrap_or_default();
        let (field, equal) = left.strip_suffix('!').map_or((left, true), |field| (field, false));
        let is_supported = matches!(
            (self.plural, field),
            (_, "metadata.name" | "metadata.namespace")
                | ("pods", "spec.nodeName" | "status.phase")
        );
        if !is_supported {
            let message = format!("field label not supported: {field}");
            return Err(Refusal(StatusCode::BAD_REQUEST, message));
        }
        let pointer = format!("/{}", field.replace('.', "/"));
        self.terms.push((pointer, value.trim_start_matches('=').to_owned(), equal));
        Ok(())
    }
}

/// Applies a merge patch that was sent to the object itself, not to its `status` subresource.
pub(super) fn patched(old: &Value, patch: &Value) -> Result<Value, Refusal> {
    let mut new = old.clone();
    json_patch::merge(&mut new, patch);
    let changes = |field: &str| {
        let sent = &patch["metadata"][field];
        !sent.is_null() && *sent != old["metadata"][field]
    };
    if changes("resourceVersion") {
        return Err(Refusal(StatusCode::CONFLICT, "the object has been modified".into()));
    }
    if changes("uid") {
        return Err(invalid("metadata.uid: field is immutable".into()));
    }
    new["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
    new.as_object_mut().unwrap().remove("status");
    if let Some(status) = old.get("status") {
        new["status"] = status.clone();
    }
    validate(&new)?;
    Ok(new)
}

/// Checks an object's name, labels, annotations and taints.
pub(super) fn validate(object: &Value) -> Result<(), Refusal> {
    let metadata = &object["metadata"];
    let entries = |field: &str| metadata[field].as_object().into_iter().flatten();
    if !metadata["name"].as_str().is_some_and(is_dns_subdomain) {
        return Err(invalid(format!("metadata.name: invalid value {}", metadata["name"])));
    }
    for (key, value) in entries("labels") {
        if !is_qualified_name(key) || !value.as_str().is_some_and(is_label_value) {
            return Err(invalid(format!("metadata.labels: invalid label {key}={value}")));
        }
    }
    let mut bytes = 0;
    for (key, value) in entries("annotations") {
        match value.as_str().filter(|_| is_qualified_name(&key.to_lowercase())) {
            Some(value) => bytes += key.len() + value.len(),
            None => return Err(invalid(format!("metadata.annotations: invalid entry {key}"))),
        }
    }
    if bytes > MAX_ANNOTATION_BYTES {
        return Err(invalid("metadata.annotations: too long".into()));
    }
    let mut seen = BTreeSet::new();
    for taint in object["spec"]["taints"].as_array().into_iter().flatten() {
        let [key, value, effect] =
            ["key", "value", "effect"].map(|field| taint[field].as_str().unwrap_or(""));
        let is_effect = matches!(effect, "NoSchedule" | "PreferNoSchedule" | "NoExecute");
        if !is_qualified_name(key) || !is_label_value(value) || !is_effect {
            return Err(invalid(format!("spec.taints: invalid taint {taint}")));
        }
        if !seen.insert((key, effect)) {
            return Err(invalid("spec.taints: taints must be unique by key and effect".into()));
        }
    }
    Ok(())
}

/// Returns whether `text` has the form of a label's key, such as `example.com/pool` or `pool`.
pub(crate) fn is_qualified_name(text: &str) -> bool {
    let (prefix, name) =
        text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_dns_subdomain) && !name.is_empty() && is_label_value(name)
}

fn is_label_value(text: &str) -> bool {
    text.is_empty() || text.len() <= 63 && is_word(text, "-_.")
}

fn is_dns_subdomain(text: &str) -> bool {
    text.len() <= 253 && text == text.to_lowercase() && text.split('.').all(|it| is_word(it, "-"))
}

/// A word consists of letters and digits, and may have `punctuation` anywhere but at its ends.
fn is_word(text: &str, punctuation: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || punctuation.contains(c))
}

fn invalid(message: String) -> Refusal {
    Refusal(StatusCode::UNPROCESSABLE_ENTITY, message)
}
