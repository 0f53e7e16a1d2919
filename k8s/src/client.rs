//! Builds kube's client for the servers and for the kubectl plugin.
//!
//! It adds two things that kubectl accepts and kube does not: an API server whose serving
//! certificate is its own CA, and a token file that ends in a newline.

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
use tower::{BoxError, Service, ServiceBuilder, service_fn};

use crate::pinned::{self, Pinned};

/// This bounds a watch's connection. A call reaches its own, shorter deadline first.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(6);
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

/// Returns a client for `config`. Sends no request.
pub fn new(mut config: Config) -> anyhow::Result<Client> {
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    if let Some(path) = config.auth_info.token_file.take_if(|path| path != SERVICE_ACCOUNT_TOKEN) {
        config.auth_info.token = None;
        return Ok(with_token_file(new(config)?, path));
    }
    if !pinned::is_needed(&config) {
        return Ok(Client::try_from(config)?);
    }
    // kube uses the process's default provider. An error only means that there is one already.
    drop(aws_lc_rs::default_provider().install_default());
    let Some(url) = &config.proxy_url else {
        let mut direct = HttpConnector::new();
        direct.enforce_http(false);
        return pinned_client(&config, direct);
    };
    let proxy = Matcher::builder().all(url.to_string()).build().intercept(&config.cluster_url);
    let proxy = proxy
        .filter(|proxy| matches!(proxy.uri().scheme_str(), Some("http" | "https")))
        .context("the proxy's address must start with http:// or https://")?;
    let mut tunnel = Tunnel::new(proxy.uri().clone(), config.rustls_https_connector()?);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    pinned_client(&config, tunnel)
}

/// kube's builder takes no certificate verifier, so this stacks kube's layers on one that does.
fn pinned_client<T>(config: &Config, transport: T) -> anyhow::Result<Client>
where
    HttpsConnector<T>:
        Service<Uri, Response: Read + Write + Send + Unpin, Error = BoxError, Future: Send> + Send,
    TimeoutConnector<HttpsConnector<T>>: Connect + Clone + Send + Sync + 'static,
{
    let mut tls = config.rustls_client_config()?;
    tls.dangerous().set_certificate_verifier(Arc::new(Pinned::for_cluster(config)?));
    let https = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .with_server_name_resolver(FixedServerNameResolver::new(pinned::server_name(config)?))
        .enable_http1()
        .wrap_connector(transport);
    let mut connector = TimeoutConnector::new(https);
    connector.set_connect_timeout(config.connect_timeout);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.default_retry.then(|| RetryLayer::new(RetryPolicy::server_retry())))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(
            legacy::Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .build(connector),
        );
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
