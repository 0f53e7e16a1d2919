//! This Node and its pods, as the API server knows them. The plugin also works without them.

mod holds;
mod node;
mod pod_cache;
pub(crate) mod pods;
mod reservations;

pub(crate) use self::holds::HoldWatch;
pub(crate) use self::node::NodeAccess;
#[cfg(test)]
pub(crate) use self::pod_cache::Arrival;
pub(crate) use self::pod_cache::{LiveContainer, LivePod, digest, find_pod};
pub(crate) use self::reservations::ReservationWatch;
