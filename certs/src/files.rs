//! Serves a certificate from files that something else renews, such as cert-manager.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use shardgate_daemon::file::read;
use shardgate_daemon::last_error::LastError;

use crate::serving::{Loaded, Serving};

/// We poll because a Secret volume changes by swapping a symbolic link, which a watch would miss.
const POLL: Duration = Duration::from_secs(1);

/// Serves the pair in these files and follows renewals. An invalid pair leaves the last one in use.
pub fn from_files(cert: PathBuf, key: PathBuf) -> anyhow::Result<Arc<Serving>> {
    let load = move || {
        Loaded::from_pem(&read(&cert)?, &read(&key)?)
            .with_context(|| format!("cannot use {} with {}", cert.display(), key.display()))
    };
    let serving = Serving::new(load()?);
    tokio::spawn(follow(serving.clone(), load));
    Ok(serving)
}

async fn follow(serving: Arc<Serving>, load: impl Fn() -> anyhow::Result<Loaded>) {
    let mut last_error = LastError::default();
    loop {
        tokio::time::sleep(POLL).await;
        if let Some(error) = last_error.news(&load().map(|pair| serving.present(pair))) {
            tracing::warn!(%error, "keeping the last good certificate");
        }
    }
}
