//! Loads a server's configuration and follows edits. An invalid edit never replaces a valid one.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use shardgate_core::config::Config;
use shardgate_core::text::FileError;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::cluster::{self, View};
use crate::file::Reloading;
use crate::ops::metric;

/// The key under which a ConfigMap holds the configuration.
pub const KEY: &str = "config.yaml";
const POLL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loaded {
    /// The latest configuration that was valid.
    pub config: Arc<Config>,
    /// The file or ConfigMap that it came from, as messages name it.
    pub origin: String,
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
        mistake.line.map_or(mistake.cause.clone(), |_| mistake.in_file(&self.origin))
    }
}

/// Reads the configuration once.
pub fn load(path: Option<&Path>) -> anyhow::Result<Loaded> {
    Ok(open(path)?.1)
}

/// Follows edits of the configuration. While the ConfigMap can be read it overrides the file that
/// is mounted from it, because the kubelet takes a minute to update that file.
pub async fn follow(
    path: Option<&Path>,
    config_map: Option<(Client, String)>,
) -> anyhow::Result<watch::Receiver<Loaded>> {
    let (file, first) = open(path)?;
    let (sender, receiver) = watch::channel(first);
    let mut config_map = config_map.map(|(client, name)| WatchedConfigMap::new(client, name));
    // The file may be older than the ConfigMap, and starting on it could undo an edit in progress.
    if let Some(config_map) = &mut config_map {
        drop(timeout(POLL, config_map.view.wait_for(|view| *view != View::Pending)).await);
        config_map.sync(&sender);
    }
    if file.is_some() || config_map.is_some() {
        tokio::spawn(poll(file, config_map, sender));
    }
    Ok(receiver)
}

fn open(path: Option<&Path>) -> anyhow::Result<(Option<Reloading<Config>>, Loaded)> {
    let Some(path) = path else { return Ok(Default::default()) };
    let (file, config) = Reloading::open(path, Config::parse)?;
    let origin = path.display().to_string();
    Ok((Some(file), Loaded { config: config.into(), origin, ..Loaded::default() }))
}

async fn poll(
    mut file: Option<Reloading<Config>>,
    mut config_map: Option<WatchedConfigMap>,
    loaded: watch::Sender<Loaded>,
) {
    let path = loaded.borrow().origin.clone();
    let mut pending = None;
    while !loaded.is_closed() {
        sleep(POLL).await;
        let is_overridden = config_map.as_mut().is_some_and(|source| source.sync(&loaded));
        // A file that is being saved is empty at first, so an edit must last for one more poll.
        if let Some(edit) = file.as_mut().and_then(Reloading::poll) {
            pending = Some(edit);
        } else if let Some(edit) = pending.take().filter(|_| !is_overridden) {
            apply(&loaded, edit, path.clone());
        }
    }
}

struct WatchedConfigMap {
    name: String,
    view: watch::Receiver<View<Option<String>>>,
    applied: Option<String>,
}

impl WatchedConfigMap {
    fn new(client: Client, name: String) -> Self {
        let text = |config_map: ConfigMap| config_map.data?.remove(KEY);
        let view = cluster::follow_named(Api::default_namespaced(client), &name, text);
        Self { name, view, applied: None }
    }

    /// Applies the ConfigMap's text if it has changed. Returns whether there is any text.
    fn sync(&mut self, loaded: &watch::Sender<Loaded>) -> bool {
        let latest = self.view.borrow().get(&self.name).cloned().flatten();
        if let Some(text) = latest.as_ref().filter(|_| latest != self.applied) {
            let origin = format!("configmap/{}", self.name);
            let edit = Config::parse(text.as_bytes()).map_err(|error| error.in_file(&origin));
            apply(loaded, edit, origin);
        }
        self.applied = latest;
        self.applied.is_some()
    }
}

fn apply(loaded: &watch::Sender<Loaded>, edit: Result<Config, String>, origin: String) {
    loaded.send_modify(|loaded| match edit {
        Ok(config) => {
            if config != *loaded.config {
                tracing::info!(%origin, "read an edited configuration");
                loaded.reloads.accepted += 1;
            }
            *loaded = Loaded { config: config.into(), origin, rejected: None, ..*loaded };
        }
        Err(error) => {
            tracing::error!(%error, "keeping the last good configuration");
            loaded.reloads.rejected += 1;
            loaded.rejected = Some(error);
        }
    });
}
