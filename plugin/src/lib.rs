//! The kubelet device plugin.
//!
//! Data flows one way, driven by the `steward`. Devices from a `source` and the rules give each
//! a `layout`; `relayout` decides which shares may be listed now; the `planner` makes a `card`
//! of each device; and the cards become one `offer` per resource, served on a socket of its own.
//! A call from the kubelet reads the current offer and nothing else.

mod announce;
mod artefacts;
mod card;
mod cdi;
mod command;
mod detect;
mod device;
mod driver;
mod edits;
mod enforcer;
mod health;
mod host;
mod inject;
#[doc(hidden)]
pub mod invariants;
mod inventory;
mod kubelet;
mod layout;
mod node;
mod offer;
mod placement;
mod planner;
mod relayout;
mod report;
mod scheduled;
mod source;
mod state;
mod steward;
mod sysfs;

pub use self::command::Command;
