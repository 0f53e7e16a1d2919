//! Answers the kubelet from the latest plan.

pub(crate) mod device_plugin;
pub(crate) mod dra;
mod endpoint_state;
mod interlock;
pub mod invariants;
mod socket;
pub(crate) mod volcano;

pub(crate) use self::endpoint_state::{EndpointState, EndpointStates, MetricLabels};
pub(crate) use self::interlock::Interlock;
