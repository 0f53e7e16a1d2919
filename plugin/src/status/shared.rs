//! The latest status, shared between the reconciler, the endpoints and the ops port.

use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use shardgate_core::status;
use shardgate_daemon::ops::Report;
use tokio::sync::watch;

use super::endpoint::EndpointStatus;
use super::metrics::Metrics;
use super::node::NodeStatus;

pub(crate) struct SharedStatus {
    pub(crate) node: watch::Sender<Arc<NodeStatus>>,
    endpoints: ArcSwap<Vec<Weak<EndpointStatus>>>,
    metrics: Metrics,
}

impl SharedStatus {
    pub(crate) fn new() -> Self {
        Self {
            node: watch::Sender::default(),
            endpoints: ArcSwap::default(),
            metrics: Metrics::new(),
        }
    }

    pub(crate) fn latest(&self) -> Arc<NodeStatus> {
        self.node.borrow().clone()
    }

    pub(crate) fn add_endpoint(&self, resource: &str) -> Arc<EndpointStatus> {
        let new = Arc::new(EndpointStatus::new(resource, self.metrics.counters.clone()));
        let all = self.endpoints().into_iter().chain([new.clone()]);
        self.endpoints.store(Arc::new(all.map(|it| Arc::downgrade(&it)).collect()));
        new
    }

    fn endpoints(&self) -> Vec<Arc<EndpointStatus>> {
        self.endpoints.load().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Report for SharedStatus {
    fn ready(&self) -> Result<(), String> {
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

    fn status(&self) -> Value {
        let node = self.latest();
        let resource = |endpoint: &Arc<EndpointStatus>| {
            let contested = node.holders.contested.contains(&endpoint.resource);
            (
                endpoint.resource.clone(),
                status::Resource { registered: endpoint.is_registered(), contested },
            )
        };
        json!(status::PluginStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            waiting_for: self.ready().err(),
            config_error: node.config_error.clone(),
            inventory_error: node.inventory_error.clone(),
            warnings: node.warnings.iter().map(|it| it.text.clone()).collect(),
            warning_codes: node.warnings.iter().map(|it| it.code.to_string()).collect(),
            devices: node.devices.iter().map(|device| node.describe(device)).collect(),
            resources: self.endpoints().iter().map(resource).collect(),
            unplaced: node.holders.unplaced.clone(),
        })
    }

    fn metrics(&self) -> &Registry {
        self.metrics.refresh(&self.latest(), &self.endpoints());
        &self.metrics.registry
    }
}
