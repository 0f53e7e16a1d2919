//! An Event on the Node for each change in a device's health, and for each rejected edit.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;
use shardgate_k8s::events::CONFIG_REJECTED;
use tokio::sync::watch;

use super::status::PassStatus;
use crate::observe::cluster::NodeAccess;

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
                    events.warning("DeviceUnhealthy", format!("{name} is unhealthy: {fault}")).await
                }
                None => events.normal("DeviceHealthy", format!("{name} is healthy again")).await,
            }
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
