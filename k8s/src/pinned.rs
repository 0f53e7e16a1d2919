//! Verifies an API server whose serving certificate is its own CA.
//!
//! `openssl req -x509` makes such a certificate. Go clients such as kubectl accept it and rustls
//! does not, so without this verifier we would fail on clusters where everything else works.

use std::path::PathBuf;
use std::sync::Arc;

use kube::Config;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// Returns whether one of the cluster's CAs is issued for the API server's own name.
pub(crate) fn is_needed(config: &Config) -> bool {
    server_name(config)
        .is_ok_and(|host| roots(config).iter().any(|ca| check_name(ca, &host).is_ok()))
}

pub(crate) fn server_name(config: &Config) -> anyhow::Result<ServerName<'static>> {
    let host = config.tls_server_name.as_deref().or(config.cluster_url.host()).unwrap_or_default();
    Ok(host.trim_matches(['[', ']']).to_owned().try_into()?)
}

fn roots(config: &Config) -> Vec<CertificateDer<'static>> {
    config.root_cert.iter().flatten().cloned().map(CertificateDer::from).collect()
}

fn check_name(cert: &CertificateDer<'_>, host: &ServerName<'_>) -> Result<(), Error> {
    verify_server_name(&ParsedCertificate::try_from(cert)?, host)
}

/// Makes rustls's usual checks, but lets the server present one of the trusted roots itself.
#[derive(Debug)]
pub(crate) struct Pinned {
    roots: Vec<CertificateDer<'static>>,
    usual: Arc<WebPkiServerVerifier>,
    /// In a pod, the kubelet rewrites this file when the cluster's CA is rotated.
    ca_file: Option<PathBuf>,
}

impl Pinned {
    fn new(roots: Vec<CertificateDer<'static>>) -> anyhow::Result<Self> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let provider = aws_lc_rs::default_provider().into();
        let usual = WebPkiServerVerifier::builder_with_provider(store.into(), provider).build()?;
        Ok(Self { roots, usual, ca_file: None })
    }

    pub(crate) fn for_cluster(config: &Config) -> anyhow::Result<Self> {
        Ok(Self { ca_file: config.root_cert_file.clone(), ..Self::new(roots(config))? })
    }

    fn reloaded(&self) -> Option<Self> {
        let roots = CertificateDer::pem_file_iter(self.ca_file.as_ref()?).ok()?;
        Self::new(roots.flatten().collect()).ok()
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
        let reloaded = self.reloaded();
        let Self { roots, usual, .. } = reloaded.as_ref().unwrap_or(self);
        match usual.verify_server_cert(cert, intermediates, host, ocsp, now) {
            Err(Error::InvalidCertificate(CertificateError::Other(_))) if roots.contains(cert) => {
                check_name(cert, host).map(|()| ServerCertVerified::assertion())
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
        let root = ca(3000);
        let expired = ca(2000);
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
