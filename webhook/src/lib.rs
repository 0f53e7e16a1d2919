//! The admission webhook: an HTTPS server around `shardgate-admission`, and the controllers that
//! keep what admission depends on.

mod caches;
mod config_review;
mod connection;
mod controllers;
mod departure_review;
mod envelope;
mod http;
mod metrics;
mod review;
mod serve;
mod state;
mod turns;

pub use self::envelope::Reply;
pub use self::review::{Phase, Reviewer};
pub use self::serve::{ServeArgs, Webhook, runtime};
