//! The plain HTTP port for probes, metrics and status. It is unauthenticated and read-only.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures_util::FutureExt as _;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::{Metric, Registry};

use crate::connections::Connections;

const MAX_CONNECTIONS: usize = 64;
/// A connection serves one request, and is closed if that takes longer than this.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The readiness, status and metrics that a server exposes on this port.
pub trait Report: Send + Sync + 'static {
    /// The error says what the server is waiting for.
    fn ready(&self) -> Result<(), String>;
    fn status(&self) -> serde_json::Value;
    fn metrics(&self) -> &Registry;
}

/// Binds `addr`, and serves in the background until the process ends.
pub fn spawn(addr: SocketAddr, report: Arc<dyn Report>) -> anyhow::Result<()> {
    let listener = Connections::bind(addr, MAX_CONNECTIONS, REQUEST_TIMEOUT)
        .with_context(|| format!("cannot listen on {addr}; choose another --ops-listen"))?;
    tracing::info!(addr = %listener.local_addr()?, "serving probes, metrics and status");
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .route("/v1/status", get(async |State(report): Shared| Json(report.status())))
        .with_state(report);
    tokio::spawn(listener.serve(move |stream, _| {
        let mut http = http1::Builder::new();
        http.keep_alive(false).max_buf_size(32 << 10);
        http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()))
            .map(drop)
    }));
    Ok(())
}

/// Adds a metric to `registry`, and returns a handle to it.
pub fn metric<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

type Shared = State<Arc<dyn Report>>;

async fn ready(State(report): Shared) -> (StatusCode, String) {
    match report.ready() {
        Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
    }
}

async fn metrics(State(report): Shared) -> Response {
    const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let mut text = String::new();
    match encode(&mut text, report.metrics()) {
        Ok(()) => ([(header::CONTENT_TYPE, OPENMETRICS)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
