//! Builds kube's client for the servers and for the kubectl plugin.
//!
//! It adds three things that kubectl has and kube lacks: pings that find a dead connection, trust in
//! an API server whose serving certificate is its own CA, and a token file that ends in a newline.

use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context as _, anyhow};
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Uri};
use hyper::rt::{Read, Write};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ConfigExt as _};
use kube::{Client, Config};
use rustls::crypto::aws_lc_rs;
use tower::retry::RetryLayer;
use tower::timeout::TimeoutLayer;
use tower::{BoxError, Service, ServiceBuilder, service_fn};

use crate::pinned::{self, Pinned};

/// This bounds a watch's connection. A call reaches its own, shorter deadline first.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(6);
/// A quiet watch looks just like one whose server has lost power. A ping tells them apart, also
/// through a load balancer, and a connection that does not answer is closed.
const PING_AFTER: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// A twentieth of the connection's window, so that a watch which is read late holds up no call.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
/// kube reads this one well enough: it has no newline, and the kubelet renews it long before it expires.
const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

/// Returns a client for the cluster that `KUBECONFIG` names or that we run in. Sends no request.
pub async fn connect() -> anyhow::Result<Client> {
    new(own_config().await?)
}

/// The settings that [`connect`] uses.
pub async fn own_config() -> anyhow::Result<Config> {
    let mut config = Config::infer().await?;
    // A proxy that is injected into every pod leads out of the cluster, not to its API server.
    if is_in_pod() {
        let injected = ["HTTPS_PROXY", "https_proxy"].map(|name| env::var(name).ok()?.parse().ok());
        config.proxy_url.take_if(|proxy| injected.contains(&Some(Uri::clone(proxy))));
    }
    Ok(config)
}

/// The kubelet sets this variable in every container, with or without a service account token.
pub fn is_in_pod() -> bool {
    env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

/// Returns a client whose watches and calls share one HTTP/2 connection. Sends no request.
pub fn new(config: Config) -> anyhow::Result<Client> {
    build(config, Protocol::Http2)
}

/// Returns a client that can also forward ports, which takes HTTP/1. Sends no request.
pub fn for_commands(config: Config) -> anyhow::Result<Client> {
    build(config, Protocol::Http1)
}

#[derive(Clone, Copy)]
enum Protocol {
    Http1,
    /// If the server offers it.
    Http2,
}

fn build(mut config: Config, protocol: Protocol) -> anyhow::Result<Client> {
    if let Some(path) = config.auth_info.token_file.take_if(|path| path != SERVICE_ACCOUNT_TOKEN) {
        config.auth_info.token = None;
        return Ok(with_token_file(build(config, protocol)?, path));
    }
    // kube uses the process's default provider. An error only means that there is one already.
    drop(aws_lc_rs::default_provider().install_default());
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // HTTP/1 has no pings.
    tcp.set_keepalive(Some(PING_AFTER));
    tcp.set_keepalive_interval(Some(PING_TIMEOUT / 3));
    tcp.set_keepalive_retries(Some(3));
    let Some(url) = &config.proxy_url else { return stack(&config, tcp, protocol) };
    let proxy = Matcher::builder().all(url.to_string()).build().intercept(&config.cluster_url);
    let proxy = proxy
        .filter(|proxy| matches!(proxy.uri().scheme_str(), Some("http" | "https")))
        .context("the proxy's address must start with http:// or https://")?;
    let to_proxy = config.rustls_https_connector_with_connector(tcp)?;
    let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    stack(&config, tunnel, protocol)
}

/// kube's builder takes no connection settings, so this stacks kube's layers on hyper's client.
fn stack<T>(config: &Config, transport: T, protocol: Protocol) -> anyhow::Result<Client>
where
    HttpsConnector<T>:
        Service<Uri, Response: Read + Write + Send + Unpin, Error = BoxError, Future: Send> + Send,
    TimeoutConnector<HttpsConnector<T>>: Connect + Clone + Send + Sync + 'static,
{
    let mut tls = config.rustls_client_config()?;
    if pinned::is_needed(config) {
        tls.dangerous().set_certificate_verifier(Arc::new(Pinned::for_cluster(config)?));
    }
    let https = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .with_server_name_resolver(FixedServerNameResolver::new(pinned::server_name(config)?))
        .enable_http1();
    let mut connector = TimeoutConnector::new(match protocol {
        Protocol::Http1 => https.wrap_connector(transport),
        Protocol::Http2 => https.enable_http2().wrap_connector(transport),
    });
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let client = legacy::Client::builder(TokioExecutor::new())
        .pool_idle_timeout(None)
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_AFTER)
        .http2_keep_alive_timeout(PING_TIMEOUT)
        .http2_keep_alive_while_idle(true)
        .http2_initial_stream_window_size(STREAM_WINDOW_BYTES)
        .build(connector);
    // A server can also answer pings, and never begin to answer a watch.
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(TimeoutLayer::new(match protocol {
            Protocol::Http1 => Duration::MAX,
            Protocol::Http2 => PING_AFTER + PING_TIMEOUT,
        }))
        .option_layer(config.default_retry.then(|| RetryLayer::new(RetryPolicy::server_retry())))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(client);
    Ok(Client::new(service, &config.default_namespace))
}

/// Reads the token for each request, so a rotated token is used at once.
fn with_token_file(client: Client, path: String) -> Client {
    let namespace = client.default_namespace().to_owned();
    let send = move |mut request: Request<Body>| {
        // The path goes into the message because only an error's root cause is shown.
        let token =
            fs::read_to_string(&path).map_err(|error| anyhow!("cannot read {path}: {error}"));
        let client = client.clone();
        async move {
            let mut bearer = HeaderValue::try_from(format!("Bearer {}", token?.trim()))?;
            bearer.set_sensitive(true);
            request.headers_mut().insert(AUTHORIZATION, bearer);
            anyhow::Ok(client.send(request).await?)
        }
    };
    Client::new(service_fn(send), namespace)
}
