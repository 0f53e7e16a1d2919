//! The mutating admission webhook.
//!
//! [`mutation::mutate`] makes every decision and does no I/O. The rest carries a pod to
//! it and a patch back.

pub mod cluster;
mod intake;
mod limit_ranges;
mod metrics;
pub mod mutation;
pub mod pod;
pub mod review;
mod serve;
mod server;
mod state;

pub use self::serve::{ServeArgs, serve};
