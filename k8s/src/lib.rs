//! How the servers and the kubectl plugin talk to the API server.

pub mod api;
pub mod claims;
pub mod client;
pub mod dra;
pub mod events;
pub mod eviction;
pub mod node;
pub mod objects;
mod pinned;
pub mod retry;
pub mod watch;
