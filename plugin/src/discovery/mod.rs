//! Finds the node's devices and judges their health.
//!
//! Devices come from an `inventory` file or from the vendors' drivers. A driver is called only in
//! a child process, the `probe`, so that its hangs and crashes harm no other vendor.

mod call;
mod driver;
mod health;
pub(crate) mod inventory;
mod known_devices;
pub(crate) mod probe;
mod source;
mod supervisor;
pub(crate) mod sysfs;

pub(crate) use self::driver::find_library;
pub(crate) use self::health::Health;
pub(crate) use self::source::Source;
