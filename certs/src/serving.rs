//! Holds the certificate in use, which can be swapped while TLS handshakes read it.

use std::sync::Arc;

use anyhow::{Context as _, anyhow, ensure};
use arc_swap::{ArcSwap, ArcSwapOption};
use futures_util::future::BoxFuture;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{Error, InconsistentKeys, ServerConfig};
use time::OffsetDateTime;

pub struct Certificate {
    pub serving: Arc<Serving>,
    /// Keeps `serving` up to date while it is polled, and never ends.
    pub renewal: BoxFuture<'static, ()>,
}

#[derive(Debug)]
pub struct Serving {
    current: ArcSwap<Chain>,
    waiting_for: ArcSwapOption<String>,
}

/// A chain and the key that belongs to it.
#[derive(Debug)]
pub(crate) struct Chain {
    key: Arc<CertifiedKey>,
    pub(crate) expires: OffsetDateTime,
}

impl Serving {
    /// Returns TLS settings that always present the current certificate.
    pub fn tls_config(self: Arc<Self>) -> anyhow::Result<ServerConfig> {
        let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(self);
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(config)
    }

    pub fn expires(&self) -> OffsetDateTime {
        self.current.load().expires
    }

    /// The error says why the API server cannot trust this certificate.
    pub fn ready(&self) -> Result<(), String> {
        if self.expires() < OffsetDateTime::now_utc() {
            return Err("the certificate has expired; renew it".to_owned());
        }
        self.waiting_for.load().as_deref().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn new(first: Chain) -> Arc<Self> {
        Arc::new(Self { current: ArcSwap::from_pointee(first), waiting_for: None.into() })
    }

    pub(crate) fn present(&self, next: Chain) {
        if next.key.cert != self.current.load().key.cert {
            tracing::info!(expires = %next.expires, "presenting a new certificate");
            self.current.store(Arc::new(next));
        }
    }

    pub(crate) fn set_waiting(&self, reason: Option<String>) {
        self.waiting_for.store(reason.map(Arc::new));
    }
}

impl ResolvesServerCert for Serving {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.load().key.clone())
    }
}

impl Chain {
    pub(crate) fn from_pem(chain: &[u8], key: &[u8]) -> anyhow::Result<Self> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain)
            .collect::<Result<_, _>>()
            .context("the certificate is not valid PEM")?;
        ensure!(!chain.is_empty(), "the certificate file has no `BEGIN CERTIFICATE` block");
        let (_, leaf) =
            x509_parser::parse_x509_certificate(&chain[0]).context("the certificate is damaged")?;
        let expires = leaf.validity().not_after.to_datetime();
        let key = PrivateKeyDer::from_pem_slice(key)
            .context("the key file has no unencrypted `BEGIN PRIVATE KEY` block")?;
        match CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider()) {
            Ok(key) => Ok(Self { key: Arc::new(key), expires }),
            Err(Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {
                Err(anyhow!("the key does not belong to the certificate; supply a matching pair"))
            }
            Err(error) => Err(error.into()),
        }
    }
}
