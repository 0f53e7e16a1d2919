//! Writes on each pod which devices it holds, because tenants cannot read the plugin's status.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use shardgate_core::pod::{DEVICES, HeldDevice};
use shardgate_core::status::Holder;
use shardgate_k8s::api::call;
use shardgate_k8s::objects::Pod;
use shardgate_k8s::retry::{Backoff, LastError};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::node::NodeStatus;
use crate::observe::cluster::{Access, PodNames};

/// Each write makes the kubelet sync its pod again, which would slow a burst of pods that are
/// starting. So after the first few, writes are this far apart.
const PACE: Duration = Duration::from_secs(1);
/// How much unused time may be made up for, with writes that do not wait.
const MAX_CREDIT: Duration = Duration::from_secs(5);

/// A pod's namespace, name and UID.
type Key = (String, String, String);

/// Each value is written once. A pod's author may remove it, and would only hide it from themselves.
pub(crate) async fn annotate(
    access: Access,
    mut statuses: watch::Receiver<Arc<NodeStatus>>,
    pods: PodNames,
) {
    let (mut written, mut last_error, mut backoff) =
        (BTreeMap::new(), LastError::default(), Backoff::default());
    let mut next_write = Instant::now();
    loop {
        let wanted = held_devices(&statuses.borrow_and_update());
        written.retain(|key, _| wanted.contains_key(key));
        let mut outcome = Ok(());
        for (key, value) in wanted {
            if written.get(&key) != Some(&value) && pods.lacks_devices(&key.2, &value) {
                match write(&access, &key, &value).await {
                    Ok(()) => drop(written.insert(key, value)),
                    failure => outcome = failure,
                }
                next_write = (next_write + PACE).max(Instant::now() - MAX_CREDIT);
                sleep_until(next_write).await;
            }
        }
        if let Some(error) = last_error.news(&outcome) {
            tracing::warn!(%error, "cannot write {DEVICES} on a pod; trying again");
        }
        if outcome.is_err() {
            backoff.pause().await;
        } else if statuses.changed().await.is_ok() {
            backoff.reset();
        } else {
            return;
        }
    }
}

fn held_devices(status: &NodeStatus) -> BTreeMap<Key, String> {
    let mut by_pod = BTreeMap::<Key, Vec<HeldDevice>>::new();
    for device in status.devices.iter().map(|planned| &planned.layout.device) {
        let claims = status.holders.claims_on(device);
        for Holder { uid, namespace, pod, resource, ids } in status.holders.of(device) {
            by_pod.entry((namespace.clone(), pod.clone(), uid.clone())).or_default().push(
                HeldDevice {
                    resource: resource.clone(),
                    device: format!("{}/{}", device.vendor, device.index),
                    uuid: device.compact_uuid(),
                    model: device.model.clone(),
                    memory_mib: ids
                        .iter()
                        .filter_map(|id| claims.get(id)?.memory_mib)
                        .reduce(u64::saturating_add),
                },
            );
        }
    }
    by_pod.into_iter().map(|(key, devices)| (key, json!(devices).to_string())).collect()
}

async fn write(access: &Access, (namespace, name, uid): &Key, value: &str) -> anyhow::Result<()> {
    // The UID makes the patch fail on a later pod of the same name.
    let patch = Patch::Merge(json!({"metadata": {"uid": uid, "annotations": {DEVICES: value}}}));
    let pods = Api::<Pod>::namespaced(access.server.client.clone(), namespace);
    call(pods.patch(name, &PatchParams::default(), &patch)).await?;
    Ok(())
}
