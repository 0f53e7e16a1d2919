//! What a running plugin tells of itself: readiness, status and metrics.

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

use crate::plan::Card;

type Labels = Vec<(&'static str, String)>;

pub(crate) struct Board {
    /// Absent until we hold the lock and have planned.
    cards: ArcSwapOption<Vec<Arc<Card>>>,
    meters: ArcSwap<Vec<Weak<Meter>>>,
    healthy: Family<Labels, Gauge>,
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
            cards: None.into(),
            meters: ArcSwap::default(),
            healthy: Family::default(),
            registered: Family::default(),
            registrations: Family::default(),
            allocations: Family::default(),
            registry: Registry::with_prefix("shardgate_plugin"),
        };
        let Self { registry, healthy, registered, registrations, allocations, .. } = &mut board;
        registry.register("device_healthy", "Whether new pods can have a device", healthy.clone());
        registry.register(
            "registered",
            "Whether the kubelet follows a resource",
            registered.clone(),
        );
        registry.register("registrations", "Registrations with the kubelet", registrations.clone());
        registry.register("allocations", "Containers answered, by outcome", allocations.clone());
        board
    }

    pub(crate) fn show(&self, cards: Vec<Arc<Card>>) {
        self.cards.store(Some(Arc::new(cards)));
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

    fn cards(&self) -> Arc<Vec<Arc<Card>>> {
        self.cards.load_full().unwrap_or_default()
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
        if self.cards.load().is_none() {
            return Err("starting, or waiting for another instance to end".to_owned());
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
            "devices": Vec::from_iter(self.cards().iter().map(|card| describe(card))),
            "resources": BTreeMap::from_iter(self.meters().iter().map(resource)),
        })
    }

    fn metrics(&self) -> &Registry {
        self.healthy.clear();
        for card in self.cards().iter() {
            let labels = vec![
                ("vendor", card.device.vendor.to_string()),
                ("index", card.device.index.to_string()),
                ("device", card.device.name()),
                ("reason", card.fault().unwrap_or_default().to_owned()),
            ];
            self.healthy.get_or_create(&labels).set(card.fault().is_none().into());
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
    let Card { device, rule, choice, .. } = card;
    let offered = rule.mode != Mode::Hidden;
    json!({
        "vendor": device.vendor,
        "index": device.index,
        "device": device.name(),
        "model": device.model,
        "mode": rule.mode.name(),
        "resources": card.resources(),
        "allocation": offered.then_some(choice.route.handover()),
        "allocationReason": offered.then_some(&choice.why),
        "placement": offered.then_some(rule.policy.placement),
        "healthy": card.fault().is_none(),
        "fault": card.fault(),
    })
}

/// Logs what differs between two plans.
pub(crate) fn log_changes(old: &[Arc<Card>], new: &[Arc<Card>]) {
    let key = |card: &Card| (card.device.vendor, card.device.name());
    let mut old: BTreeMap<_, _> = old.iter().map(|card| (key(card), card)).collect();
    for card in new {
        let (device, before) = (&card.device, old.remove(&key(card)));
        let terms = |card: &Card| (card.rule.mode.clone(), card.resources(), card.choice.clone());
        if before.is_none_or(|before| terms(before) != terms(card)) {
            let (mode, resources) = (card.rule.mode.name(), card.resources());
            let (allocation, why) = (card.choice.route.handover(), &card.choice.why);
            match card.rule.mode {
                Mode::Hidden => tracing::info!(%device, mig = device.mig, "not offering a device"),
                _ => {
                    tracing::info!(%device, %mode, ?resources, %allocation, why, "offering a device")
                }
            }
        }
        match (before.and_then(|before| before.fault()), card.fault()) {
            (was, Some(reason)) if was != Some(reason) => {
                tracing::warn!(%device, reason, "a device is unhealthy");
            }
            (Some(_), None) => tracing::info!(%device, "a device is healthy again"),
            _ => {}
        }
    }
    for card in old.values() {
        tracing::warn!(device = %card.device, "a device is gone");
    }
    if new.is_empty() {
        tracing::info!("no devices; idling until some appear");
    }
}
