//! What the webhook and the plugin both need in order to run as servers.

pub mod cluster;
pub mod complaint;
pub mod config;
pub mod connections;
pub mod file;
pub mod ops;
mod pinned;
pub mod process;
