//! The plugin's metrics. Gauges are filled in when they are asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use shardgate_core::status::Holder;
use shardgate_daemon::config::ConfigMetrics;
use shardgate_daemon::ops::metric;

use super::{Meter, Overview};
use crate::card::Card;

type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge>;

pub(super) struct Metrics {
    pub(super) registry: Registry,
    pub(super) registrations: Family<Labels, Counter>,
    pub(super) allocations: Family<Labels, Counter>,
    config: ConfigMetrics,
    healthy: Gauges,
    offered: Gauges,
    retiring: Gauges,
    shards: Gauges,
    held: Gauges,
    holders: Gauges,
    registered: Gauges,
}

impl Metrics {
    pub(super) fn new() -> Self {
        let mut registry = Registry::with_prefix("shardgate_plugin");
        let [registrations, allocations] = [
            ("registrations", "Registrations with the kubelet"),
            ("allocations", "Containers answered, by outcome"),
        ]
        .map(|(name, help)| metric(&mut registry, name, help));
        let config = ConfigMetrics::register(&mut registry);
        let mut gauges = |name, help| metric(&mut registry, name, help);
        Self {
            healthy: gauges("device_healthy", "Whether a device is free of faults"),
            offered: gauges("device_offered", "Whether new pods can have a device"),
            retiring: gauges("retiring_ids", "IDs of an earlier layout that are still listed"),
            shards: gauges("shards", "IDs that a device lists"),
            held: gauges("shards_held", "IDs of a device that live pods hold"),
            holders: gauges("pod_shards", "IDs that a pod holds"),
            registered: gauges("registered", "Whether the kubelet follows a resource"),
            registrations,
            allocations,
            config,
            registry,
        }
    }

    pub(super) fn refresh(&self, overview: &Overview, meters: &[Arc<Meter>]) {
        self.config.refresh(overview.rejected.is_none(), overview.reloads);
        let Self { healthy, offered, retiring, shards, held, holders, registered, .. } = self;
        [healthy, offered, retiring, shards, held, holders, registered]
            .into_iter()
            .for_each(Family::clear);
        for card in &overview.cards {
            self.show_card(card, overview.usage.holders_of(&card.layout.device));
        }
        overview.usage.unplaced.iter().for_each(|holder| self.show_holder(&[], holder));
        for meter in meters {
            let labels = vec![("resource", meter.resource.clone())];
            registered.get_or_create(&labels).set(meter.is_registered().into());
        }
    }

    fn show_card(&self, card: &Card, holders: &[Holder]) {
        let (device, fault) = (&card.layout.device, card.fault());
        let labels = vec![
            ("vendor", device.vendor.to_string()),
            ("index", device.index.to_string()),
            ("device", device.name()),
        ];
        let with = |key, value: &str| [&labels[..], &[(key, value.to_owned())]].concat();
        self.retiring.get_or_create(&labels).set(card.retiring() as i64);
        let reason = with("reason", fault.as_deref().unwrap_or_default());
        self.healthy.get_or_create(&reason).set(fault.is_none().into());
        let is_offered = fault.is_none() && !card.resources().is_empty();
        self.offered.get_or_create(&labels).set(is_offered.into());

        let mut listed = BTreeMap::<&str, i64>::new();
        card.shares.iter().for_each(|it| *listed.entry(&it.share.terms.resource).or_default() += 1);
        for (resource, count) in listed {
            let held = holders.iter().filter(|it| it.resource == resource).flat_map(|it| &it.ids);
            let labels = with("resource", resource);
            self.shards.get_or_create(&labels).set(count);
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
