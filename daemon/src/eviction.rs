//! Ends a pod through the Eviction API, which honours disruption budgets.

use std::time::Duration;

use kube::Client;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::cluster::call;

pub const REFUSED: &str =
    "a disruption budget does not allow it, it is a static pod, or the API server is busy";
/// A budget refuses with 429, which kube's client takes for throttling, and retries for minutes.
const REFUSAL_TIME: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub enum Eviction {
    /// The pod is ending, or has gone.
    Begun,
    /// It may be tried again. [`REFUSED`] says why.
    Refused,
}

/// The UID spares a later pod of the same name.
pub async fn evict(
    client: &Client,
    namespace: &str,
    name: &str,
    uid: &str,
) -> anyhow::Result<Eviction> {
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": namespace, "name": name},
        "deleteOptions": {"preconditions": {"uid": uid}},
    });
    let request =
        http::Request::post(format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction"));
    let request = request
        .header("content-type", "application/json")
        .body(eviction.to_string().into_bytes())?;
    let attempt = async {
        match timeout(REFUSAL_TIME, client.request::<Value>(request)).await {
            Err(_) => Ok(Eviction::Refused),
            // A static pod's mirror has another UID, which is a conflict.
            Ok(Err(kube::Error::Api(status))) if [409, 429].contains(&status.code) => {
                Ok(Eviction::Refused)
            }
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => Ok(Eviction::Begun),
            Ok(outcome) => outcome.map(|_| Eviction::Begun),
        }
    };
    call(attempt).await
}
