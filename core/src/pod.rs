//! The marks that Shardgate leaves on a pod, for its author to read.
//!
//! An author can forge any of them, so none may excuse a pod from a guard.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::problem::Problem;

/// The annotation that lists the webhook's changes, as JSON.
pub const CHANGES: &str = "shardgate.dev/changes";
/// The annotation that has the webhook's warnings, one to a line, as `kubectl describe` shows them.
pub const WARNINGS: &str = "shardgate.dev/warnings";
/// The annotation that says why no node could take the pod when it was created.
pub const SHORTAGE: &str = "shardgate.dev/shortage";
/// The annotation that lists the pod's devices, as JSON.
pub const DEVICES: &str = "shardgate.dev/held-devices";
/// The annotation that the plugin changes to make the kubelet prepare the pod's claims again.
pub const PREPARE_AGAIN: &str = "shardgate.dev/prepare-again";
/// The kubelet's annotation on the mirror of a static pod, with the UID by which it knows that pod.
pub const MIRROR: &str = "kubernetes.io/config.mirror";
/// GPUStack's annotation, by which an author picks the devices of any vendor.
pub const GPUSTACK_DEVICES: &str = "gpustack.ai/devices";

/// The reasons of the Events by which the planner tells a waiting pod what it does. Each message is a
/// cause and a remedy.
pub const PLACING: &str = "Placing";
pub const EVICTING: &str = "MakingRoom";
pub const WAITING_FOR_TURN: &str = "WaitingForTurn";
pub const NOT_EVICTING: &str = "NotPreempting";
pub const STUCK: &str = "Stuck";
pub const PLANNER_REASONS: [&str; 5] = [PLACING, EVICTING, WAITING_FOR_TURN, NOT_EVICTING, STUCK];
/// The reasons of those by which it says why a pod fits no node: for other pods, or even without them.
pub const NO_ROOM: &str = "NoRoom";
pub const CANNOT_FIT: &str = "CannotFit";

/// An entry of [`CHANGES`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListedChange {
    pub path: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HeldDevice {
    pub resource: String,
    /// Such as `nvidia/0`.
    pub device: String,
    pub uuid: String,
    pub model: String,
    /// The size of a slice of a `dynamic` device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u64>,
    /// Present while the device has a fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
}

impl HeldDevice {
    /// What its fault means for the pod that holds it.
    pub fn problem(&self) -> Option<Problem<()>> {
        let cause = format!("its device {} is unhealthy: {}", self.device, self.fault.as_ref()?);
        Some(Problem::new((), cause, "delete the pod, so that its successor gets a healthy device"))
    }
}

/// Such as `3000 MiB of nvidia/0`.
impl fmt::Display for HeldDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.memory_mib.map_or(Ok(()), |mib| write!(f, "{mib} MiB of "))?;
        f.write_str(&self.device)
    }
}
