//! The state that all reviews share, and what `/readyz`, `/v1/status` and `/metrics` say about it.

use std::sync::Arc;

use prometheus_client::registry::Registry;
use serde_json::json;
use shardgate_certs::Serving;
use shardgate_core::status;
use shardgate_daemon::cluster::View;
use shardgate_daemon::config::Loaded;
use shardgate_daemon::ops::Report;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::cluster::Caches;
use crate::metrics::Metrics;
use crate::review::Answer;

pub(crate) struct State {
    pub(crate) answer: Answer,
    pub(crate) config: watch::Receiver<Loaded>,
    pub(crate) shutdown: CancellationToken,
    pub(crate) caches: Caches,
    pub(crate) certificate: Arc<Serving>,
    pub(crate) metrics: Metrics,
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
        let classes: Option<Vec<String>> = match self.caches.current().runtime_classes {
            View::Known(classes) => Some(classes.keys().cloned().collect()),
            View::Pending | View::Forbidden => None,
        };
        let expires = humantime::format_rfc3339_seconds(self.certificate.expires().into());
        json!(status::Webhook {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            waiting_for: self.ready().err(),
            config_error: self.config.borrow().rejected.clone(),
            runtime_classes: classes,
            certificate_expires: expires.to_string(),
        })
    }

    fn metrics(&self) -> &Registry {
        let Metrics { registry, config, expiry, .. } = &self.metrics;
        let loaded = self.config.borrow();
        expiry.set(self.certificate.expires().unix_timestamp());
        config.refresh(loaded.rejected.is_none(), loaded.reloads);
        registry
    }
}
