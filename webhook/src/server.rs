//! The HTTPS server. Every wait on a client has a deadline.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest as _, Request};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::review::{self, Outcome, Reply};
use crate::state::State;

/// The API server takes objects of 3 MiB, and a review can hold two, re-encoded.
const MAX_REVIEW_BYTES: usize = 8 << 20;
/// For a handshake, a body, or the last replies before we exit.
const PATIENCE: Duration = Duration::from_secs(10);
/// Above the API server's 90 s, so that we never close a connection that it is about to use.
const IDLE: Duration = Duration::from_secs(120);

type Rejection = (StatusCode, String);

pub(crate) struct Server {
    listener: TcpListener,
    tls: TlsAcceptor,
}

impl Server {
    pub(crate) async fn bind(addr: SocketAddr, tls: ServerConfig) -> anyhow::Result<Self> {
        let listener = TcpListener::bind(addr)
            .await
            .with_context(|| format!("cannot listen on {addr}; choose another --listen"))?;
        tracing::info!(addr = %listener.local_addr()?, "serving admission reviews");
        Ok(Self { listener, tls: Arc::new(tls).into() })
    }

    /// Serves until `delay` after the shutdown begins, then finishes the open reviews.
    pub(crate) async fn run(self, state: Arc<State>, delay: Duration) {
        let routes = Router::new()
            .route("/mutate", post(mutate))
            .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
            .with_state(state.clone());
        let connections = GracefulShutdown::new();
        let mut stop = pin!(async {
            state.shutdown.cancelled().await;
            sleep(delay).await;
        });
        loop {
            let accepted = tokio::select! {
                accepted = self.listener.accept() => accepted,
                () = &mut stop => break,
            };
            match accepted {
                Ok((stream, _)) => {
                    let tls = self.tls.clone();
                    tokio::spawn(converse(stream, tls, routes.clone(), connections.watcher()));
                }
                Err(error) => {
                    // Most likely we are out of file descriptors, until a client times out.
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
        drop(self.listener);
        if timeout(PATIENCE, connections.shutdown()).await.is_err() {
            tracing::warn!("leaving with connections still open");
        }
    }
}

async fn converse(stream: TcpStream, tls: TlsAcceptor, routes: Router, shutdown: Watcher) {
    let result = async {
        stream.set_nodelay(true)?;
        let stream = timeout(PATIENCE, tls.accept(stream)).await??;
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1().timer(TokioTimer::new()).header_read_timeout(IDLE);
        http.http2().timer(TokioTimer::new()).keep_alive_interval(IDLE);
        // Guessing the version from the first bytes would wait for them without a deadline.
        let http = match stream.get_ref().1.alpn_protocol() {
            Some(b"h2") => http.http2_only(),
            _ => http.http1_only(),
        };
        let service = TowerToHyperService::new(routes);
        shutdown.watch(http.serve_connection(TokioIo::new(stream), service)).await
    };
    if let Err(error) = result.await {
        tracing::debug!(%error, "a connection failed");
    }
}

async fn mutate(state: axum::extract::State<Arc<State>>, request: Request) -> Response {
    let began = Instant::now();
    let reply = answer(&state, request).await;
    let (outcome, changes) =
        reply.as_ref().map_or((Outcome::Invalid, &[][..]), |it| (it.outcome(), it.changes()));
    state.metrics.count(outcome, changes, began.elapsed());
    let mut response = match reply {
        Ok(reply) => Json(reply).into_response(),
        Err((status, cause)) => (status, cause + "\n").into_response(),
    };
    // The API server keeps a connection to one replica for as long as it is allowed to.
    if state.shutdown.is_cancelled() {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn answer(state: &State, request: Request) -> Result<Reply, Rejection> {
    let media_type = request.headers().get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok());
    let media_type = media_type.and_then(|it| it.split(';').next()).unwrap_or_default();
    if !media_type.trim().eq_ignore_ascii_case("application/json") {
        let cause = "send the review with Content-Type: application/json";
        return Err((StatusCode::UNSUPPORTED_MEDIA_TYPE, cause.to_owned()));
    }
    let body = timeout(PATIENCE, Bytes::from_request(request, &()))
        .await
        .map_err(|_| (StatusCode::REQUEST_TIMEOUT, "the review did not arrive in time".to_owned()))?
        .map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                (status, "the review is over 8 MiB".to_owned())
            }
            status => (status, rejection.body_text()),
        })?;
    review::answer(&state.config(), &state.cluster(), &body)
        .map_err(|cause| (StatusCode::BAD_REQUEST, cause))
}
