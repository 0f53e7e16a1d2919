//! The plugin's metrics. Gauges are filled in when they are asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use shardgate_core::status::{self, DeviceUsage, Holder};
use shardgate_daemon::config::ConfigMetrics;
use shardgate_daemon::ops::metric;

use super::status::PassStatus;
use super::usage_metrics::UsageMetrics;
use crate::plan::PlannedDevice;
use crate::serve::{EndpointState, EndpointStates, MetricLabels};

type Gauges = Family<MetricLabels, Gauge>;

pub(super) struct PluginMetrics {
    pub(super) registry: Registry,
    /// The metrics that name pods, which not every scraper may read.
    pub(super) of_pods: Registry,
    config: ConfigMetrics,
    usage: UsageMetrics,
    healthy: Gauges,
    reasons: Gauges,
    offered: Gauges,
    reserved: Gauges,
    retiring: Gauges,
    shards: Gauges,
    held: Gauges,
    holders: Gauges,
    registered: Gauges,
}

impl PluginMetrics {
    pub(super) fn new(endpoints: &EndpointStates) -> Self {
        let mut registry = Registry::with_prefix("shardgate_plugin");
        let mut of_pods = Registry::with_prefix("shardgate_plugin");
        for (name, help, counters) in [
            ("registrations", "Registrations with the kubelet", &endpoints.registrations),
            ("allocations", "Containers answered, by outcome", &endpoints.allocations),
            ("refusals", "Containers refused, by the code of the reason", &endpoints.refusals),
        ] {
            registry.register(name, help, counters.clone());
        }
        let config = ConfigMetrics::register(&mut registry);
        let usage = UsageMetrics::register(&mut registry, &mut of_pods);
        let mut gauges = |name, help| metric(&mut registry, name, help);
        Self {
            healthy: gauges("device_healthy", "Whether a device is free of faults"),
            reasons: gauges("device_reason", "Why a device is unhealthy or withheld, by code"),
            offered: gauges("device_offered", "Whether new pods can have a device"),
            reserved: gauges("device_reserved", "Whether a dynamic device is kept for slices"),
            retiring: gauges("retiring_ids", "IDs of an earlier layout that are still listed"),
            shards: gauges("shards", "IDs that a device lists"),
            held: gauges("shards_held", "IDs of a device that live pods hold"),
            holders: metric(&mut of_pods, "pod_shards", "IDs that a pod holds"),
            registered: gauges("registered", "Whether the kubelet follows a resource"),
            config,
            usage,
            registry,
            of_pods,
        }
    }

    pub(super) fn refresh(
        &self,
        node: &PassStatus,
        usage: Option<&BTreeMap<String, DeviceUsage>>,
        endpoints: &[Arc<EndpointState>],
    ) {
        self.config.refresh(node.config_error.is_none(), node.reloads);
        let of_devices = [&self.healthy, &self.reasons, &self.offered, &self.reserved];
        let of_ids = [&self.retiring, &self.shards, &self.held, &self.holders, &self.registered];
        of_devices.into_iter().chain(of_ids).for_each(Family::clear);
        self.usage.clear();
        for planned in &node.plan.devices {
            self.show_device(planned, &node.describe(planned, usage));
        }
        node.holders.unplaced().iter().for_each(|holder| self.show_holder(&[], holder));
        for endpoint in endpoints {
            let is_registered = endpoint.is_registered();
            self.registered.get_or_create(&endpoint.labels(None)).set(is_registered.into());
        }
    }

    fn show_device(&self, planned: &PlannedDevice, device: &status::DeviceStatus) {
        let status::DeviceStatus { vendor, index, fault, holders, .. } = device;
        let labels = vec![
            ("vendor", vendor.clone()),
            ("index", index.to_string()),
            ("device", device.device.clone()),
        ];
        let with = |key, value: &str| [&labels[..], &[(key, value.to_owned())]].concat();
        self.usage.show(&labels, device);
        self.retiring.get_or_create(&labels).set(device.retiring as i64);
        self.offered.get_or_create(&labels).set(device.is_offered().into());
        self.reserved.get_or_create(&labels).set(device.reserved.into());
        let reason = with("reason", fault.as_deref().unwrap_or_default());
        self.healthy.get_or_create(&reason).set(device.healthy.into());
        let of_claims = planned.claim_problem().map(|problem| problem.code.to_string());
        for code in device.fault_code.iter().chain(&device.withheld_code).chain(&of_claims) {
            self.reasons.get_or_create(&with("code", code)).set(1);
        }

        for (resource, room) in planned.room() {
            let held = holders.iter().filter(|it| it.resource == resource).flat_map(|it| &it.ids);
            let labels = with("resource", resource);
            self.shards.get_or_create(&labels).set((room.active + room.retiring) as i64);
            self.held.get_or_create(&labels).set(BTreeSet::from_iter(held).len() as i64);
        }
        holders.iter().for_each(|holder| self.show_holder(&labels, holder));
    }

    fn show_holder(&self, device: &[(&'static str, String)], holder: &Holder) {
        let Holder { namespace, pod, resource, ids, .. } = holder.clone();
        let own = [("resource", resource), ("namespace", namespace), ("pod", pod)];
        self.holders.get_or_create(&[device, &own].concat()).inc_by(ids.len() as i64);
    }
}
