//! The client's credentials, checked by a server that demands them.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use http::header::AUTHORIZATION;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use kube::Config;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, CertifiedKey, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::CertificateDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use shardgate_k8s::eviction::{Eviction, Evictor};
use shardgate_k8s::{api, client};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// Accepts only clients whose certificate `ca` vouches for, and echoes their path and token.
/// The first request gets a 429.
async fn serve(listener: TcpListener, pair: CertifiedKey<KeyPair>, ca: CertificateDer<'static>) {
    let mut roots = RootCertStore::empty();
    let provider = Arc::new(aws_lc_rs::default_provider());
    roots.add(ca).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let tls = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap();
    let tls = tls.with_client_cert_verifier(clients.build().unwrap());
    let tls = tls.with_single_cert(vec![pair.cert.der().clone()], pair.signing_key.into());
    let tls = TlsAcceptor::from(Arc::new(tls.unwrap()));
    let is_busy: &AtomicBool = Box::leak(Box::new(true.into()));
    let echo = service_fn(move |request: Request<Incoming>| async move {
        let status = if is_busy.swap(false, Relaxed) { 429 } else { 200 };
        Response::builder().status(status).body(format!(
            "{} {:?}",
            request.uri(),
            request.headers()[AUTHORIZATION]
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
    let ours = pair();
    let directory = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        fs::write(directory.path().join(name), text).unwrap();
        directory.path().join(name).display().to_string()
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}/prefix", listener.local_addr().unwrap());
    let mut config = Config::new(url.parse().unwrap());
    let outdated = pair().cert;
    config.root_cert = Some(vec![outdated.der().to_vec()]);
    config.root_cert_file = Some(write("ca", &outdated.pem()).into());
    config.auth_info.token_file = Some(write("token", "first\n"));
    config.auth_info.client_certificate_data = Some(STANDARD.encode(ours.cert.pem()));
    config.auth_info.client_key = Some(write("key", &ours.signing_key.serialize_pem()));
    let client = client::new(config).unwrap();
    let ca = ours.cert.pem();
    let trusted = ours.cert.der().clone();
    tokio::spawn(serve(listener, ours, trusted));

    let ask = || client.request_text(Request::get("/a?b").body(Vec::new()).unwrap());
    let refusal = api::call(ask()).await.unwrap_err().to_string();
    assert!(refusal.contains("invalid peer certificate"), "{refusal}");
    write("ca", &ca);
    assert_eq!(ask().await.unwrap(), r#"/prefix/a?b "Bearer first""#);
    write("token", "second");
    assert_eq!(ask().await.unwrap(), r#"/prefix/a?b "Bearer second""#);
}

#[tokio::test]
async fn follows_a_new_token_where_the_ca_is_separate_from_the_serving_certificate() {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let signing_key = KeyPair::generate().unwrap();
    let params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    let cert = params.signed_by(&signing_key, &ca).unwrap();

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let token = tempfile::NamedTempFile::new().unwrap();
    let mut config = Config::new(url.parse().unwrap());
    config.root_cert = Some(vec![ca.der().to_vec()]);
    config.auth_info.token_file = Some(token.path().display().to_string());
    config.auth_info.client_certificate_data = Some(STANDARD.encode(cert.pem()));
    config.auth_info.client_key_data = Some(STANDARD.encode(signing_key.serialize_pem()).into());
    let client = client::new(config).unwrap();
    tokio::spawn(serve(listener, CertifiedKey { cert, signing_key }, ca.der().clone()));

    for text in ["first", "second"] {
        fs::write(&token, format!("{text}\n")).unwrap();
        let reply = client.request_text(Request::get("/a").body(Vec::new()).unwrap()).await;
        assert_eq!(reply.unwrap(), format!(r#"/a "Bearer {text}""#));
    }
}

#[tokio::test]
async fn a_refused_eviction_is_not_taken_for_throttling() {
    let ours = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let mut config = Config::new(url.parse().unwrap());
    let ca = ours.cert.der().clone();
    config.root_cert = Some(vec![ca.to_vec()]);
    config.auth_info.token = Some("token".into());
    config.auth_info.client_certificate_data = Some(STANDARD.encode(ours.cert.pem()));
    config.auth_info.client_key_data =
        Some(STANDARD.encode(ours.signing_key.serialize_pem()).into());
    tokio::spawn(serve(listener, ours, ca));
    let outcome = Evictor::new(config).unwrap().evict("team", "pod", "uid").await;
    assert_eq!(outcome.unwrap(), Eviction::Refused);
}
