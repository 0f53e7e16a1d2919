//! The kubelet device plugin.
//!
//! Data flows one way: devices and rules become a `plan`, the plan becomes one `offer` per
//! resource, and each offer is served on a socket of its own. A call from the kubelet reads
//! the current offer and nothing else.

mod cdi;
mod command;
mod device;
mod edits;
mod handover;
mod host;
mod inventory;
mod kubelet;
mod node;
mod offer;
mod placement;
mod plan;
mod planner;
mod report;
mod state;

pub use self::command::Command;
