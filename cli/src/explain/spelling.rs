//! Reads a pod that no API server has checked. A misspelt `resources` would otherwise be
//! explained as a pod that needs no change.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde::Deserialize as _;
use serde_json::Value;
use shardgate_admission::pod::ReviewedPod;
use shardgate_core::keyword;
use shardgate_core::text::quoted;

use super::place::Fault;

/// The keys on which admission depends.
const DECISIVE: &str = "add annotations capabilities claims containers env envFrom hostPath initContainers \
    lifecycle limits metadata mountPath mountPropagation name namespace nodeName nodeSelector overhead \
    postStart preStop prefix privileged requests resourceClaims resourceClaimTemplateName resources \
    runtimeClassName schedulerName seconds securityContext sleep spec terminationGracePeriodSeconds value valueFrom volumeMounts volumes";

/// Fails on a misspelt key that admission depends on. Other unknown keys may belong to a later
/// Kubernetes, so they are only added to `unknown`.
pub(super) fn read(value: &Value, unknown: &mut Vec<Fault>) -> Result<ReviewedPod, Fault> {
    let mut ignored = Vec::new();
    let mut note = |path: serde_ignored::Path<'_>| ignored.push(path.to_string().replace(".?", ""));
    let checked = serde_ignored::Deserializer::new(value, &mut note);
    serde_path_to_error::deserialize::<_, PodTemplateSpec>(checked).map_err(|error| {
        let path = error.path().to_string();
        Fault::new(format!("{path}: {}", error.inner())).under(&pointer(&path))
    })?;
    for path in ignored.iter().filter(|it| !matches!(it.as_str(), "apiVersion" | "kind" | "status"))
    {
        let key = path.rsplit('.').next().unwrap_or_default();
        let cause = match keyword::misspelt(key, DECISIVE.split(' ')) {
            Some(known) if known == key => {
                format!("`{key}` does not belong here; check the indentation")
            }
            Some(known) => format!("unknown key {}; did you mean `{known}`?", quoted(key)),
            None => {
                let cause = format!("unknown key {}; admission does not read it", quoted(key));
                unknown.push(Fault::new(cause).under(&pointer(path)));
                continue;
            }
        };
        return Err(Fault::new(cause).under(&pointer(path)));
    }
    ReviewedPod::deserialize(value).map_err(|error| Fault::new(format!("this is no pod: {error}")))
}

/// `spec.containers[0].env` becomes `/spec/containers/0/env`.
fn pointer(path: &str) -> String {
    path.split(['.', '[', ']']).filter(|it| !it.is_empty()).flat_map(|it| ["/", it]).collect()
}
