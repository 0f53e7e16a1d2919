//! The places that a configuration is read from: a file, a ConfigMap, and a copy of the last good one.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use serde::{Deserialize, Serialize};
use shardgate_core::config::Config;
use shardgate_core::text;
use shardgate_core::view::View;
use shardgate_k8s::api::call;
use shardgate_k8s::watch::{ApiServer, await_answer};
use tokio::sync::watch;

use super::Loaded;
use crate::file::{self, Reloading};

/// The key under which a ConfigMap holds the configuration.
pub const KEY: &str = "config.yaml";

/// A configuration as it was written. The plugin stores one, so the fields keep their names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Document {
    /// The file or ConfigMap that it came from, as messages name it.
    pub origin: String,
    pub text: Arc<str>,
}

/// A valid configuration, or what is wrong with it and where.
pub(super) type ConfigEdit = Result<Loaded, String>;

impl Document {
    pub fn of_config_map(name: &str, text: &str) -> Self {
        Self { origin: format!("configmap/{name}"), text: text.into() }
    }

    /// The error names the origin, the line and the cause.
    pub fn parse(&self) -> Result<Config, String> {
        if self.text.len() as u64 > file::MAX_BYTES {
            return Err(format!("{} is over the limit of 1 MiB; shorten it", self.origin));
        }
        Config::parse(self.text.as_bytes()).map_err(|error| error.in_file(&self.origin))
    }

    pub(super) fn into_edit(self) -> ConfigEdit {
        self.parse().map(|config| Loaded::new(self, config))
    }
}

/// Names the ConfigMap in which the webhook keeps the last good configuration of this one.
pub fn last_good_name(config_map: &str) -> String {
    format!("{config_map}-last-good")
}

/// The configuration that a ConfigMap holds, if any.
pub fn text_of(config_map: ConfigMap) -> Option<String> {
    config_map.data?.remove(KEY)
}

pub(super) struct WatchedFile {
    origin: String,
    file: Reloading<String>,
}

impl WatchedFile {
    pub(super) fn new(path: &Path) -> Self {
        Self { origin: path.display().to_string(), file: Reloading::new(path, text::decode) }
    }

    /// Returns the file's content at the first call, and whenever it has changed.
    pub(super) fn poll(&mut self) -> Option<ConfigEdit> {
        let document = |text: String| Document { origin: self.origin.clone(), text: text.into() };
        Some(self.file.poll()?.map(document).and_then(Document::into_edit))
    }
}

pub(super) struct WatchedConfigMap {
    api: Api<ConfigMap>,
    name: String,
    view: watch::Receiver<View<Option<String>>>,
    seen: Option<String>,
}

impl WatchedConfigMap {
    /// Waits for the API server's first answer, but no longer than `limit`.
    pub(super) async fn open(server: &ApiServer, name: String, limit: Duration) -> Self {
        let api = Api::default_namespaced(server.client.clone());
        let mut view = server.follow_named(api.clone(), &name, text_of);
        await_answer(&mut view, limit).await;
        Self { api, name, view, seen: None }
    }

    /// Returns the ConfigMap's content if it has changed since the last call.
    pub(super) fn poll(&mut self) -> Option<ConfigEdit> {
        let latest = self.view.borrow().get(&self.name).cloned().flatten();
        if latest == self.seen {
            return None;
        }
        self.seen = latest;
        Some(Document::of_config_map(&self.name, self.seen.as_ref()?).into_edit())
    }

    pub(super) fn has_text(&self) -> bool {
        self.seen.is_some()
    }

    pub(super) async fn last_good(&self) -> Option<Document> {
        let name = last_good_name(&self.name);
        let copy = call(self.api.get(&name)).await;
        let copy = copy.inspect_err(|error| tracing::warn!(%error, "cannot read {name}")).ok()?;
        Some(Document::of_config_map(&name, &text_of(copy)?))
    }
}
