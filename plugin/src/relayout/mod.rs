//! Changing what a device offers while pods run on it, and others wait for it.
//!
//! The `ledger` decides what is listed, `holders` says which IDs are in use, and the `gate`
//! keeps the scheduler away while IDs are withdrawn.

mod checkpoint;
mod gate;
mod holders;
mod ledger;
mod names;
mod pods;
#[cfg(test)]
mod tests;

pub(crate) use self::gate::{Gate, Wish, reopen};
pub(crate) use self::holders::{Findings, Holders, Usage};
pub(crate) use self::ledger::{Ledger, Listed, Stage, World};
pub(crate) use self::pods::{awaits_devices, live as live_pods};
