//! The specs that we generate.
//!
//! Their kind is ours alone, since a runtime drops a device that two files both name.

use std::path::{Path, PathBuf};

use serde::Serialize;
use shardgate_core::vendor::Vendor;

use crate::device::Device;
use crate::edits::{Edits, Kit};

/// The lowest that allows `hostPath` and names like `0`. Every CDI runtime loads it.
const VERSION: &str = "0.5.0";

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Spec {
    cdi_version: &'static str,
    kind: String,
    container_edits: ContainerEdits,
    devices: Vec<Entry>,
}

/// What our spec calls `device`.
pub(crate) fn qualified_name(device: &Device) -> String {
    format!("{}={}", kind(device.vendor), device.name())
}

impl Spec {
    /// The spec for devices of one vendor. A spec without devices would be invalid.
    pub(crate) fn new(kits: &[(&Device, &Kit)]) -> Option<Self> {
        let (first, Kit { common, .. }) = kits.first()?;
        let mut all = Edits::default();
        let mut devices: Vec<Entry> = Vec::new();
        let mut add = |name: String, edits: &Edits| {
            if devices.iter().all(|entry| entry.name != name) {
                devices.push(Entry { name, container_edits: edits.into() });
            }
        };
        // The names that we hand out come first, so that an alias can never displace one.
        for (device, kit) in kits {
            add(device.name(), &kit.own);
            all.merge(&kit.own);
        }
        for (device, kit) in kits {
            add(device.index.to_string(), &kit.own);
        }
        add("all".to_owned(), &all);
        let kind = kind(first.vendor);
        Some(Self { cdi_version: VERSION, kind, container_edits: common.into(), devices })
    }

    pub(crate) fn path_in(&self, directory: &Path) -> PathBuf {
        directory.join(format!("{}.json", self.kind.replace('/', "-")))
    }
}

fn kind(vendor: Vendor) -> String {
    format!("shardgate.dev/{vendor}")
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    name: String,
    container_edits: ContainerEdits,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct ContainerEdits {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    env: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    device_nodes: Vec<DeviceNode>,
}

/// Without numbers, which the runtime looks up: some majors change when a driver reloads.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    host_path: Option<String>,
    permissions: &'static str,
}

impl From<&Edits> for ContainerEdits {
    fn from(edits: &Edits) -> Self {
        let node = |(path, host): (&String, &String)| DeviceNode {
            path: path.clone(),
            host_path: (host != path).then(|| host.clone()),
            permissions: "rw",
        };
        Self {
            env: edits.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            device_nodes: edits.nodes.iter().map(node).collect(),
        }
    }
}
