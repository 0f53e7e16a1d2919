//! An Event on the Node for each change in a device's health, and for each rejected edit. A fault also
//! gets one on each pod that holds the device.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;
use shardgate_core::status::Holder;
use shardgate_k8s::events::{CONFIG_REJECTED, pod_reference};
use tokio::sync::watch;

use super::pod_writer::held_device;
use super::status::PassStatus;
use crate::model::Device;
use crate::observe::cluster::NodeAccess;

const UNHEALTHY: &str = "DeviceUnhealthy";

pub(crate) async fn record(access: NodeAccess, mut statuses: watch::Receiver<Arc<PassStatus>>) {
    let mut events = access.events(reference(&access.node));
    let mut faults = BTreeMap::new();
    let mut config_error = None;
    while statuses.changed().await.is_ok() {
        let status = statuses.borrow_and_update().clone();
        for planned in &status.plan.devices {
            let device = &planned.layout.device;
            let fault = planned.fault();
            if faults.insert(device.key(), fault.clone()).flatten() == fault {
                continue;
            }
            let name = format!("{device} ({})", device.compact_uuid());
            match fault {
                Some(fault) => {
                    events.warning(UNHEALTHY, format!("{name} is unhealthy: {fault}")).await
                }
                None => events.normal("DeviceHealthy", format!("{name} is healthy again")).await,
            }
            tell_holders(&access, device, status.holders.of(device)).await;
        }
        let earlier = std::mem::replace(&mut config_error, status.config_error.clone());
        if let Some(error) = &config_error
            && config_error != earlier
        {
            let message = format!("The plugin keeps its last good configuration: {error}");
            events.warning(CONFIG_REJECTED, message).await;
        }
    }
}

/// Only a fault of the device itself harms the pods that run on it.
async fn tell_holders(access: &NodeAccess, device: &Device, holders: &[Holder]) {
    let Some(problem) = held_device(device).problem() else { return };
    for Holder { namespace, pod, uid, .. } in holders.iter().filter(|it| !it.pod.is_empty()) {
        let mut events = access.events(pod_reference(namespace, pod, uid));
        events.warning_once(UNHEALTHY, problem.to_string()).await;
    }
}

fn reference(node: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Node".into()),
        name: Some(node.to_owned()),
        // The kubelet also uses the name as the UID, and `kubectl describe node` looks for it.
        uid: Some(node.to_owned()),
        ..ObjectReference::default()
    }
}
