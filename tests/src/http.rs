//! An HTTP client that checks certificates as the API server does, and a CA to issue them.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;

use http_body_util::{BodyExt as _, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::RUNTIME;

type Outcome = Result<Reply, Box<dyn Error>>;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// Plain HTTP, for the ops port.
pub fn get(addr: SocketAddr, path: &str) -> Reply {
    let request = Request::get(path).header("host", "localhost").body(Full::<Bytes>::default());
    let reply: Outcome = RUNTIME.block_on(async {
        let stream = TokioIo::new(TcpStream::connect(addr).await?);
        let (mut sender, connection) = http1::handshake(stream).await?;
        tokio::spawn(connection);
        read(sender.send_request(request?).await?).await
    });
    reply.unwrap()
}

impl Authority {
    pub fn generate() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test CA");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate and its key, in PEM.
    pub fn issue(&self, host: &str) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new([host.to_owned()]).unwrap();
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    /// Sends a request to `localhost`, trusting this CA alone. `protocol` is an ALPN name.
    pub fn send(&self, addr: SocketAddr, protocol: &str, request: Request<String>) -> Outcome {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone())?;
        let mut tls = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        tls.alpn_protocols = vec![protocol.into()];
        RUNTIME.block_on(async {
            let stream = TcpStream::connect(addr).await?;
            let tls = TlsConnector::from(Arc::new(tls));
            let stream = TokioIo::new(tls.connect("localhost".try_into()?, stream).await?);
            if protocol == "h2" {
                let (mut sender, connection) =
                    http2::handshake(TokioExecutor::new(), stream).await?;
                tokio::spawn(connection);
                read(sender.send_request(request).await?).await
            } else {
                let (mut sender, connection) = http1::handshake(stream).await?;
                tokio::spawn(connection);
                read(sender.send_request(request).await?).await
            }
        })
    }
}

async fn read(response: Response<Incoming>) -> Outcome {
    let (head, body) = response.into_parts();
    let body = String::from_utf8(body.collect().await?.to_bytes().into())?;
    Ok(Reply { status: head.status.as_u16(), headers: head.headers, body })
}
