//! Loads a server's configuration and follows edits. An invalid edit never replaces a valid one.

mod source;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::anyhow;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use shardgate_core::config::Config;
use shardgate_core::text::FileError;
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;
use tokio::time::sleep;

use self::source::{ConfigEdit, WatchedConfigMap, WatchedFile};
pub use self::source::{Document, KEY, last_good_name, text_of};
use crate::ops::metric;

const POLL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loaded {
    /// The latest configuration that was valid.
    pub config: Arc<Config>,
    /// Its text, from which a later start can restore it.
    pub document: Document,
    /// The reason why the latest edit was rejected, if it was.
    pub rejected: Option<String>,
    pub reloads: Reloads,
}

/// How many edits have been read since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reloads {
    accepted: u64,
    rejected: u64,
}

pub struct ConfigMetrics {
    accepted: Gauge,
    reloads: Family<[(&'static str, &'static str); 1], Counter>,
}

impl ConfigMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        Self {
            accepted: metric(registry, "config_accepted", "Whether the latest edit is in use"),
            reloads: metric(registry, "config_reloads", "Edits that were read, by outcome"),
        }
    }

    pub fn refresh(&self, in_use: bool, Reloads { accepted, rejected }: Reloads) {
        self.accepted.set(in_use.into());
        for (outcome, count) in [("accepted", accepted), ("rejected", rejected)] {
            self.reloads.get_or_create(&[("outcome", outcome)]).inner().store(count, Relaxed);
        }
    }
}

impl Loaded {
    /// Formats an error in a rule with its file and line. The built-in rule has neither.
    pub fn locate(&self, mistake: &FileError) -> String {
        mistake.line.map_or(mistake.cause.clone(), |_| mistake.in_file(&self.document.origin))
    }

    /// Takes up a last good configuration. Returns `None` if it cannot be read.
    pub fn restore(document: Document) -> Option<Self> {
        let config = Config::parse_stored(&document.text).ok()?;
        Some(Self::new(document, config))
    }

    fn new(document: Document, config: Config) -> Self {
        Self { config: config.into(), document, ..Self::default() }
    }

    fn apply(&mut self, edit: ConfigEdit) {
        match edit {
            Ok(mut new) => {
                new.reloads = self.reloads;
                if new.config != self.config {
                    tracing::info!(origin = %new.document.origin, "read an edited configuration");
                    new.reloads.accepted += 1;
                }
                *self = new;
            }
            Err(error) => {
                tracing::error!(%error, "keeping the last good configuration");
                self.reloads.rejected += 1;
                self.rejected = Some(error);
            }
        }
    }
}

/// Reads the configuration once.
pub fn load(path: Option<&Path>) -> anyhow::Result<Loaded> {
    let edit = path.and_then(|path| WatchedFile::new(path).poll()).transpose();
    Ok(edit.map_err(|error| anyhow!(error))?.unwrap_or_default())
}

/// Follows edits of the configuration. While the ConfigMap can be read it overrides the file that
/// is mounted from it, because the kubelet takes a minute to update that file.
///
/// If the configuration is invalid from the start, this begins with `last_good`, or else with the
/// copy that the webhook keeps in the cluster. It fails only if there is no valid one at all.
pub async fn follow(
    path: Option<&Path>,
    server: Option<&ApiServer>,
    config_map: Option<String>,
    mut last_good: Option<Loaded>,
) -> anyhow::Result<watch::Receiver<Loaded>> {
    let mut file = path.map(WatchedFile::new);
    // The file may be older than the ConfigMap, and starting on it could undo an edit in progress.
    let mut config_map = match server.zip(config_map) {
        Some((server, name)) => Some(WatchedConfigMap::open(server, name, POLL).await),
        None => None,
    };
    let mounted = file.as_mut().and_then(WatchedFile::poll);
    let first = match config_map.as_mut().and_then(WatchedConfigMap::poll).or(mounted.clone()) {
        None => Loaded::default(),
        Some(Ok(valid)) => valid,
        Some(Err(error)) => {
            if last_good.is_none()
                && let Some(config_map) = &config_map
            {
                last_good = config_map.last_good().await.and_then(Loaded::restore);
            }
            let last_good = last_good.or(mounted.and_then(Result::ok));
            let mut current = last_good.ok_or_else(|| anyhow!("{error}"))?;
            current.apply(Err(error));
            current
        }
    };
    let (sender, receiver) = watch::channel(first);
    if file.is_some() || config_map.is_some() {
        tokio::spawn(poll(file, config_map, sender));
    }
    Ok(receiver)
}

async fn poll(
    mut file: Option<WatchedFile>,
    mut config_map: Option<WatchedConfigMap>,
    current: watch::Sender<Loaded>,
) {
    let mut pending = None;
    while !current.is_closed() {
        sleep(POLL).await;
        let mut edit = config_map.as_mut().and_then(WatchedConfigMap::poll);
        let is_overridden = config_map.as_ref().is_some_and(WatchedConfigMap::has_text);
        // A file that is being saved is empty at first, so an edit must last for one more poll.
        if let Some(unsettled) = file.as_mut().and_then(WatchedFile::poll) {
            pending = Some(unsettled);
        } else if let Some(settled) = pending.take()
            && !is_overridden
        {
            edit = edit.or(Some(settled));
        }
        if let Some(edit) = edit {
            current.send_modify(|current| current.apply(edit));
        }
    }
}
