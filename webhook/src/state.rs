//! What a running webhook knows, and what it tells of itself.

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::json;
use shardgate_certs::Serving;
use shardgate_core::config::Config;
use shardgate_daemon::cluster::View;
use shardgate_daemon::config::Loaded;
use shardgate_daemon::ops::Report;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::cluster::{Caches, Cluster};
use crate::review::Outcome;

pub(crate) struct State {
    config: watch::Receiver<Loaded>,
    pub(crate) shutdown: CancellationToken,

    caches: Caches,
    certificate: Arc<Serving>,
    reviews: Family<[(&'static str, &'static str); 1], Counter>,
    expiry: Gauge,
    config_accepted: Gauge,
    registry: Registry,
}

impl State {
    pub(crate) fn new(
        config: watch::Receiver<Loaded>,
        caches: Caches,
        certificate: Arc<Serving>,
        shutdown: CancellationToken,
    ) -> Self {
        let (reviews, expiry, config_accepted) =
            (Family::default(), Gauge::default(), Gauge::default());
        let mut registry = Registry::with_prefix("shardgate_webhook");
        registry.register("reviews", "Admission reviews, by outcome", reviews.clone());
        registry.register(
            "certificate_expiry_timestamp_seconds",
            "When the serving certificate expires",
            expiry.clone(),
        );
        registry.register(
            "config_accepted",
            "Whether the latest configuration is in use",
            config_accepted.clone(),
        );
        // A series that starts at zero lets `rate` see the first event.
        for outcome in Outcome::ALL {
            drop(reviews.get_or_create(&[("outcome", outcome.as_str())]));
        }
        Self { config, shutdown, caches, certificate, reviews, expiry, config_accepted, registry }
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.borrow().config.clone()
    }

    pub(crate) fn cluster(&self) -> Cluster {
        self.caches.current()
    }

    pub(crate) fn count(&self, outcome: Outcome) {
        self.reviews.get_or_create(&[("outcome", outcome.as_str())]).inc();
    }
}

impl Report for State {
    fn ready(&self) -> Result<(), String> {
        if self.shutdown.is_cancelled() {
            return Err("shutting down".to_owned());
        }
        self.caches.ready()?;
        self.certificate.ready()
    }

    fn status(&self) -> serde_json::Value {
        let classes: Option<Vec<String>> = match self.cluster().runtime_classes {
            View::Known(classes) => Some(classes.keys().cloned().collect()),
            View::Pending | View::Forbidden => None,
        };
        let expires = humantime::format_rfc3339_seconds(self.certificate.expires().into());
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "waitingFor": self.ready().err(),
            "configError": self.config.borrow().rejected,
            "runtimeClasses": classes,
            "certificateExpires": expires.to_string(),
        })
    }

    fn metrics(&self) -> &Registry {
        self.expiry.set(self.certificate.expires().unix_timestamp());
        self.config_accepted.set(self.config.borrow().rejected.is_none().into());
        &self.registry
    }
}
