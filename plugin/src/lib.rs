//! The kubelet device plugin.
//!
//! Data flows one way: devices from a `source` and the rules become a `plan`, the plan becomes one `offer` per
//! resource, and each offer is served on a socket of its own. A call from the kubelet reads
//! the current offer and nothing else.

mod cdi;
mod command;
mod detect;
mod device;
mod driver;
mod edits;
mod handover;
mod health;
mod host;
mod inventory;
mod kubelet;
mod node;
mod offer;
mod placement;
mod plan;
mod planner;
mod report;
mod source;
mod state;
mod sysfs;

pub use self::command::Command;
