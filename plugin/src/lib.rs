//! The node half of Shardgate: it finds a node's devices and serves them to the kubelet.
//!
//! The `reconciler` repeats one pass: observe the node, `plan` what to serve, store it, serve
//! it, and report it. A call from the kubelet reads the latest plan and nothing else.
//!
//! A module may use only those that come after it in this order, which a test checks: `command`,
//! `reconciler`, `device_plugin`, `dra`, `usage`, `status`, `plan`, `relayout`, `inject`,
//! `layout`, `discovery`, `cluster`, `store`, `host`, `model`.

mod cluster;
mod command;
mod device_plugin;
mod discovery;
mod dra;
mod host;
mod inject;
mod layout;
mod model;
mod plan;
mod reconciler;
mod relayout;
mod status;
mod store;
mod usage;

pub use self::command::Command;
#[doc(hidden)]
pub use self::device_plugin::invariants;
