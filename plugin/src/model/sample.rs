//! What a driver says of the use of one device. A figure that it does not give is `None`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct UsageSample {
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) busy_percent: Option<u32>,
    /// Absent unless the list is known to be whole.
    pub(crate) processes: Option<Vec<Process>>,
    /// Whether the driver says how busy each process is. If so, one without a figure was idle.
    pub(crate) times_processes: bool,
    /// For each [`DriverLimit`] on this device, by container ID: whether the driver has it, or why not.
    pub(crate) limits: BTreeMap<String, Result<(), String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Process {
    pub(crate) pid: u32,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) busy_percent: Option<u32>,
    /// The ID of the pod's container that it runs in.
    pub(crate) container: Option<String>,
}

/// The memory to which the driver should hold one container on one device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DriverLimit {
    /// The device's [`key`](super::Device::key).
    pub(crate) device: String,
    pub(crate) container: String,
    pub(crate) bytes: u64,
}

impl UsageSample {
    /// Some drivers give percentages far above 100 for a moment.
    pub(crate) fn of_device(memory_bytes: Option<u64>, busy_percent: Option<u32>) -> Self {
        let busy_percent = busy_percent.filter(|percent| *percent <= 100);
        Self { memory_bytes, busy_percent, ..Self::default() }
    }
}
