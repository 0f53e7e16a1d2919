//! kube's client, with every kind of credential that kubectl knows.

use std::sync::Arc;

use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy;
use hyper_util::rt::TokioExecutor;
use kube::client::ConfigExt as _;
use kube::{Client, Config};
use rustls::crypto::aws_lc_rs;
use shardgate_daemon::cluster::CALL_DEADLINE;
use shardgate_daemon::pinned::{self, Pinned};
use tower::{BoxError, ServiceBuilder};

pub(crate) fn new(mut config: Config) -> anyhow::Result<Client> {
    config.connect_timeout = Some(CALL_DEADLINE);
    if !pinned::is_needed(&config) {
        return Ok(Client::try_from(config)?);
    }
    // kube takes the process's provider, and it is no fault if one is installed already.
    drop(aws_lc_rs::default_provider().install_default());
    let mut tls = config.rustls_client_config()?;
    tls.dangerous().set_certificate_verifier(Arc::new(Pinned::new(pinned::roots(&config))?));
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .with_server_name_resolver(FixedServerNameResolver::new(pinned::server_name(&config)?))
        .enable_http1()
        .build();
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).build(connector));
    Ok(Client::new(service, &config.default_namespace))
}
