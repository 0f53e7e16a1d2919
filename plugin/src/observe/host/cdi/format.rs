//! The parts of a CDI spec that we read or write.

use serde::{Deserialize, Serialize};
use shardgate_core::yaml::or_default;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SpecDocument {
    #[serde(default)]
    pub(crate) cdi_version: String,
    pub(crate) kind: String,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) container_edits: ContainerEdits,
    pub(crate) devices: Vec<SpecEntry>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SpecEntry {
    pub(crate) name: String,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) container_edits: ContainerEdits,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ContainerEdits {
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub(crate) env: Vec<String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub(crate) device_nodes: Vec<DeviceNode>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub(crate) mounts: Vec<BindMount>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub(crate) hooks: Vec<SpecHook>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DeviceNode {
    pub(crate) path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) host_path: Option<String>,
    /// We write no numbers, so that the runtime looks them up: some change when a driver reloads.
    #[serde(skip_serializing)]
    pub(crate) major: Option<u32>,
    #[serde(skip_serializing)]
    pub(crate) minor: Option<u32>,
    pub(crate) permissions: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BindMount {
    pub(crate) host_path: String,
    pub(crate) container_path: String,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub(crate) file_system: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) options: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SpecHook {
    pub(crate) hook_name: String,
    pub(crate) path: String,
    #[serde(deserialize_with = "or_default")]
    pub(crate) args: Vec<String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub(crate) env: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) timeout: Option<u32>,
}

impl DeviceNode {
    pub(crate) fn source(&self) -> &str {
        self.host_path.as_deref().filter(|path| !path.is_empty()).unwrap_or(&self.path)
    }
}
