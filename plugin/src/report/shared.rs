//! The latest status, as the ops port serves it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use shardgate_core::status;
use shardgate_daemon::ops::OpsReport;
use tokio::sync::watch;

use super::metrics::PluginMetrics;
use super::status::PassStatus;
use super::usage::idle_pods;
use crate::serve::EndpointStates;

pub(crate) struct SharedStatus {
    node: watch::Sender<Arc<PassStatus>>,
    endpoints: Arc<EndpointStates>,
    /// While another instance serves the node: whether this one could take over, or why not.
    pub(crate) standby: ArcSwapOption<Result<(), String>>,
    /// By the key of the device. Absent unless we sample it.
    pub(super) usage: ArcSwapOption<BTreeMap<String, status::DeviceUsage>>,
    metrics: PluginMetrics,
}

impl SharedStatus {
    pub(crate) fn new(endpoints: Arc<EndpointStates>) -> Self {
        Self {
            node: watch::Sender::default(),
            standby: ArcSwapOption::default(),
            usage: ArcSwapOption::default(),
            metrics: PluginMetrics::new(&endpoints),
            endpoints,
        }
    }

    /// Replaces the status, and logs what has changed.
    pub(crate) fn publish(&self, status: PassStatus) {
        let before = self.latest();
        if status != *before {
            status.log_changes_since(&before);
            self.node.send_replace(Arc::new(status));
        }
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Arc<PassStatus>> {
        self.node.subscribe()
    }

    /// For how long each idle pod has been so, by UID.
    pub(crate) fn idle_pods(&self) -> BTreeMap<String, Duration> {
        self.usage.load().as_deref().map(idle_pods).unwrap_or_default()
    }

    fn latest(&self) -> Arc<PassStatus> {
        self.node.borrow().clone()
    }

    /// The error says why the kubelet does not have all of our resources.
    fn serving(&self) -> Result<(), String> {
        if !self.latest().plan.is_complete {
            return Err("looking for devices, or waiting for another instance to end".to_owned());
        }
        self.endpoints.waiting_for().map_or(Ok(()), Err)
    }
}

impl OpsReport for SharedStatus {
    fn ready(&self) -> Result<(), String> {
        self.standby.load().as_deref().cloned().unwrap_or_else(|| self.serving())
    }

    fn status(&self) -> Value {
        let node = self.latest();
        let usage = self.usage.load_full();
        let devices = node.plan.devices.iter().map(|it| node.describe(it, usage.as_deref()));
        let mut resources = BTreeMap::new();
        for endpoint in self.endpoints.current() {
            let contested = node.plan.contested.contains(&endpoint.resource);
            let state = status::ResourceStatus { registered: endpoint.is_registered(), contested };
            resources.insert(endpoint.resource.clone(), state);
        }
        json!(status::PluginStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            waiting_for: self.ready().and_then(|()| self.serving()).err(),
            config_error: node.config_error.clone(),
            inventory_error: node.inventory_error.clone(),
            warnings: node.warnings.iter().map(|it| it.cause.clone()).collect(),
            warning_codes: node.warnings.iter().map(|it| it.code.to_string()).collect(),
            warning_remedies: node.warnings.iter().map(|it| it.remedy.clone()).collect(),
            devices: devices.collect(),
            resources,
            unplaced: node.holders.unplaced().to_vec(),
        })
    }

    fn metrics(&self) -> &Registry {
        self.metrics.refresh(
            &self.latest(),
            self.usage.load_full().as_deref(),
            &self.endpoints.current(),
        );
        &self.metrics.registry
    }

    fn pod_metrics(&self) -> Option<&Registry> {
        Some(&self.metrics.of_pods)
    }
}
