//! The few parts of a pod that admission reads.
//!
//! These types are never written back, so fields that they do not know are safe.

use std::collections::BTreeMap;

use json_patch::jsonptr::PointerBuf;
use serde::Deserialize;
use serde_json::Value;
use shardgate_core::quantity;
use shardgate_core::yaml::or_default;

#[derive(Debug, Deserialize)]
pub struct Pod {
    pub(crate) metadata: Option<Metadata>,
    pub(crate) spec: Spec,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Metadata {
    name: Option<String>,
    generate_name: Option<String>,
    pub(crate) annotations: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Spec {
    #[serde(default, deserialize_with = "or_default")]
    containers: Vec<Container>,
    #[serde(default, deserialize_with = "or_default")]
    init_containers: Vec<Container>,
    pub(crate) runtime_class_name: Option<String>,
    pub(crate) termination_grace_period_seconds: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Container {
    pub(crate) name: String,
    #[serde(deserialize_with = "or_default")]
    resources: Resources,
    #[serde(deserialize_with = "or_default")]
    security_context: SecurityContext,
    #[serde(deserialize_with = "or_default")]
    pub(crate) volume_mounts: Vec<VolumeMount>,
    #[serde(deserialize_with = "or_default")]
    lifecycle: Lifecycle,
    #[serde(deserialize_with = "or_default")]
    pub(crate) env: Vec<Variable>,
}

/// Its value may be a secret, and is never read.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Variable {
    pub(crate) name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct VolumeMount {
    pub(crate) name: String,
    pub(crate) mount_propagation: Option<String>,
}

/// Where a container stands in its pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    list: &'static str,
    index: usize,
}

impl Pod {
    /// For the log. A pod that a controller creates has only a prefix so far.
    pub fn name(&self) -> Option<&str> {
        let metadata = self.metadata.as_ref()?;
        metadata.name.as_deref().or(metadata.generate_name.as_deref())
    }

    pub(crate) fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.as_ref()?.annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// The containers, then the init containers, which include the sidecars.
    pub(crate) fn containers(&self) -> impl Iterator<Item = (Place, &Container)> {
        let Spec { containers, init_containers, .. } = &self.spec;
        [("containers", containers), ("initContainers", init_containers)].into_iter().flat_map(
            |(list, all)| {
                all.iter().enumerate().map(move |(index, it)| (Place { list, index }, it))
            },
        )
    }
}

impl Container {
    /// Each resource that is asked for, with its amount where that can be read.
    ///
    /// Validation comes after us, so an unreadable amount counts as a request.
    pub(crate) fn requests(&self) -> impl Iterator<Item = (&str, Option<f64>)> {
        let Resources { limits, requests } = &self.resources;
        let asked = |(_, value): &(&String, &Value)| amount(value) != Some(0.0);
        let unlimited = |(name, _): &(&String, &Value)| {
            limits.get(*name).is_none_or(|limit| amount(limit) == Some(0.0))
        };
        let all = limits.iter().chain(requests.iter().filter(unlimited));
        all.filter(asked).map(|(name, value)| (name.as_str(), amount(value)))
    }

    /// The amount of a resource that is named, be it zero or unreadable.
    pub(crate) fn amount(&self, resource: &str) -> Option<Option<f64>> {
        self.resource_maps().into_iter().find_map(|(_, map)| map.get(resource)).map(amount)
    }

    pub(crate) fn resource_maps(&self) -> [(&'static str, &BTreeMap<String, Value>); 2] {
        [("limits", &self.resources.limits), ("requests", &self.resources.requests)]
    }

    pub(crate) fn is_privileged(&self) -> bool {
        self.security_context.privileged == Some(true)
    }

    /// The hooks that sleep, each with its seconds.
    pub(crate) fn sleeps(&self) -> impl Iterator<Item = (&'static str, i64)> {
        let Lifecycle { pre_stop, post_start } = &self.lifecycle;
        [("preStop", pre_stop), ("postStart", post_start)]
            .into_iter()
            .filter_map(|(name, hook)| Some((name, hook.as_ref()?.sleep.as_ref()?.seconds)))
    }
}

impl Place {
    /// The pointer to a field of this container.
    pub(crate) fn field(self, path: &[&str]) -> PointerBuf {
        let index = self.index.to_string();
        PointerBuf::from_tokens(["spec", self.list, &index].iter().chain(path).copied())
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    #[serde(deserialize_with = "or_default")]
    limits: BTreeMap<String, Value>,
    #[serde(deserialize_with = "or_default")]
    requests: BTreeMap<String, Value>,
}

#[derive(Debug, Default, Deserialize)]
struct SecurityContext {
    privileged: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    pre_stop: Option<Hook>,
    post_start: Option<Hook>,
}

#[derive(Debug, Deserialize)]
struct Hook {
    sleep: Option<Sleep>,
}

#[derive(Debug, Deserialize)]
struct Sleep {
    #[serde(default)]
    seconds: i64,
}

/// The API server sends strings; manifests also hold numbers, and null for zero.
fn amount(quantity: &Value) -> Option<f64> {
    match quantity {
        Value::String(text) => quantity::parse(text.trim()),
        Value::Null => Some(0.0),
        other => other.as_f64(),
    }
}
