//! Finds the node's devices, judges their health, and samples their use.
//!
//! Devices come from an `inventory` file or from the vendors' drivers. A driver is called only in
//! a child process, the `probe`, so that its hangs and crashes harm no other vendor.

mod call;
mod cgroup;
mod driver;
mod health;
pub(crate) mod inventory;
mod known_devices;
pub(crate) mod probe;
mod sampler;
mod source;
mod supervisor;
pub(crate) mod sysfs;

pub(crate) use self::cgroup::{is_pod_running, sees_host_processes};
pub(crate) use self::driver::find_library;
pub(crate) use self::health::Health;
pub(crate) use self::sampler::Sampling;
pub(crate) use self::source::Source;
