//! Reaches an API server that serves with its CA's own certificate.
//!
//! That is what `openssl req -x509` makes. Go clients such as kubectl accept it and rustls
//! does not, so without this we would fail on clusters where everything else works.

use std::sync::Arc;

use kube::Config;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// Whether this may be such a cluster.
pub fn is_needed(config: &Config) -> bool {
    server_name(config).is_ok_and(|host| roots(config).iter().any(|it| names(it, &host).is_ok()))
}

pub fn server_name(config: &Config) -> anyhow::Result<ServerName<'static>> {
    let host = config.tls_server_name.as_deref().or(config.cluster_url.host()).unwrap_or_default();
    Ok(host.trim_matches(['[', ']']).to_owned().try_into()?)
}

pub fn roots(config: &Config) -> Vec<CertificateDer<'static>> {
    config.root_cert.iter().flatten().cloned().map(CertificateDer::from).collect()
}

fn names(cert: &CertificateDer<'_>, host: &ServerName<'_>) -> Result<(), Error> {
    verify_server_name(&ParsedCertificate::try_from(cert)?, host)
}

/// The usual checks, except that a certificate which is itself a trusted root may be a CA.
#[derive(Debug)]
pub struct Pinned {
    roots: Vec<CertificateDer<'static>>,
    usual: Arc<WebPkiServerVerifier>,
}

impl Pinned {
    pub fn new(roots: Vec<CertificateDer<'static>>) -> anyhow::Result<Self> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let provider = aws_lc_rs::default_provider().into();
        Ok(Self {
            roots,
            usual: WebPkiServerVerifier::builder_with_provider(store.into(), provider).build()?,
        })
    }
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        cert: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.usual.verify_server_cert(cert, intermediates, host, ocsp, now) {
            Err(Error::InvalidCertificate(CertificateError::Other(_)))
                if self.roots.contains(cert) =>
            {
                names(cert, host).map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, cert, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, cert, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    fn ca(expires: i32) -> CertificateDer<'static> {
        let mut params = CertificateParams::new(["api".to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = date_time_ymd(expires, 1, 1);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().into()
    }

    #[test]
    fn accepts_only_the_root_itself_for_its_own_name_and_life() {
        let (root, expired) = (ca(3000), ca(2000));
        let pinned = Pinned::new(vec![root.clone(), expired.clone()]).unwrap();
        let accepts = |cert, host: &str| {
            pinned
                .verify_server_cert(cert, &[], &host.try_into().unwrap(), &[], UnixTime::now())
                .is_ok()
        };
        let stranger = ca(3000);
        assert!(accepts(&root, "api"));
        assert!(
            !accepts(&root, "other") && !accepts(&expired, "api") && !accepts(&stranger, "api")
        );
    }
}
