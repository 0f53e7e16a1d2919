//! What the planner keeps of the cluster's objects. Each is made from k8s-openapi's type.

mod budget;
mod claim;
mod node;
mod pod;
mod reservation;
mod resources;
mod unstarted;
mod volume;

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};

pub use self::budget::Budget;
pub use self::claim::Claim;
pub(crate) use self::claim::{Allocation, Amounts, Demand, Need};
pub use self::node::Node;
pub(crate) use self::node::is_passing;
pub use self::pod::Pod;
pub(crate) use self::pod::{Stage, Unscheduled};
pub use self::reservation::Reservation;
pub(crate) use self::reservation::{KEY, Phase};
pub(crate) use self::resources::{CPU, MEMORY, PODS, Resources};
pub(crate) use self::unstarted::{PluginMark, Unstarted};
pub use self::volume::{Volume, VolumeClaim};

/// Since the Unix epoch.
fn unix_time(time: &Time) -> Duration {
    Duration::from_secs(time.0.as_second().try_into().unwrap_or(0))
}

/// The namespace and name of another object in the same namespace.
fn key_beside(metadata: &ObjectMeta, name: &str) -> String {
    [metadata.namespace.as_deref().unwrap_or_default(), name].join("/")
}
