//! The node half of Shardgate: it finds a node's devices and serves them to the kubelet.
//!
//! The `reconciler` repeats one pass: `observe` the node, `plan` what to serve, `apply` and `serve`
//! that plan, and `report` it. A call from the kubelet reads the latest plan and nothing else.
//!
//! A module may use only those that come after it in this order: `command`, `reconciler`,
//! `report`, `serve`, `apply`, `plan`, `observe`, `store`, `model`.

mod apply;
mod command;
mod model;
mod observe;
mod plan;
mod reconciler;
mod report;
mod serve;
mod store;

pub use self::command::Command;
#[doc(hidden)]
pub use self::serve::invariants;
