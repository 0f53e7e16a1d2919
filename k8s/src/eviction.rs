//! Ends a pod through the Eviction API, which honours disruption budgets.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;
use kube::{Api, Client, Config};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::api::{ApiError, call};
use crate::client;

pub const REFUSED: &str =
    "a disruption budget does not allow it, it is a static pod, or the API server is busy";

#[derive(Debug, PartialEq)]
pub enum Eviction {
    /// The pod is ending, or has gone.
    Begun,
    /// It may be tried again. [`REFUSED`] says why.
    Refused,
}

#[derive(Clone)]
pub struct Evictor {
    client: Client,
    labels: BTreeMap<&'static str, &'static str>,
    is_dry_run: bool,
}

impl Evictor {
    /// Makes a client of its own. A budget refuses with 429, which kube's usual client takes for
    /// throttling and retries for minutes.
    pub fn new(mut config: Config) -> anyhow::Result<Self> {
        config.default_retry = false;
        Ok(Self { client: client::new(config)?, labels: BTreeMap::new(), is_dry_run: false })
    }

    /// One that only asks whether an eviction would be accepted.
    pub fn dry_run(&self) -> Self {
        Self { is_dry_run: true, ..self.clone() }
    }

    /// Gives each Eviction a label, by which an admission policy can select it.
    pub fn labelled(mut self, key: &'static str) -> Self {
        self.labels.insert(key, "true");
        self
    }

    /// The UID spares a later pod of the same name.
    pub async fn evict(
        &self,
        namespace: &str,
        name: &str,
        uid: &str,
    ) -> Result<Eviction, ApiError> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name, "labels": self.labels},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        let params = PostParams { dry_run: self.is_dry_run, ..PostParams::default() };
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let request =
            pods.create_subresource::<_, IgnoredAny>("eviction", name, &params, &eviction);
        let Err(error) = call(request).await else { return Ok(Eviction::Begun) };
        match error.code() {
            Some(404) => Ok(Eviction::Begun),
            // A static pod's mirror has another UID, which is a conflict.
            Some(409 | 429) => Ok(Eviction::Refused),
            _ => Err(error),
        }
    }
}
