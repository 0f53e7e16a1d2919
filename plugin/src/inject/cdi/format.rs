//! The parts of a CDI spec that we read or write.

use serde::{Deserialize, Serialize};
use shardgate_core::yaml::or_default;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Document {
    #[serde(default)]
    pub(super) cdi_version: String,
    pub(super) kind: String,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) container_edits: ContainerEdits,
    pub(super) devices: Vec<Entry>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Entry {
    pub(super) name: String,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) container_edits: ContainerEdits,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ContainerEdits {
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub(super) env: Vec<String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub(super) device_nodes: Vec<DeviceNode>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub(super) mounts: Vec<BindMount>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub(super) hooks: Vec<Hook>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct DeviceNode {
    pub(super) path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) host_path: Option<String>,
    /// We write no numbers, so that the runtime looks them up: some change when a driver reloads.
    #[serde(skip_serializing)]
    pub(super) major: Option<u32>,
    #[serde(skip_serializing)]
    pub(super) minor: Option<u32>,
    pub(super) permissions: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct BindMount {
    pub(super) host_path: String,
    pub(super) container_path: String,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub(super) file_system: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) options: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Hook {
    pub(super) hook_name: String,
    pub(super) path: String,
    #[serde(deserialize_with = "or_default")]
    pub(super) args: Vec<String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub(super) env: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) timeout: Option<u32>,
}

impl DeviceNode {
    pub(super) fn source(&self) -> &str {
        self.host_path.as_deref().filter(|path| !path.is_empty()).unwrap_or(&self.path)
    }
}
