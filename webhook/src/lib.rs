//! The mutating admission webhook.
//!
//! A review passes from `server` through [`review`] to [`mutation::mutate`], which makes every
//! decision and does no I/O. Its steps build on `admission`, [`pod`] and [`cluster`].

mod admission;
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
