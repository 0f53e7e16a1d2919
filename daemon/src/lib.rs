//! Provides what the webhook and the plugin both need in order to run as servers.

pub mod backoff;
pub mod client;
pub mod cluster;
pub mod config;
pub mod connections;
pub mod dra;
pub mod events;
pub mod eviction;
pub mod file;
pub mod last_error;
pub mod node;
pub mod objects;
pub mod ops;
pub mod pinned;
pub mod process;

/// The path that [`last_error`] had in 0.1.0.
pub mod complaint {
    pub use crate::last_error::LastError as Complaint;
}
