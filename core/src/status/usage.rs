//! What a device and its containers use. A figure that is unknown is absent, and never 0.

use serde::{Deserialize, Serialize};

use crate::keywords;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceUsage {
    pub memory_used_bytes: Option<u64>,
    /// The part of that which belongs to none of `containers`.
    pub unattributed_bytes: Option<u64>,
    /// The part of the time that it is busy, from 0 to 1.
    pub utilization: Option<f64>,
    pub containers: Vec<ContainerUsage>,
}

/// One container on one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerUsage {
    /// The pod's.
    pub uid: String,
    pub namespace: String,
    pub pod: String,
    pub container: String,
    /// Its shards or claims. Empty if it uses the device without holding any.
    pub ids: Vec<String>,
    pub memory_limit_bytes: Option<u64>,
    /// The part of the device that it holds, from 0 to 1.
    pub fraction: Option<f64>,
    pub memory_used_bytes: Option<u64>,
    pub utilization: Option<f64>,
    /// For how long every sample has found it idle.
    pub idle_seconds: Option<u64>,
    /// For a slice: whether it keeps using more memory than its limit.
    pub overrun: Option<bool>,
    /// Present for a slice.
    pub enforcer: Option<EnforcedBy>,
    /// Why the driver does not hold the slice to its limit, though it should.
    pub limit_error: Option<String>,
}

keywords! {
    /// Who holds a slice to its memory.
    pub enum EnforcedBy {
        Driver = "driver",
        Library = "library",
        Nobody = "nobody",
    }
}
