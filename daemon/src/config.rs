//! The configuration of a running server, which follows edits.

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

use crate::cluster::{self, View};
use crate::file::Reloading;
use crate::ops::metric;

/// Where a ConfigMap has the file.
pub const KEY: &str = "config.yaml";
const POLL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loaded {
    /// The last one that could be read.
    pub config: Arc<Config>,
    /// What to call its file in a message.
    pub origin: String,
    /// What is wrong with the latest edit.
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
    /// The message for a mistake in a rule. The built-in rule has no line.
    pub fn locate(&self, mistake: &FileError) -> String {
        mistake.line.map_or(mistake.cause.clone(), |_| mistake.in_file(&self.origin))
    }
}

/// Reads the configuration once.
pub fn load(path: Option<&Path>) -> anyhow::Result<Loaded> {
    Ok(open(path)?.1)
}

/// Follows the file, or the ConfigMap from which it is mounted while that can be read: the
/// kubelet takes a minute to pass an edit on.
pub async fn follow(
    path: Option<&Path>,
    config_map: Option<(Client, String)>,
) -> anyhow::Result<watch::Receiver<Loaded>> {
    let (file, first) = open(path)?;
    let (sender, receiver) = watch::channel(first);
    let mut config_map = config_map.map(|(client, name)| {
        let text = |it: ConfigMap| it.data.and_then(|mut data| data.remove(KEY));
        (cluster::follow_named(Api::default_namespaced(client), &name, text), name)
    });
    let mut applied = None;
    // Starting on the older file could undo an edit that is half-way through.
    if let Some((view, name)) = &mut config_map {
        drop(tokio::time::timeout(POLL, view.wait_for(|view| *view != View::Pending)).await);
        if let Some(Some(text)) = view.borrow().get(name) {
            apply_mapped(&sender, name, text);
            applied = Some(text.clone());
        }
    }
    if file.is_some() || config_map.is_some() {
        tokio::spawn(poll(file, config_map, applied, sender));
    }
    Ok(receiver)
}

fn open(path: Option<&Path>) -> anyhow::Result<(Option<Reloading<Config>>, Loaded)> {
    let Some(path) = path else { return Ok(Default::default()) };
    let (file, config) = Reloading::open(path, Config::parse)?;
    Ok((
        Some(file),
        Loaded { config: config.into(), origin: path.display().to_string(), ..Loaded::default() },
    ))
}

async fn poll(
    mut file: Option<Reloading<Config>>,
    config_map: Option<(watch::Receiver<View<Option<String>>>, String)>,
    mut mapped: Option<String>,
    loaded: watch::Sender<Loaded>,
) {
    let path = loaded.borrow().origin.clone();
    let mut edit = None;
    while !loaded.is_closed() {
        tokio::time::sleep(POLL).await;
        let text = config_map
            .as_ref()
            .and_then(|(view, name)| Some((name, view.borrow().get(name)?.clone()?)));
        if let Some((name, text)) = text.as_ref().filter(|it| Some(&it.1) != mapped.as_ref()) {
            apply_mapped(&loaded, name, text);
        }
        mapped = text.map(|(_, text)| text);
        // An edit counts once it has stood for a moment: a file being saved is empty at first.
        match file.as_mut().and_then(Reloading::poll) {
            Some(newer) => edit = Some(newer),
            None => edit
                .take()
                .filter(|_| mapped.is_none())
                .into_iter()
                .for_each(|it| apply(&loaded, it, path.clone())),
        }
    }
}

fn apply_mapped(loaded: &watch::Sender<Loaded>, name: &str, text: &str) {
    let origin = format!("configmap/{name}");
    apply(loaded, Config::parse(text.as_bytes()).map_err(|error| error.in_file(&origin)), origin);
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
