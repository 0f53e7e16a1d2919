//! The HTTPS server. Every wait on a client has a deadline.

mod intake;
mod routes;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use axum::Router;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use shardgate_daemon::connections::{Activity, Connections};
use tokio::io::{self, AsyncWriteExt as _};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

pub(crate) use self::routes::routes;

/// Together with the operations port's connections, this stays below the usual 1024 open files.
const MAX_CONNECTIONS: usize = 900;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long open reviews may take to finish before the process exits.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: u32 = 32 << 10;
const TLS_FIRST_BYTE: u8 = 0x16;

pub(crate) struct HttpsServer {
    connections: Connections,
    tls: TlsAcceptor,
}

impl HttpsServer {
    pub(crate) fn bind(
        addr: SocketAddr,
        tls: ServerConfig,
        idle: Duration,
    ) -> anyhow::Result<Self> {
        let connections = Connections::bind(addr, MAX_CONNECTIONS, idle)
            .with_context(|| format!("cannot listen on {addr}; choose another --listen"))?;
        tracing::info!(addr = %connections.local_addr()?, "serving admission reviews");
        Ok(Self { connections, tls: Arc::new(tls).into() })
    }

    /// Serves until `stop`, then finishes the open reviews.
    pub(crate) async fn run(self, routes: Router, stop: impl Future<Output = ()>) {
        let open = GracefulShutdown::new();
        let serving = self.connections.serve(|stream, activity| {
            let connection = serve_connection(
                stream,
                self.tls.clone(),
                routes.clone(),
                activity,
                open.watcher(),
            );
            async {
                if let Err(error) = connection.await {
                    tracing::debug!(%error, "a connection failed");
                }
            }
        });
        tokio::select! {
            _ = serving => {}
            () = stop => {}
        }
        if timeout(DRAIN_TIMEOUT, open.shutdown()).await.is_err() {
            tracing::warn!("exiting although connections are still open");
        }
    }
}

async fn serve_connection(
    mut stream: TcpStream,
    tls: TlsAcceptor,
    routes: Router,
    activity: Activity,
    shutdown: Watcher,
) -> Result<(), axum::BoxError> {
    stream.set_nodelay(true)?;
    let mut first = [0];
    if timeout(HANDSHAKE_TIMEOUT, stream.peek(&mut first)).await?? == 0 || first != [TLS_FIRST_BYTE]
    {
        stream.write_all(b"HTTP/1.0 400 Bad Request\r\n\r\nthis port speaks HTTPS\n").await?;
        stream.shutdown().await?;
        // Closing with the request unread would reset the connection, and lose our answer.
        timeout(HANDSHAKE_TIMEOUT, io::copy(&mut stream, &mut io::sink())).await??;
        return Ok(());
    }
    let stream = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??;
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().max_buf_size(MAX_HEADER_BYTES as usize);
    http.http2().max_header_list_size(MAX_HEADER_BYTES);
    let http = match stream.get_ref().1.alpn_protocol() {
        Some(b"h2") => http.http2_only(),
        _ => http.http1_only(),
    };
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |request| {
        activity.touch();
        routes.call(request)
    });
    shutdown.watch(http.serve_connection(TokioIo::new(stream), service)).await
}
