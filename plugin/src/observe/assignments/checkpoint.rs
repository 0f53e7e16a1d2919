//! The kubelet's record of which pod was given which IDs.
//!
//! Its format is private, but the public alternative is unsafe: a PodResources List during an
//! allocation can make the kubelet give one ID to two pods.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::Context as _;
use serde::Deserialize;
use shardgate_core::yaml::or_default;

use crate::model::Assignment;

const FILE: &str = "kubelet_internal_checkpoint";

#[derive(Default)]
pub(crate) struct Checkpoint {
    /// A pod may be long dead, because the kubelet forgets it only at a later allocation.
    pub(crate) assignments: Vec<Assignment>,
    /// The healthy IDs of each resource, from whichever plugin listed it last.
    pub(crate) registered: BTreeMap<String, Vec<String>>,
}

/// The resources that some plugin has listed to the kubelet; absent if there is no checkpoint.
pub(crate) fn known_resources(plugin_dir: &Path) -> anyhow::Result<Option<BTreeSet<String>>> {
    if !plugin_dir.join(FILE).exists() {
        return Ok(None);
    }
    Ok(Some(read(plugin_dir)?.registered.into_keys().collect()))
}

pub(crate) fn read(plugin_dir: &Path) -> anyhow::Result<Checkpoint> {
    let path = plugin_dir.join(FILE);
    let checkpoint: anyhow::Result<CheckpointFile> = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Checkpoint::default()),
        bytes => bytes.map_err(Into::into).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    let CheckpointData { entries, registered } =
        checkpoint.with_context(|| format!("cannot read {}", path.display()))?.data;
    let assignments = entries.iter().flat_map(
        |CheckpointEntry { pod, container, resource, ids_by_numa_node }| {
            let ids = ids_by_numa_node.values().flatten();
            ids.map(|id| Assignment {
                pod: pod.clone(),
                container: container.clone(),
                resource: resource.clone(),
                id: id.clone(),
            })
        },
    );
    let registered = registered.into_iter().map(|(name, ids)| (name, ids.unwrap_or_default()));
    Ok(Checkpoint { assignments: assignments.collect(), registered: registered.collect() })
}

#[derive(Deserialize)]
struct CheckpointFile {
    #[serde(rename = "Data")]
    data: CheckpointData,
}

#[derive(Deserialize)]
struct CheckpointData {
    /// Null when empty. A missing key would be a format that we do not know.
    #[serde(rename = "PodDeviceEntries", deserialize_with = "or_default")]
    entries: Vec<CheckpointEntry>,
    #[serde(rename = "RegisteredDevices", default, deserialize_with = "or_default")]
    registered: BTreeMap<String, Option<Vec<String>>>,
}

#[derive(Deserialize)]
struct CheckpointEntry {
    #[serde(rename = "PodUID")]
    pod: String,
    #[serde(rename = "ContainerName", default)]
    container: String,
    #[serde(rename = "ResourceName")]
    resource: String,
    #[serde(rename = "DeviceIDs")]
    ids_by_numa_node: BTreeMap<String, Vec<String>>,
}
