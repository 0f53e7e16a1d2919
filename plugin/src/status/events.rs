//! An Event on the Node for each change in a device's health.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use shardgate_daemon::cluster::call;
use shardgate_daemon::last_error::LastError;
use tokio::sync::watch;

use super::node::NodeStatus;
use crate::cluster::Access;
use crate::model::Device;

/// Where the Events of objects without a namespace go.
const NAMESPACE: &str = "default";

/// An Event that cannot be written is dropped, because the log and the metrics say the same.
pub(crate) async fn record(access: Access, mut statuses: watch::Receiver<Arc<NodeStatus>>) {
    let events: Api<Event> = Api::namespaced(access.client, NAMESPACE);
    let (mut faults, mut last_error) = (BTreeMap::new(), LastError::default());
    while statuses.changed().await.is_ok() {
        let status = statuses.borrow_and_update().clone();
        for planned in &status.devices {
            let (device, fault) =
                (&planned.layout.device, planned.fault().map(|reason| reason.text));
            if faults.insert(device.key(), fault.clone()).flatten() == fault {
                continue;
            }
            let event = event(&access.node, device, fault);
            let outcome = call(events.create(&PostParams::default(), &event)).await;
            if let Some(error) = last_error.news(&outcome) {
                tracing::warn!(%error, "cannot record an Event");
            }
        }
    }
}

fn event(node: &str, device: &Device, fault: Option<String>) -> Event {
    let (type_, reason, news) = match fault {
        Some(fault) => ("Warning", "DeviceUnhealthy", format!("is unhealthy: {fault}")),
        None => ("Normal", "DeviceHealthy", "is healthy again".to_owned()),
    };
    let (node, now) = (Some(node.to_owned()), Some(Time(Timestamp::now())));
    Event {
        metadata: ObjectMeta { generate_name: Some("shardgate-".into()), ..ObjectMeta::default() },
        involved_object: ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Node".into()),
            name: node.clone(),
            // The kubelet also uses the name as the UID, and `kubectl describe node` looks for it.
            uid: node.clone(),
            ..ObjectReference::default()
        },
        source: Some(EventSource { component: Some("shardgate-plugin".into()), host: node }),
        type_: Some(type_.into()),
        reason: Some(reason.into()),
        message: Some(format!("{device} ({}) {news}", device.compact_uuid())),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    }
}
