//! Answers the kubelet from the latest plan.

pub(crate) mod device_plugin;
pub(crate) mod dra;
pub mod invariants;
pub(crate) mod volcano;
