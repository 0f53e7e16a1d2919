//! Ends a pod through the Eviction API, which honours disruption budgets.

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, EvictParams, Preconditions};
use kube::{Api, Client, Config};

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

pub struct Evictor(Client);

impl Evictor {
    /// Makes a client of its own. A budget refuses with 429, which kube's usual client takes for
    /// throttling and retries for minutes.
    pub fn new(mut config: Config) -> anyhow::Result<Self> {
        config.default_retry = false;
        client::new(config).map(Self)
    }

    /// The UID spares a later pod of the same name.
    pub async fn evict(
        &self,
        namespace: &str,
        name: &str,
        uid: &str,
    ) -> Result<Eviction, ApiError> {
        let same_pod = Preconditions { uid: Some(uid.to_owned()), resource_version: None };
        let delete_options = Some(DeleteParams::default().preconditions(same_pod));
        let params = EvictParams { delete_options, ..EvictParams::default() };
        let pods = Api::<Pod>::namespaced(self.0.clone(), namespace);
        let Err(error) = call(pods.evict(name, &params)).await else { return Ok(Eviction::Begun) };
        match error.code() {
            Some(404) => Ok(Eviction::Begun),
            // A static pod's mirror has another UID, which is a conflict.
            Some(409 | 429) => Ok(Eviction::Refused),
            _ => Err(error),
        }
    }
}
