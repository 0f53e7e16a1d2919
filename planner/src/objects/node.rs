//! A Node, with the `dynamic` devices that its plugin reports.

use internment::ArcIntern;
use k8s_openapi::api::core::v1::{self as api, Taint};
use shardgate_core::hold::{HOLDS, NodeHolds};
use shardgate_core::node::{INJECTION, TAINT};
use shardgate_core::reservation::{DeviceState, DynamicDevice, reported_devices};
use shardgate_core::resource::is_extended;
use shardgate_core::text::Interned;
use shardgate_core::vendor::Vendor;

use super::Resources;
use crate::constraints::Constraints;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: Interned,
    /// In the order of their keys. A node shares them with its [vacant](Self::vacant) copy.
    labels: ArcIntern<Vec<(Interned, Interned)>>,
    pub(crate) taints: Vec<Taint>,
    pub(crate) allocatable: Resources,
    /// The shards that it lists beyond those.
    pub(crate) unhealthy: Resources,
    /// In the order in which the scheduler tries them: the small ones first.
    pub(crate) devices: Vec<DynamicDevice>,
    pub holds: Option<NodeHolds>,
    /// The annotation [`INJECTION`]. It stays unparsed, because nodes that are alike share the text.
    pub(crate) injection: Option<Interned>,
}

impl Node {
    /// Whether a pod's selector and affinity allow this node, whatever its taints.
    pub fn is_selected_by(&self, spec: &api::PodSpec) -> bool {
        Constraints::of(spec).select(self)
    }

    /// The node without what passes: its holders, its holds and its taints for maintenance. It then
    /// seldom changes.
    pub fn vacant(mut self) -> Self {
        self.holds = None;
        self.taints.retain(|taint| !is_passing(taint));
        for device in &mut self.devices {
            device.state = DeviceState::Free;
            device.reservation = None;
            device.holder = None;
            device.confirmed_holds = None;
            device.idle_seconds.clear();
        }
        self
    }

    pub fn has_dynamic_devices(&self) -> bool {
        !self.devices.is_empty()
    }

    pub fn has_extended_resources(&self) -> bool {
        let mut listed = self.allocatable.iter().chain(self.unhealthy.iter());
        self.has_dynamic_devices() || listed.any(|(name, _)| is_extended(name))
    }

    /// Each accelerator resource, with the number of its shards that are no `dynamic` device.
    pub fn other_shards(&self) -> impl Iterator<Item = (&str, Vendor, u64)> {
        let only_unhealthy = self.unhealthy.iter().filter(|it| self.allocatable.get(it.0) == 0);
        self.allocatable.iter().chain(only_unhealthy).filter_map(|(name, _)| {
            let listed = self.devices.iter().filter(|device| !device.is_unlisted);
            let dynamic = listed.filter(|device| *device.resource == name).count();
            let count = self.allocatable.get(name) + self.unhealthy.get(name) - dynamic as i64;
            Some((name, Vendor::of_resource(name)?, u64::try_from(count).ok().filter(|n| *n > 0)?))
        })
    }

    /// Whether it has some of a resource, healthy or not.
    pub(crate) fn lists(&self, name: &str) -> bool {
        self.allocatable.get(name) > 0
            || self.unhealthy.get(name) > 0
            || self.devices.iter().any(|device| *device.resource == name)
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.unhealthy.iter().next().is_none() && self.devices.iter().all(|it| it.is_usable)
    }

    pub(crate) fn label(&self, key: &str) -> Option<&String> {
        let position = self.labels.binary_search_by(|(other, _)| other.as_str().cmp(key)).ok()?;
        Some(&self.labels[position].1)
    }
}

impl From<api::Node> for Node {
    fn from(api::Node { metadata, spec, status }: api::Node) -> Self {
        let annotation = |key| metadata.annotations.as_ref()?.get(key);
        let holds = annotation(HOLDS).map(|text| serde_json::from_str(text).unwrap_or_default());
        let injection = annotation(INJECTION).map(Interned::from_ref);
        let mut devices = reported_devices(metadata.annotations.as_ref());
        devices.sort_by_key(|device| (device.memory_mib, device.index));
        devices.shrink_to_fit();
        let labels = metadata.labels.unwrap_or_default().into_iter();

        let spec = spec.unwrap_or_default();
        let mut taints = spec.taints.unwrap_or_default();
        // The scheduler honours a cordon before a controller has turned it into this taint.
        if spec.unschedulable == Some(true) {
            let key = "node.kubernetes.io/unschedulable".to_owned();
            taints.push(Taint { key, effect: "NoSchedule".into(), ..Taint::default() });
        }
        let status = status.unwrap_or_default();
        let allocatable = Resources::of(status.allocatable.as_ref());
        let mut unhealthy = Resources::default();
        for (name, listed) in Resources::of(status.capacity.as_ref()).iter() {
            if is_extended(name) {
                unhealthy.set(name, listed.saturating_sub(allocatable.get(name)).max(0));
            }
        }
        Self {
            name: metadata.name.unwrap_or_default().into(),
            labels: ArcIntern::new(labels.map(|(key, value)| (key.into(), value.into())).collect()),
            taints,
            allocatable,
            unhealthy,
            devices,
            holds,
            injection,
        }
    }
}

/// Whether a taint stands for a fault or for maintenance, and not for whom the node is meant.
pub(crate) fn is_passing(taint: &Taint) -> bool {
    taint.effect != "PreferNoSchedule"
        && (taint.key == TAINT || taint.key.starts_with("node.kubernetes.io/"))
}
