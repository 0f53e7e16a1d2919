//! The vocabulary that the webhook and the plugin share.
//!
//! Nothing here does I/O or knows of Kubernetes clients or gRPC.

pub mod config;
pub mod dra;
pub mod footprint;
pub mod hami;
pub mod hold;
pub mod keyword;
pub mod node;
pub mod outline;
pub mod pod;
pub mod problem;
pub mod quantity;
pub mod reservation;
pub mod resource;
pub mod shard;
pub mod status;
pub mod text;
pub mod vendor;
pub mod view;
pub mod yaml;
