//! The servers' way to the API server.
//!
//! kube's own also runs credential plugins, and brings regular expressions and a connection pool
//! for a seventh of a binary. Calls are rare here, so each has a connection of its own and reads
//! the credentials afresh, which is all that their rotation needs.

use std::fs;
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use http::header::{AUTHORIZATION, HOST};
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ConfigExt as _};
use kube::config::AuthInfo;
use kube::{Client, Config};
use rustls::ClientConfig;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use secrecy::ExposeSecret as _;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tower::{BoxError, ServiceBuilder};

use crate::cluster::CALL_DEADLINE;
use crate::pinned::{self, Pinned};

/// A client for the cluster that `KUBECONFIG` names or that we run in. Sends no request.
pub async fn connect() -> anyhow::Result<Client> {
    client(Config::infer().await?)
}

fn client(config: Config) -> anyhow::Result<Client> {
    let AuthInfo { exec, auth_provider, username, impersonate, .. } = &config.auth_info;
    ensure!(
        exec.is_none() && auth_provider.is_none() && username.is_none() && impersonate.is_none(),
        "the kubeconfig's user must have a token or a client certificate, and nothing else"
    );
    ensure!(
        config.cluster_url.scheme_str() == Some("https") && config.root_cert.is_some(),
        "the kubeconfig's cluster must have an https address and a certificate-authority"
    );
    if config.proxy_url.is_some() {
        tracing::warn!("not using the proxy; the API server is called directly");
    }
    let (namespace, base) = (config.default_namespace.clone(), config.base_uri_layer());
    let config = Arc::new(config);
    let service = ServiceBuilder::new()
        .layer(base)
        .retry(RetryPolicy::server_retry())
        .map_err(BoxError::from)
        .service_fn(move |request| send(config.clone(), request));
    Ok(Client::new(service, namespace))
}

async fn send(
    config: Arc<Config>,
    mut request: Request<Body>,
) -> anyhow::Result<Response<Incoming>> {
    let url = &config.cluster_url;
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let dial = async {
        let stream = TcpStream::connect((host, url.port_u16().unwrap_or(443))).await?;
        stream.set_nodelay(true)?;
        let tls = TlsConnector::from(Arc::new(tls(&config)?));
        anyhow::Ok(tls.connect(pinned::server_name(&config)?, stream).await?)
    };
    let stream = timeout(CALL_DEADLINE, dial).await;
    let stream = stream.map_err(|_| anyhow!("the API server did not answer"))??;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);

    *request.uri_mut() = request.uri().path_and_query().map_or("/", |it| it.as_str()).parse()?;
    request.headers_mut().insert(HOST, url.authority().map_or(host, |it| it.as_str()).parse()?);
    if let Some(token) = token(&config.auth_info)? {
        request.headers_mut().insert(AUTHORIZATION, format!("Bearer {}", token.trim()).parse()?);
    }
    Ok(sender.send_request(request).await?)
}

fn token(user: &AuthInfo) -> anyhow::Result<Option<String>> {
    match &user.token_file {
        Some(path) => Ok(Some(String::from_utf8(read(path)?)?)),
        None => Ok(user.token.as_ref().map(|it| it.expose_secret().to_owned())),
    }
}

fn tls(config: &Config) -> anyhow::Result<ClientConfig> {
    let roots = match &config.root_cert_file {
        Some(path) => certificates(&read(&path.to_string_lossy())?)?,
        None => pinned::roots(config),
    };
    let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Pinned::new(roots)?));
    let user = &config.auth_info;
    let chain = pem(user.client_certificate_data.as_deref(), user.client_certificate.as_deref())?;
    let key = pem(
        user.client_key_data.as_ref().map(|it| it.expose_secret()),
        user.client_key.as_deref(),
    )?;
    let Some((chain, key)) = chain.zip(key) else { return Ok(builder.with_no_client_auth()) };
    Ok(builder
        .with_client_auth_cert(certificates(&chain)?, PrivateKeyDer::from_pem_slice(&key)?)?)
}

fn pem(inline: Option<&str>, path: Option<&str>) -> anyhow::Result<Option<Vec<u8>>> {
    match inline {
        Some(encoded) => Ok(Some(STANDARD.decode(encoded.trim())?)),
        None => path.map(read).transpose(),
    }
}

fn certificates(pem: &[u8]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    Ok(CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>()?)
}

/// The path is part of the one message, since only an error's root cause is shown.
fn read(path: &str) -> anyhow::Result<Vec<u8>> {
    fs::read(path).map_err(|error| anyhow!("cannot read {path}: {error}"))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;

    use hyper::server::conn::http1::Builder;
    use hyper::service::service_fn;
    use rustls::server::WebPkiClientVerifier;
    use rustls::{RootCertStore, ServerConfig};
    use tokio::net::TcpListener;
    use tokio_rustls::TlsAcceptor;

    use super::*;

    /// Serves those who show its own certificate, and answers with their token. It is busy at first.
    async fn serve(listener: TcpListener, pair: rcgen::CertifiedKey<rcgen::KeyPair>) {
        let (mut roots, provider) =
            (RootCertStore::empty(), Arc::new(aws_lc_rs::default_provider()));
        roots.add(pair.cert.der().clone()).unwrap();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let tls = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap();
        let tls = tls.with_client_cert_verifier(clients.build().unwrap());
        let tls = tls.with_single_cert(vec![pair.cert.der().clone()], pair.signing_key.into());
        let tls = TlsAcceptor::from(Arc::new(tls.unwrap()));
        let echo = service_fn(async |it: Request<Incoming>| {
            static IS_BUSY: AtomicBool = AtomicBool::new(true);
            let status = if IS_BUSY.swap(false, Relaxed) { 429 } else { 200 };
            Response::builder().status(status).body(format!(
                "{} {:?}",
                it.uri(),
                it.headers()[AUTHORIZATION]
            ))
        });
        loop {
            if let Ok(stream) = tls.accept(listener.accept().await.unwrap().0).await {
                tokio::spawn(Builder::new().serve_connection(TokioIo::new(stream), echo));
            }
        }
    }

    #[tokio::test]
    async fn shows_its_certificate_retries_and_follows_a_new_token_and_ca() {
        let pair = || rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let (ours, directory) = (pair(), tempfile::tempdir().unwrap());
        let write = |name: &str, text: &str| {
            fs::write(directory.path().join(name), text).unwrap();
            directory.path().join(name).display().to_string()
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}/prefix", listener.local_addr().unwrap());
        let mut config = Config::new(url.parse().unwrap());
        config.root_cert = Some(Vec::new());
        config.root_cert_file = Some(write("ca", &pair().cert.pem()).into());
        config.auth_info.token_file = Some(write("token", "first\n"));
        config.auth_info.client_certificate_data = Some(STANDARD.encode(ours.cert.pem()));
        config.auth_info.client_key = Some(write("key", &ours.signing_key.serialize_pem()));
        let (client, ca) = (client(config).unwrap(), ours.cert.pem());
        tokio::spawn(serve(listener, ours));

        let ask = || client.request_text(Request::get("/a?b").body(Vec::new()).unwrap());
        let refusal = crate::cluster::call(ask()).await.unwrap_err().to_string();
        assert!(refusal.contains("invalid peer certificate"), "{refusal}");
        write("ca", &ca);
        assert_eq!(ask().await.unwrap(), r#"/prefix/a?b "Bearer first""#);
        write("token", "second");
        assert_eq!(ask().await.unwrap(), r#"/prefix/a?b "Bearer second""#);
    }
}
