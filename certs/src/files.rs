//! Serves a certificate from files that something else renews, such as cert-manager.

use std::future::ready;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context as _;
use shardgate_daemon::file::read;
use shardgate_k8s::retry::{Backoff, Next, keep};

use crate::serving::{Certificate, Chain, Serving};

/// We poll because a Secret volume changes by swapping a symbolic link, which a watch would miss.
const POLL: Duration = Duration::from_secs(1);

/// Serves the pair in these files and follows renewals. An invalid pair leaves the last one in use.
pub fn from_files(cert: PathBuf, key: PathBuf) -> anyhow::Result<Certificate> {
    let load = move || {
        Chain::from_pem(&read(&cert)?, &read(&key)?)
            .with_context(|| format!("cannot use {} with {}", cert.display(), key.display()))
    };
    let serving = Serving::new(load()?);
    let presented = serving.clone();
    let reload =
        move || ready(load().map(|chain| presented.present(chain)).map(|()| Next::Within(POLL)));
    let renewal =
        keep("keeping the last good certificate", Backoff::new(POLL, POLL), Vec::new(), reload);
    Ok(Certificate { serving, renewal: Box::pin(renewal) })
}
