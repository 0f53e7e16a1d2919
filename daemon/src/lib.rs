//! What the webhook and the plugin both need in order to run as servers.

pub mod client;
pub mod cluster;
pub mod complaint;
pub mod config;
pub mod connections;
pub mod file;
pub mod node;
pub mod objects;
pub mod ops;
pub mod pinned;
pub mod process;
