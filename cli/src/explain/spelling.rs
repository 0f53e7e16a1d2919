//! Reads a pod that no API server has checked. A misspelt `resources` would otherwise be
//! explained as a pod that needs no change.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde::Deserialize as _;
use serde_json::Value;
use shardgate_core::keyword;
use shardgate_core::text::{FileError, quoted};
use shardgate_webhook::pod::Pod;

/// The keys on which admission depends.
const DECISIVE: &str = "add annotations capabilities containers env envFrom initContainers \
    lifecycle limits metadata mountPropagation name namespace nodeName nodeSelector overhead \
    postStart preStop prefix privileged requests resources runtimeClassName schedulerName seconds \
    securityContext sleep spec terminationGracePeriodSeconds value valueFrom volumeMounts";

pub(super) struct Fault {
    /// The keys that lead to it from the pod.
    keys: Vec<String>,
    cause: String,
}

impl Fault {
    pub(super) fn new(cause: impl Into<String>) -> Self {
        Self { keys: Vec::new(), cause: cause.into() }
    }

    /// Values keep no positions, so the keys are looked for one after another from line `start`.
    pub(super) fn locate(self, lines: &[&str], start: u64) -> FileError {
        let find = |from: usize, key: &String| {
            let spellings = [format!("{key}:"), format!("{key}\"")];
            let has_key = |line: &&str| {
                !line.trim_start().starts_with('#') && spellings.iter().any(|it| line.contains(it))
            };
            from + lines.iter().skip(from).position(has_key).unwrap_or(0)
        };
        let index = self.keys.iter().fold(start.saturating_sub(1) as usize, find);
        FileError::at(index as u64 + 1, self.cause)
    }
}

/// Adds to `unknown` the keys that may be of a later Kubernetes than ours.
pub(super) fn read(value: &Value, unknown: &mut Vec<Fault>) -> Result<Pod, Fault> {
    let mut ignored = Vec::new();
    let mut note = |path: serde_ignored::Path<'_>| ignored.push(path.to_string().replace(".?", ""));
    let checked = serde_ignored::Deserializer::new(value, &mut note);
    serde_path_to_error::deserialize::<_, PodTemplateSpec>(checked).map_err(|error| {
        let path = error.path().to_string();
        Fault { keys: keys(&path), cause: format!("{path}: {}", error.inner()) }
    })?;
    for path in ignored.iter().filter(|it| !matches!(it.as_str(), "apiVersion" | "kind" | "status"))
    {
        let keys = keys(path);
        let key = keys.last().map_or("", String::as_str);
        let cause = match keyword::misspelt(key, DECISIVE.split(' ')) {
            Some(known) if known == key => {
                format!("`{key}` does not belong here; check the indentation")
            }
            Some(known) => {
                format!("unknown key {}; did you mean `{known}`?", quoted(key))
            }
            None => {
                let cause = format!("unknown key {}; admission does not read it", quoted(key));
                unknown.push(Fault { keys, cause });
                continue;
            }
        };
        return Err(Fault { keys, cause });
    }
    Pod::deserialize(value).map_err(|error| Fault::new(format!("this is no pod: {error}")))
}

fn keys(path: &str) -> Vec<String> {
    let is_key = |part: &&str| !part.bytes().all(|b| b.is_ascii_digit());
    path.split(['.', '[', ']']).filter(is_key).map(str::to_owned).collect()
}
