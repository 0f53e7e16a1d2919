//! Writes on each pod which devices it holds, because tenants cannot read the plugin's status.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use shardgate_core::pod::{DEVICES, HeldDevice};
use shardgate_core::status::Holder;
use shardgate_k8s::api::ApiError;
use shardgate_k8s::retry::{Backoff, Next, changes, keep};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep_until};

use super::status::PassStatus;
use crate::model::Device;
use crate::observe::cluster::{NodeAccess, digest};

/// Each write makes the kubelet sync its pod again, which would slow a burst of pods that are
/// starting. So after the first few, writes are this far apart.
const PACE: Duration = Duration::from_secs(1);
/// How much unused time may be made up for, with writes that do not wait.
const MAX_CREDIT: Duration = Duration::from_secs(5);

struct PodWriter {
    access: NodeAccess,
    /// The value that each pod was given, by its UID.
    written: BTreeMap<String, String>,
    next_write: Instant,
}

pub(crate) async fn annotate(access: NodeAccess, statuses: watch::Receiver<Arc<PassStatus>>) {
    let writer =
        Mutex::new(PodWriter { access, written: BTreeMap::new(), next_write: Instant::now() });
    let failure = format!("cannot write {DEVICES} on a pod");
    keep(&failure, Backoff::default(), vec![changes(&statuses)], || async {
        let wanted = held_devices(&statuses.borrow());
        writer.lock().await.write_all(wanted).await?;
        Ok(Next::OnChange)
    })
    .await;
}

/// The annotation of each holder, by its UID.
fn held_devices(status: &PassStatus) -> BTreeMap<String, String> {
    let mut by_pod = BTreeMap::<&str, Vec<HeldDevice>>::new();
    for device in status.plan.devices.iter().map(|planned| &planned.layout.device) {
        let claims = status.claims_on(device);
        for Holder { uid, resource, ids, .. } in status.holders.of(device) {
            let sizes = ids.iter().filter_map(|id| claims.get(id)?.memory_mib);
            by_pod.entry(uid).or_default().push(HeldDevice {
                resource: resource.clone(),
                memory_mib: sizes.reduce(u64::saturating_add),
                ..held_device(device)
            });
        }
    }
    by_pod.into_iter().map(|(uid, devices)| (uid.to_owned(), json!(devices).to_string())).collect()
}

/// What all holders of a device are told of it.
pub(super) fn held_device(device: &Device) -> HeldDevice {
    HeldDevice {
        device: format!("{}/{}", device.vendor, device.index),
        uuid: device.compact_uuid(),
        model: device.model.clone(),
        fault: device.fault.as_ref().map(|fault| fault.cause.clone()),
        ..HeldDevice::default()
    }
}

impl PodWriter {
    /// Each value is written once. A pod's author may remove it, and only hides it from themselves.
    async fn write_all(&mut self, wanted: BTreeMap<String, String>) -> Result<(), ApiError> {
        self.written.retain(|uid, _| wanted.contains_key(uid));
        let mut outcome = Ok(());
        for (uid, value) in wanted {
            // A static pod is not found by its UID, and its mirror needs no annotation.
            let Some(pod) = self.access.pods.borrow().get(&uid).cloned() else { continue };
            let is_done =
                pod.devices == Some(digest(&value)) || self.written.get(&uid) == Some(&value);
            if is_done {
                continue;
            }
            let annotations = json!({DEVICES: value});
            match self.access.annotate_pod(&pod.namespace, &pod.name, &uid, annotations).await {
                Ok(()) => drop(self.written.insert(uid, value)),
                Err(error) => outcome = Err(error),
            }
            self.next_write = (self.next_write + PACE).max(Instant::now() - MAX_CREDIT);
            sleep_until(self.next_write).await;
        }
        outcome
    }
}
