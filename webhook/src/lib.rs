//! The admission webhook.
//!
//! A review passes from `http` through [`review`] to [`mutation::mutate`], which makes every
//! decision and does no I/O. Its steps build on `admission`, [`pod`] and [`cluster`].

mod admission;
mod claim_review;
pub mod cluster;
mod config_review;
mod controllers;
mod envelope;
mod http;
mod limit_ranges;
mod metrics;
pub mod mutation;
pub mod pod;
pub mod review;
pub mod seen_vendors;
mod serve;
mod state;

pub use self::serve::{ServeArgs, Webhook, runtime};
