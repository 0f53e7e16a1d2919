//! A reservation that exists.

use k8s_openapi::api::core::v1::Pod;
use shardgate_core::reservation::{RELEASED, WANTED_DEVICE, is_reservation};
use shardgate_core::text::Interned;
use shardgate_core::vendor::Vendor;

use super::{CPU, MEMORY, Resources};
use crate::request::OWN_MEMORY;

/// The annotation that says what a reservation was made for. Two with one key are alike.
pub(crate) const KEY: &str = "shardgate.dev/reservation-key";

#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    pub name: Interned,
    /// Its `resourceVersion`. An action must fail if it has changed since.
    pub version: String,
    pub node: Option<Interned>,
    /// Present while it is Pending.
    pub(crate) key: Option<Box<str>>,
    pub(crate) resource: Interned,
    pub(crate) wanted: Option<Interned>,
    /// Whether it still requests a waiting pod's processors or memory.
    pub(crate) is_carrying: bool,
    /// Whether its status shows the requests that the kubelet counts for it.
    pub(crate) reports_requests: bool,
    pub(crate) phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Phase {
    Live,
    Released,
    /// Someone else has deleted it, and it is in its grace period.
    Ending,
    /// The kubelet has refused or evicted it.
    Failed,
}

impl Reservation {
    /// Returns `None` for any other pod.
    pub fn of(Pod { metadata, spec, status }: Pod) -> Option<Self> {
        let spec = spec.filter(|spec| is_reservation(spec.priority_class_name.as_deref()))?;
        let mut annotations = metadata.annotations.unwrap_or_default();
        let requests = Resources::of_pod(&spec);
        let resource = requests.iter().find(|(name, _)| Vendor::of_resource(name).is_some());
        let status = status.unwrap_or_default();
        let container = status.container_statuses.iter().flatten().next();
        let phase = match status.phase.as_deref() {
            Some("Failed" | "Succeeded") => Phase::Failed,
            _ if metadata.deletion_timestamp.is_some() => Phase::Ending,
            _ if annotations.contains_key(RELEASED) => Phase::Released,
            _ => Phase::Live,
        };
        let own = spec.containers.first().and_then(|it| it.resources.as_ref()?.requests.as_ref());
        let own = Resources::of(own);
        let key = annotations.remove(KEY).unwrap_or_default();
        Some(Self {
            name: metadata.name?.into(),
            version: metadata.resource_version.unwrap_or_default(),
            key: spec.node_name.is_none().then_some(key.into()),
            node: spec.node_name.map(Interned::new),
            resource: Interned::from_ref(resource.map_or("", |(name, _)| name)),
            wanted: annotations.remove(WANTED_DEVICE).map(Interned::new),
            is_carrying: own.get(CPU) > 0 || own.get(MEMORY) > OWN_MEMORY,
            reports_requests: container.is_some_and(|it| it.resources.is_some()),
            phase,
        })
    }
}
