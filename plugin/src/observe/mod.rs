//! Reads the node: its devices, its files, the kubelet's checkpoint and the API server.

pub(crate) mod assignments;
pub(crate) mod cluster;
pub(crate) mod discovery;
pub(crate) mod host;
mod observed;
mod observer;

pub(crate) use self::observed::{DraFacts, Observed, PublishedDevices};
pub(crate) use self::observer::Observer;
