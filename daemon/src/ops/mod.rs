//! The plain HTTP port for probes, metrics and status. It is read-only.
//!
//! Anyone may read the probes, and the metrics that name no pod. `access` decides about the rest.

mod access;
mod verdicts;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::{Metric, Registry};

use self::access::{AccessError, Authorizer, NEEDED};
use crate::connections::Connections;

const MAX_CONNECTIONS: usize = 64;
/// A connection serves one request, and is closed if that takes longer than this.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The readiness, status and metrics that a server exposes on this port.
pub trait OpsReport: Send + Sync + 'static {
    /// The error says what the server is waiting for. Anyone can read it, so it names no pod.
    fn ready(&self) -> Result<(), String>;
    fn status(&self) -> serde_json::Value;
    /// Brings all metrics up to date, and returns those that name no pod, namespace or claim.
    fn metrics(&self) -> &Registry;
    /// The other metrics, if the server has any.
    fn pod_metrics(&self) -> Option<&Registry> {
        None
    }
}

/// Binds `addr`, and serves in the background until the process ends.
pub fn spawn(addr: SocketAddr, report: Arc<dyn OpsReport>) -> anyhow::Result<()> {
    let listener = Connections::bind(addr, MAX_CONNECTIONS, REQUEST_TIMEOUT)
        .with_context(|| format!("cannot listen on {addr}; choose another --ops-listen"))?;
    tracing::info!(addr = %listener.local_addr()?, "serving probes, metrics and status");
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .route("/v1/status", get(status));
    let authorizer = Arc::new(Authorizer::default());
    tokio::spawn(listener.serve(move |stream, _| {
        let routes = routes.clone();
        let report = report.clone();
        let authorizer = authorizer.clone();
        async move {
            let Ok(peer) = stream.peer_addr() else { return };
            let routes: Router =
                routes.with_state(OpsRequest { report, authorizer, peer: peer.ip() });
            let mut http = http1::Builder::new();
            http.keep_alive(false).max_buf_size(32 << 10);
            let service = TowerToHyperService::new(routes);
            drop(http.serve_connection(TokioIo::new(stream), service).await);
        }
    }));
    Ok(())
}

/// Adds a metric to `registry`, and returns a handle to it.
pub fn metric<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

#[derive(Clone)]
struct OpsRequest {
    report: Arc<dyn OpsReport>,
    authorizer: Arc<Authorizer>,
    peer: IpAddr,
}

async fn ready(State(request): State<OpsRequest>) -> (StatusCode, String) {
    match request.report.ready() {
        Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
    }
}

async fn status(
    State(OpsRequest { report, authorizer, peer }): State<OpsRequest>,
    headers: HeaderMap,
) -> Result<Json<serde_json::Value>, AccessError> {
    authorizer.check(peer, &headers).await?;
    Ok(Json(report.status()))
}

/// A scrape is never refused, since that would read as a server that is down.
async fn metrics(
    State(OpsRequest { report, authorizer, peer }): State<OpsRequest>,
    headers: HeaderMap,
) -> Response {
    const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let may_see_pods =
        report.pod_metrics().is_some() && authorizer.check(peer, &headers).await.is_ok();
    match encode_metrics(&*report, may_see_pods) {
        Ok(text) => ([(header::CONTENT_TYPE, OPENMETRICS)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

fn encode_metrics(report: &dyn OpsReport, may_see_pods: bool) -> Result<String, fmt::Error> {
    let open = report.metrics();
    let mut text = String::new();
    if let Some(of_pods) = report.pod_metrics() {
        let mut notice = Registry::default();
        let help =
            format!("Whether this scrape lacks the metrics that name pods. For those, {NEEDED}");
        let hidden = ConstGauge::new(i64::from(!may_see_pods));
        notice.register("shardgate_pod_metrics_hidden", help, hidden);
        encode_registry(&mut text, &notice)?;
        if may_see_pods {
            encode_registry(&mut text, of_pods)?;
        }
    }
    encode(&mut text, open)?;
    Ok(text)
}
