//! The marks that Shardgate reads on a Node, or leaves there.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::keywords;
use crate::vendor::Vendor;

/// The annotation that lists the devices which are not to be offered.
pub const CORDON: &str = "shardgate.dev/cordon";
/// The annotation that says why each device was drained, as a JSON object by UUID.
pub const CORDON_REASONS: &str = "shardgate.dev/cordon-reasons";
/// The annotation that lists the IDs of the faults which an administrator has cleared.
pub const CLEARED_FAULTS: &str = "shardgate.dev/cleared-faults";
/// The taint that stands while the plugin withdraws IDs.
pub const TAINT: &str = "shardgate.dev/relayout";
/// The annotation that holds a node's [`InjectionReport`], as JSON.
pub const INJECTION: &str = "shardgate.dev/injection";
/// Before a device's name, this makes NVIDIA's runtime describe the device itself, whatever CDI
/// kind it takes plain names to be of.
pub const QUALIFIER: &str = "runtime.nvidia.com/gpu=";
/// The kubelet's usual root directory, and those of k0s and MicroK8s.
pub const KUBELET_ROOTS: [&str; 3] =
    ["/var/lib/kubelet", "/var/lib/k0s/kubelet", "/var/snap/microk8s/common/var/lib/kubelet"];
/// The directories in that root whose sockets a node agent mounts.
pub const KUBELET_SOCKET_DIRECTORIES: [&str; 2] = ["pod-resources", "device-plugins"];

/// What the plugin tells the webhook of its node's devices, and of how it injects them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InjectionReport {
    /// The resources that need the vendor's container runtime.
    pub by_runtime: BTreeSet<String>,
    /// Those of them whose devices only a variable names. The kubelet keeps one value of a
    /// variable, so a container with two such resources of a vendor gets the devices of one.
    pub by_variable: BTreeSet<String>,
    /// Those of them whose devices would be missing if the variable did not name them. The others
    /// also come as device nodes.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub by_variable_alone: BTreeSet<String>,
    /// Absent on a node without NVIDIA's devices.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nvidia_names: Option<NvidiaNames>,
    /// The most that one shard of each resource costs. A slice costs its memory, or its cores'
    /// share of the device's memory if that is more.
    pub shard_mib: BTreeMap<String, u64>,
    /// What the shards of each resource are, unless they are `dynamic` devices.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub shards: BTreeMap<String, BTreeSet<ShardDescription>>,
    /// The memory of each vendor's largest device.
    pub device_mib: BTreeMap<Vendor, u64>,
    /// The vendors that have `dynamic` devices, each with the sizes of those that can be sliced.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub dynamic_mib: BTreeMap<Vendor, BTreeSet<u64>>,
    /// The part of `dynamic_mib` that can be reserved now. Absent if that is all of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub published_mib: Option<BTreeMap<Vendor, BTreeSet<u64>>>,
    /// For each size, the most that a driver keeps for itself. No slice can have that part.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub reserved_mib: BTreeMap<Vendor, BTreeMap<u64, u64>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ShardDescription {
    /// That of its device.
    pub model: String,
    /// Absent for a replica, which has no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u64>,
}

keywords! {
    /// Which names NVIDIA's runtime takes in its variable: plain ones, or those with [`QUALIFIER`].
    pub enum NvidiaNames {
        Plain = "plain",
        Qualified = "qualified",
        Either = "either",
        /// It does not read the variable.
        None = "none",
    }
}

/// Whether it is one of the labels by which the plugin describes its node's devices.
pub fn is_device_label(key: &str) -> bool {
    let Some(name) = key.strip_prefix("shardgate.dev/") else { return false };
    let vendor = name.split_once('.').map(|(vendor, _)| vendor);
    name == "vendor" || Vendor::ALL.iter().any(|known| Some(known.as_str()) == vendor)
}

/// The entries of an annotation that holds a comma-separated list.
pub fn entries(annotation: &str) -> Vec<String> {
    annotation.split(',').map(str::trim).filter(|it| !it.is_empty()).map(str::to_owned).collect()
}

/// Whether `name`, as an administrator typed it, is the device with this index and UUID.
pub fn names_device(name: &str, index: u32, uuid: &str) -> bool {
    name == index.to_string() || is_same_uuid(name, uuid)
}

/// Whether two texts are one UUID, in any case and in any of the forms that we print.
pub fn is_same_uuid(typed: &str, uuid: &str) -> bool {
    compact_uuid(typed.trim()).eq_ignore_ascii_case(&compact_uuid(uuid))
}

/// A UUID without spaces. Ascend's has five words, so `E2 1C` becomes `000000E2-0000001C`.
pub fn compact_uuid(uuid: &str) -> String {
    if !uuid.contains(' ') {
        return uuid.to_owned();
    }
    Vec::from_iter(uuid.split_whitespace().map(|word| format!("{word:0>8}"))).join("-")
}
