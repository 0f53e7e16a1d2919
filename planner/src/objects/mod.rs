//! What the planner keeps of the cluster's objects. Each is made from k8s-openapi's type.

mod claim;
mod node;
mod pod;
mod reservation;
mod resources;
mod volume;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

pub use self::claim::Claim;
pub(crate) use self::claim::{Amounts, Need};
pub use self::node::Node;
pub use self::pod::Pod;
pub(crate) use self::pod::Unscheduled;
pub use self::reservation::Reservation;
pub(crate) use self::reservation::{KEY, Phase};
pub(crate) use self::resources::{CPU, MEMORY, PODS, Resources};
pub use self::volume::{Volume, VolumeClaim};

/// An object's namespace and name.
pub fn key(metadata: &ObjectMeta) -> String {
    key_beside(metadata, metadata.name.as_deref().unwrap_or_default())
}

/// That of another object in the same namespace.
fn key_beside(metadata: &ObjectMeta, name: &str) -> String {
    format!("{}/{name}", metadata.namespace.as_deref().unwrap_or_default())
}
