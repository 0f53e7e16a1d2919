//! What a running plugin tells of itself: readiness, status and metrics.

mod overview;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use arc_swap::{ArcSwap, ArcSwapOption};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use shardgate_core::config::Mode;
use shardgate_daemon::ops::Report;

pub(crate) use self::overview::Overview;
use crate::card::Card;
use crate::layout::Layout;

type Labels = Vec<(&'static str, String)>;

pub(crate) struct Board {
    overview: ArcSwap<Overview>,
    meters: ArcSwap<Vec<Weak<Meter>>>,
    healthy: Family<Labels, Gauge>,
    retiring: Family<Labels, Gauge>,
    config_accepted: Gauge,
    registered: Family<Labels, Gauge>,
    registrations: Family<Labels, Counter>,
    allocations: Family<Labels, Counter>,
    registry: Registry,
}

/// The part of the board that one endpoint writes. It leaves the board when dropped.
pub(crate) struct Meter {
    pub(crate) resource: String,
    waiting_for: ArcSwapOption<String>,
    registrations: Counter,
    granted: Counter,
    refused: Counter,
}

impl Board {
    pub(crate) fn new() -> Self {
        let mut board = Self {
            overview: ArcSwap::default(),
            meters: ArcSwap::default(),
            healthy: Family::default(),
            retiring: Family::default(),
            config_accepted: Gauge::default(),
            registered: Family::default(),
            registrations: Family::default(),
            allocations: Family::default(),
            registry: Registry::with_prefix("shardgate_plugin"),
        };
        let Self {
            registry,
            healthy,
            retiring,
            config_accepted,
            registered,
            registrations,
            allocations,
            ..
        } = &mut board;
        registry.register("device_healthy", "Whether new pods can have a device", healthy.clone());
        registry.register(
            "registered",
            "Whether the kubelet follows a resource",
            registered.clone(),
        );
        registry.register(
            "retiring_ids",
            "IDs of an earlier layout that are still listed",
            retiring.clone(),
        );
        registry.register(
            "config_accepted",
            "Whether the latest configuration is in use",
            config_accepted.clone(),
        );
        registry.register("registrations", "Registrations with the kubelet", registrations.clone());
        registry.register("allocations", "Containers answered, by outcome", allocations.clone());
        board
    }

    pub(crate) fn show(&self, overview: Overview) {
        self.overview.store(Arc::new(overview));
    }

    pub(crate) fn overview(&self) -> Arc<Overview> {
        self.overview.load_full()
    }

    pub(crate) fn meter(&self, resource: &str) -> Arc<Meter> {
        let label = ("resource", resource.to_owned());
        let allocations = |outcome: &str| {
            self.allocations
                .get_or_create_owned(&vec![label.clone(), ("outcome", outcome.to_owned())])
        };
        let meter = Arc::new(Meter {
            resource: resource.to_owned(),
            waiting_for: ArcSwapOption::from_pointee("registering".to_owned()),
            registrations: self.registrations.get_or_create_owned(&vec![label.clone()]),
            granted: allocations("granted"),
            refused: allocations("refused"),
        });
        let meters = self.meters().into_iter().chain([meter.clone()]);
        self.meters.store(Arc::new(meters.map(|it| Arc::downgrade(&it)).collect()));
        meter
    }

    fn meters(&self) -> Vec<Arc<Meter>> {
        self.meters.load().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Meter {
    pub(crate) fn set_registered(&self) {
        self.registrations.inc();
        self.waiting_for.store(None);
    }

    pub(crate) fn set_waiting(&self, reason: Option<&str>) {
        self.waiting_for.store(reason.map(|it| Arc::new(it.to_owned())));
    }

    pub(crate) fn count_allocation(&self, granted: bool) {
        if granted { &self.granted } else { &self.refused }.inc();
    }

    fn is_registered(&self) -> bool {
        self.waiting_for.load().is_none()
    }
}

impl Report for Board {
    fn ready(&self) -> Result<(), String> {
        if !self.overview().settled {
            return Err("looking for devices, or waiting for another instance to end".to_owned());
        }
        self.meters().iter().try_for_each(|meter| match meter.waiting_for.load().as_deref() {
            Some(reason) => Err(format!("{} is not registered: {reason}", meter.resource)),
            None => Ok(()),
        })
    }

    fn status(&self) -> Value {
        let resource =
            |it: &Arc<Meter>| (it.resource.clone(), json!({"registered": it.is_registered()}));
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "waitingFor": self.ready().err(),
            "devices": Vec::from_iter(self.overview().cards.iter().map(|card| describe(card))),
            "configError": self.overview().rejected,
            "warnings": self.overview().warnings,
            "resources": BTreeMap::from_iter(self.meters().iter().map(resource)),
        })
    }

    fn metrics(&self) -> &Registry {
        let overview = self.overview();
        self.config_accepted.set(overview.rejected.is_none().into());
        self.healthy.clear();
        self.retiring.clear();
        for card in &overview.cards {
            let (device, fault) = (&card.layout.device, card.fault());
            let mut labels = vec![
                ("vendor", device.vendor.to_string()),
                ("index", device.index.to_string()),
                ("device", device.name()),
            ];
            self.retiring.get_or_create(&labels).set(card.retiring() as i64);
            labels.push(("reason", fault.clone().unwrap_or_default()));
            self.healthy.get_or_create(&labels).set(fault.is_none().into());
        }
        self.registered.clear();
        for meter in self.meters() {
            let labels = vec![("resource", meter.resource.clone())];
            self.registered.get_or_create(&labels).set(meter.is_registered().into());
        }
        &self.registry
    }
}

/// What was decided about a device.
pub(crate) fn describe(card: &Card) -> Value {
    let (Layout { device, rule, .. }, choice) = (&card.layout, &card.choice);
    let offered = rule.mode != Mode::Hidden;
    json!({
        "vendor": device.vendor,
        "index": device.index,
        "device": device.name(),
        "model": device.model,
        "mode": rule.mode.name(),
        "resources": card.resources(),
        "retiring": card.retiring(),
        "withheld": card.obstacle(),
        "allocation": offered.then_some(choice.route.handover()),
        "allocationReason": offered.then_some(&choice.why),
        "placement": offered.then_some(rule.policy.placement),
        "healthy": card.fault().is_none(),
        "fault": card.fault(),
    })
}
