//! The state that all reviews share, and what `/readyz`, `/v1/status` and `/metrics` say about it.

use std::sync::Arc;

use prometheus_client::registry::Registry;
use serde_json::json;
use shardgate_admission::cluster::{Cluster, Nodes};
use shardgate_certs::Serving;
use shardgate_core::status;
use shardgate_core::view::View;
use shardgate_daemon::config::Loaded;
use shardgate_daemon::ops::OpsReport;
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::connection::ClusterConnection;
use crate::controllers::planner::PlannerState;
use crate::envelope::Reply;
use crate::metrics::Metrics;
use crate::review::{Phase, Reviewer};

pub(crate) struct ServerState {
    pub(crate) connection: Option<ClusterConnection>,
    pub(crate) config: watch::Receiver<Loaded>,
    pub(crate) shutdown: CancellationToken,
    pub(crate) certificate: Arc<Serving>,
    pub(crate) metrics: Metrics,
}

impl ServerState {
    pub(crate) async fn review(&self, phase: Phase, body: &[u8]) -> Result<Reply, String> {
        let config = self.config.borrow().config.clone();
        let cluster = self.cluster();
        let connection = self.connection.as_ref();
        Reviewer { config: &config, cluster: &cluster, connection }.answer(phase, body).await
    }

    pub(crate) fn server(&self) -> Option<&ApiServer> {
        self.connection.as_ref().map(|connection| &connection.server)
    }

    fn planner(&self) -> PlannerState {
        self.connection.as_ref().map(|it| it.planner.borrow().clone()).unwrap_or_default()
    }

    fn cluster(&self) -> Cluster {
        let unknown = || Cluster::new(View::Pending, Nodes::NoCluster);
        self.connection.as_ref().map_or_else(unknown, |it| it.caches.current())
    }
}

impl OpsReport for ServerState {
    fn ready(&self) -> Result<(), String> {
        if self.shutdown.is_cancelled() {
            return Err("shutting down".to_owned());
        }
        self.connection.as_ref().map_or(Ok(()), |it| it.caches.ready())?;
        self.certificate.ready()
    }

    fn status(&self) -> serde_json::Value {
        let cluster = self.cluster();
        let classes = cluster.runtime_classes.last_seen().map(|all| all.keys().cloned().collect());
        let expires = humantime::format_rfc3339_seconds(self.certificate.expires().into());
        let planner = self.planner();
        json!(status::WebhookStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            waiting_for: self.ready().err(),
            config_error: self.config.borrow().rejected.clone(),
            runtime_classes: classes,
            certificate_expires: expires.to_string(),
            refused_watches: self
                .connection
                .iter()
                .flat_map(|it| it.server.refused_watches())
                .collect(),
            watch_problems: self
                .connection
                .iter()
                .flat_map(|it| it.server.watch_problems())
                .collect(),
            dra_error: cluster.dra_problem.as_ref().map(|problem| problem.cause.clone()),
            dra_remedy: cluster.dra_problem.map(|problem| problem.remedy),
            leader: planner.is_leader,
            planner_error: planner.error,
        })
    }

    fn metrics(&self) -> &Registry {
        let Metrics { registry, config, expiry, registered, .. } = &self.metrics;
        let loaded = self.config.borrow();
        expiry.set(self.certificate.expires().unix_timestamp());
        config.refresh(loaded.rejected.is_none(), loaded.reloads);
        registered.clear();
        if let Some(connection) = &self.connection
            && let View::Known(found) = &*connection.registration.0.borrow()
        {
            registered.get_or_create(&[]).set(found.len() as i64);
        }
        let planner = self.planner();
        self.metrics.leader.set(planner.is_leader.into());
        self.metrics.waiting_slices.set(planner.waiting as i64);
        self.metrics.planner_failing.set(planner.error.is_some().into());
        for (state, count) in [("pending", planner.pending), ("bound", planner.bound)] {
            self.metrics.reservations.get_or_create(&[("state", state)]).set(count as i64);
        }
        registry
    }
}
