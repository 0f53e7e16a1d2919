//! What a running plugin tells of itself: readiness, status and metrics.

mod metrics;
mod overview;

use std::sync::{Arc, Weak};

use arc_swap::{ArcSwap, ArcSwapOption};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use shardgate_core::config::Mode;
use shardgate_core::status::{self, Holder};
use shardgate_daemon::ops::Report;
use tokio::sync::watch;

use self::metrics::Metrics;
pub(crate) use self::overview::Overview;
use crate::card::Card;
use crate::layout::Layout;

pub(crate) struct Board {
    overview: watch::Sender<Arc<Overview>>,
    meters: ArcSwap<Vec<Weak<Meter>>>,
    metrics: Metrics,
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
        Self {
            overview: watch::Sender::default(),
            meters: ArcSwap::default(),
            metrics: Metrics::new(),
        }
    }

    pub(crate) fn show(&self, overview: Overview) {
        self.overview.send_replace(Arc::new(overview));
    }

    pub(crate) fn overview(&self) -> Arc<Overview> {
        self.overview.borrow().clone()
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Arc<Overview>> {
        self.overview.subscribe()
    }

    pub(crate) fn meter(&self, resource: &str) -> Arc<Meter> {
        let label = ("resource", resource.to_owned());
        let allocations = |outcome: &str| {
            self.metrics
                .allocations
                .get_or_create_owned(&vec![label.clone(), ("outcome", outcome.to_owned())])
        };
        let meter = Arc::new(Meter {
            resource: resource.to_owned(),
            waiting_for: ArcSwapOption::from_pointee("registering".to_owned()),
            registrations: self.metrics.registrations.get_or_create_owned(&vec![label.clone()]),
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
        let overview = self.overview();
        let resource = |meter: &Arc<Meter>| {
            let contested = overview.usage.contested.contains(&meter.resource);
            (
                meter.resource.clone(),
                status::Resource { registered: meter.is_registered(), contested },
            )
        };
        let device = |it: &Arc<Card>| describe(it, overview.usage.holders_of(&it.layout.device));
        json!(status::Plugin {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            waiting_for: self.ready().err(),
            config_error: overview.rejected.clone(),
            inventory_error: overview.inventory_error.clone(),
            warnings: overview.warnings.iter().cloned().collect(),
            devices: overview.cards.iter().map(device).collect(),
            resources: self.meters().iter().map(resource).collect(),
            unplaced: overview.usage.unplaced.clone(),
        })
    }

    fn metrics(&self) -> &Registry {
        self.metrics.refresh(&self.overview(), &self.meters());
        &self.metrics.registry
    }
}

/// What was decided about a device.
pub(crate) fn describe(card: &Card, holders: &[Holder]) -> status::Device {
    let (Layout { device, rule, cordoned, .. }, choice) = (&card.layout, &card.choice);
    let if_offered = |word: &str| (rule.mode != Mode::Hidden).then(|| word.to_owned());
    status::Device {
        vendor: device.vendor.to_string(),
        index: device.index,
        device: device.name(),
        uuid: device.compact_uuid(),
        model: device.model.clone(),
        mode: rule.mode.name().to_owned(),
        resources: card.resources().into_iter().map(|(name, it)| (name.to_owned(), it)).collect(),
        retiring: card.retiring(),
        cordoned: *cordoned,
        withheld: card.obstacle().map(str::to_owned),
        allocation: choice.allocation().and_then(|it| if_offered(it.as_str())),
        allocation_reason: if_offered(&choice.why),
        placement: if_offered(rule.policy.placement.as_str()),
        healthy: card.fault().is_none(),
        fault: card.fault(),
        holders: holders.to_vec(),
    }
}
