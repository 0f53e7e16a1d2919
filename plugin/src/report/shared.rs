//! The latest status, shared between the reconciler, the endpoints and the ops port.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use arc_swap::{ArcSwap, ArcSwapOption};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use shardgate_core::problem::Problem;
use shardgate_core::status;
use shardgate_daemon::ops::Report;
use tokio::sync::{Notify, watch};

use super::endpoint::EndpointStatus;
use super::metrics::Metrics;
use super::node::NodeStatus;

pub(crate) struct SharedStatus {
    pub(crate) node: watch::Sender<Arc<NodeStatus>>,
    endpoints: ArcSwap<Vec<Weak<EndpointStatus>>>,
    /// Signals that an endpoint has gained or lost the kubelet.
    pub(crate) registration: Arc<Notify>,
    /// While another instance serves the node: whether this one could take over, or why not.
    pub(crate) standby: ArcSwapOption<Result<(), String>>,
    /// By the key of the device. Absent unless we sample it.
    pub(crate) usage: ArcSwapOption<BTreeMap<String, status::DeviceUsage>>,
    metrics: Metrics,
}

impl SharedStatus {
    pub(crate) fn new() -> Self {
        Self {
            node: watch::Sender::default(),
            endpoints: ArcSwap::default(),
            registration: Arc::default(),
            standby: ArcSwapOption::default(),
            usage: ArcSwapOption::default(),
            metrics: Metrics::new(),
        }
    }

    pub(crate) fn latest(&self) -> Arc<NodeStatus> {
        self.node.borrow().clone()
    }

    pub(crate) fn add_endpoint(&self, resource: &str) -> Arc<EndpointStatus> {
        let (counters, changed) = (self.metrics.counters.clone(), self.registration.clone());
        let new = Arc::new(EndpointStatus::new(resource, counters, changed));
        let all = self.endpoints().into_iter().chain([new.clone()]);
        self.endpoints.store(Arc::new(all.map(|it| Arc::downgrade(&it)).collect()));
        new
    }

    /// Whether a restarted kubelet may be admitting its pods again.
    pub(crate) fn is_readmitting(&self) -> bool {
        self.endpoints().iter().any(|endpoint| endpoint.is_readmitting())
    }

    /// The error says why the kubelet does not have all of our resources.
    pub(crate) fn serving(&self) -> Result<(), String> {
        if !self.latest().is_complete {
            return Err("looking for devices, or waiting for another instance to end".to_owned());
        }
        self.endpoints().iter().try_for_each(|endpoint| {
            match endpoint.waiting_for.load().as_deref() {
                Some(reason) => Err(format!("{} is not registered: {reason}", endpoint.resource)),
                None => Ok(()),
            }
        })
    }

    fn endpoints(&self) -> Vec<Arc<EndpointStatus>> {
        self.endpoints.load().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Report for SharedStatus {
    fn ready(&self) -> Result<(), String> {
        self.standby.load().as_deref().cloned().unwrap_or_else(|| self.serving())
    }

    fn status(&self) -> Value {
        let (node, usage) = (self.latest(), self.usage.load_full());
        let resource = |endpoint: &Arc<EndpointStatus>| {
            let contested = node.holders.contested.contains(&endpoint.resource);
            (
                endpoint.resource.clone(),
                status::ResourceStatus { registered: endpoint.is_registered(), contested },
            )
        };
        json!(status::PluginStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            waiting_for: self.ready().and_then(|()| self.serving()).err(),
            config_error: node.config_error.clone(),
            inventory_error: node.inventory_error.clone(),
            warnings: node.warnings.iter().map(Problem::text).collect(),
            warning_codes: node.warnings.iter().map(|it| it.code.to_string()).collect(),
            warning_remedies: node.warnings.iter().map(|it| it.remedy.clone()).collect(),
            devices: node
                .devices
                .iter()
                .map(|device| node.describe(device, usage.as_deref()))
                .collect(),
            resources: self.endpoints().iter().map(resource).collect(),
            unplaced: node.holders.unplaced.clone(),
        })
    }

    fn metrics(&self) -> &Registry {
        self.metrics.refresh(&self.latest(), self.usage.load_full().as_deref(), &self.endpoints());
        &self.metrics.registry
    }

    fn pod_metrics(&self) -> Option<&Registry> {
        Some(&self.metrics.of_pods)
    }
}
