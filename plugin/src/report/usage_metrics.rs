//! The metrics of what devices and containers use. A figure that is unknown has no series.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use shardgate_core::status::{ContainerUsage, DeviceStatus};
use shardgate_daemon::ops::metric;

use crate::serve::MetricLabels;

type FloatGauges = Family<MetricLabels, Gauge<f64, AtomicU64>>;
/// A metric's name, its help, and its value.
type Figure<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const OF_DEVICE: [Figure<DeviceStatus>; 6] = [
    ("device_memory_total_bytes", "The memory of a device", |it| {
        Some(it.memory_mib? as f64 * 1_048_576.0)
    }),
    ("device_memory_reserved_bytes", "The memory that a device's holders have together", |it| {
        Some(it.memory_reserved_mib? as f64 * 1_048_576.0)
    }),
    ("device_cores_reserved_ratio", "The part of its compute that they have", |it| {
        it.cores_reserved
    }),
    ("device_memory_used_bytes", "The memory in use on a device", |it| {
        Some(it.usage.as_ref()?.memory_used_bytes? as f64)
    }),
    ("device_memory_unattributed_bytes", "The memory in use that is no known container's", |it| {
        Some(it.usage.as_ref()?.unattributed_bytes? as f64)
    }),
    ("device_utilization_ratio", "The part of the time that a device is busy", |it| {
        it.usage.as_ref()?.utilization
    }),
];
const OF_CONTAINER: [Figure<ContainerUsage>; 6] = [
    ("container_memory_used_bytes", "The memory that a container uses", |it| {
        Some(it.memory_used_bytes? as f64)
    }),
    ("container_memory_limit_bytes", "The memory that a container has asked for", |it| {
        Some(it.memory_limit_bytes? as f64)
    }),
    (
        "container_utilization_ratio",
        "The part of the time that a container keeps a device busy",
        |it| it.utilization,
    ),
    ("container_device_fraction", "The part of a device that a container holds", |it| it.fraction),
    ("container_idle_seconds", "For how long a container has left a device idle", |it| {
        Some(it.idle_seconds? as f64)
    }),
    ("container_overrun", "Whether a slice keeps using more memory than it asked for", |it| {
        it.overrun.map(f64::from)
    }),
];

pub(super) struct UsageMetrics {
    of_device: [FloatGauges; OF_DEVICE.len()],
    of_container: [FloatGauges; OF_CONTAINER.len()],
}

impl UsageMetrics {
    pub(super) fn register(registry: &mut Registry, of_pods: &mut Registry) -> Self {
        Self {
            of_device: OF_DEVICE.map(|(name, help, _)| metric(registry, name, help)),
            of_container: OF_CONTAINER.map(|(name, help, _)| metric(of_pods, name, help)),
        }
    }

    pub(super) fn clear(&self) {
        self.of_device.iter().chain(&self.of_container).for_each(Family::clear);
    }

    pub(super) fn show(&self, labels: &MetricLabels, device: &DeviceStatus) {
        show(&self.of_device, &OF_DEVICE, labels, device);
        for row in device.usage.iter().flat_map(|usage| &usage.containers) {
            let own =
                [("namespace", &row.namespace), ("pod", &row.pod), ("container", &row.container)];
            let labels = [&labels[..], &own.map(|(key, value)| (key, value.clone()))].concat();
            show(&self.of_container, &OF_CONTAINER, &labels, row);
        }
    }
}

fn show<T>(families: &[FloatGauges], figures: &[Figure<T>], labels: &MetricLabels, subject: &T) {
    for (family, (.., figure)) in families.iter().zip(figures) {
        if let Some(value) = figure(subject) {
            family.get_or_create(labels).set(value);
        }
    }
}
