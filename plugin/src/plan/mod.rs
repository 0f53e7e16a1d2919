//! Decides what the node serves. Nothing here does I/O or reads a clock.
//!
//! The rules give each device an `offer`, the `ledger` decides when that is listed, and the
//! `planner` works out how it is injected. The shards are then grouped into one [`ServedResource`] for
//! each name, from which `placement` and Allocate take their answers.

mod device;
mod dynamic;
mod holdings;
pub(crate) mod inject;
pub(crate) mod ledger;
mod mistakes;
mod node;
pub(crate) mod offer;
pub(crate) mod placement;
mod planner;
mod resource;
mod sizes;
#[cfg(test)]
mod tests;

pub(crate) use self::device::{PlannedDevice, PlannedShard};
pub(crate) use self::holdings::{Entitlement, Holding, User};
pub(crate) use self::node::{History, Plan, Proposal, plan};
pub(crate) use self::resource::{Member, ServedResource, list_entry, resources};
