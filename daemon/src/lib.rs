//! Provides what the webhook and the plugin both need in order to run as servers.

pub mod config;
pub mod connections;
pub mod file;
pub mod ops;
pub mod process;
