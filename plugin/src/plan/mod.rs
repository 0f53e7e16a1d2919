//! Decides what the node serves. Nothing here does I/O or reads a clock.
//!
//! [`plan`] turns devices, configuration and assignments into planned devices. Those are grouped
//! into one [`Resource`] for each name, from which `placement` and Allocate take their answers.

mod device;
pub(crate) mod inject;
pub(crate) mod ledger;
mod mistakes;
mod node;
pub(crate) mod offer;
pub(crate) mod placement;
mod resource;
mod shards;
#[cfg(test)]
mod tests;

pub(crate) use self::device::{ListedShard, PlannedDevice};
pub(crate) use self::node::{History, NodeState, Plan, plan};
pub(crate) use self::resource::{Member, Resource, list_entry, resources};
