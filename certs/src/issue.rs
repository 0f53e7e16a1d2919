//! Issues, parses and verifies our own CAs and serving certificates.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier as _;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use time::OffsetDateTime;

use crate::serving::Chain;

/// Certificates are backdated by this much, as the API server's clock may be behind ours.
const CLOCK_SKEW: Duration = Duration::from_secs(300);

/// A certificate and its key in PEM. Parsing has checked that they match.
#[derive(Clone, PartialEq)]
pub(crate) struct Pair {
    pub(crate) cert: String,
    pub(crate) key: String,
    pub(crate) issued: OffsetDateTime,
    pub(crate) expires: OffsetDateTime,
}

impl Pair {
    pub(crate) fn authority(now: OffsetDateTime, life: Duration) -> anyhow::Result<Self> {
        let mut params = params("Shardgate webhook CA", now, life)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate()?;
        Self::parse(params.self_signed(&key)?.pem(), key.serialize_pem())
    }

    /// Signs a serving certificate for `host`.
    pub(crate) fn issue(
        &self,
        host: &str,
        now: OffsetDateTime,
        life: Duration,
    ) -> anyhow::Result<Self> {
        let mut params = params("Shardgate webhook", now, life)?;
        params.subject_alt_names = CertificateParams::new([host.to_owned()])?.subject_alt_names;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Two CAs of one name are trusted during a rotation, so clients need the signer's key ID.
        params.use_authority_key_identifier_extension = true;
        let issuer = Issuer::from_ca_cert_pem(&self.cert, KeyPair::from_pem(&self.key)?)?;
        let key = KeyPair::generate()?;
        Self::parse(params.signed_by(&key, &issuer)?.pem(), key.serialize_pem())
    }

    pub(crate) fn parse(cert: String, key: String) -> anyhow::Result<Self> {
        let expires = Chain::from_pem(cert.as_bytes(), key.as_bytes())?.expires;
        let der = CertificateDer::from_pem_slice(cert.as_bytes())?;
        let starts = x509_parser::parse_x509_certificate(&der)?.1.validity().not_before;
        let issued = starts.to_datetime().saturating_add(CLOCK_SKEW.try_into()?);
        Ok(Self { cert, key, issued, expires })
    }

    pub(crate) fn load(&self) -> anyhow::Result<Chain> {
        Chain::from_pem(self.cert.as_bytes(), self.key.as_bytes())
    }

    /// Returns when renewal is due, which is after two thirds of the lifetime.
    pub(crate) fn renewal(&self) -> OffsetDateTime {
        self.issued + (self.expires - self.issued) * 2 / 3
    }

    /// Checks this certificate as a client that trusts `bundle` would.
    pub(crate) fn verify(
        &self,
        bundle: &str,
        host: &str,
        now: OffsetDateTime,
    ) -> anyhow::Result<()> {
        let mut roots = RootCertStore::empty();
        roots
            .add_parsable_certificates(CertificateDer::pem_slice_iter(bundle.as_bytes()).flatten());
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build()?;
        let now = UnixTime::since_unix_epoch(Duration::from_secs(now.unix_timestamp().try_into()?));
        let leaf = CertificateDer::from_pem_slice(self.cert.as_bytes())?;
        verifier.verify_server_cert(&leaf, &[], &ServerName::try_from(host)?, &[], now)?;
        Ok(())
    }
}

fn params(name: &str, now: OffsetDateTime, life: Duration) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = now - CLOCK_SKEW;
    params.not_after = now.checked_add(life.try_into()?).context("the lifetime is too long")?;
    Ok(params)
}
