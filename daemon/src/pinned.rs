//! Reaches an API server that serves with its CA's own certificate.
//!
//! That is what `openssl req -x509` makes. Go clients such as kubectl accept it and rustls
//! does not, so without this we would fail on clusters where everything else works.

use std::sync::Arc;

use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy;
use hyper_util::rt::TokioExecutor;
use kube::client::ConfigExt as _;
use kube::{Client, Config};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tower::{BoxError, ServiceBuilder};

/// A client for such a cluster. Absent for any other, which kube's own client serves.
pub(crate) fn client(config: &Config) -> anyhow::Result<Option<Client>> {
    let host = config.tls_server_name.as_deref().or(config.cluster_url.host()).unwrap_or_default();
    let Ok(host) = ServerName::try_from(host.trim_matches(['[', ']']).to_owned()) else {
        return Ok(None);
    };
    let roots =
        Vec::from_iter(config.root_cert.iter().flatten().cloned().map(CertificateDer::from));
    if !roots.iter().any(|root| names(root, &host).is_ok()) {
        return Ok(None);
    }
    // kube takes the process's provider, and it is no fault if one is installed already.
    drop(aws_lc_rs::default_provider().install_default());
    let mut tls = config.rustls_client_config()?;
    tls.dangerous().set_certificate_verifier(Arc::new(Pinned::new(roots)?));
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .with_server_name_resolver(FixedServerNameResolver::new(host))
        .enable_http1()
        .build();
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).build(connector));
    Ok(Some(Client::new(service, &config.default_namespace)))
}

fn names(cert: &CertificateDer<'_>, host: &ServerName<'_>) -> Result<(), Error> {
    verify_server_name(&ParsedCertificate::try_from(cert)?, host)
}

/// The usual checks, except that a certificate which is itself a trusted root may be a CA.
#[derive(Debug)]
struct Pinned {
    roots: Vec<CertificateDer<'static>>,
    usual: Arc<WebPkiServerVerifier>,
}

impl Pinned {
    fn new(roots: Vec<CertificateDer<'static>>) -> anyhow::Result<Self> {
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
