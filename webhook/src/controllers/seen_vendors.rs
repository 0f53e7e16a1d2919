//! Remembers each vendor that a Node has ever shown, as a key of a ConfigMap.
//!
//! A pod that is admitted while a pool has no node must still be guarded when one joins. Replicas
//! only add to the record, so they never undo each other's work.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;
use shardgate_k8s::api::call;
use shardgate_k8s::retry::{Backoff, Next, changes, keep};
use shardgate_k8s::watch::{ApiServer, View};
use tokio::sync::watch;

use crate::cluster::Nodes;
use crate::seen_vendors::{CONFIG_MAP, Seen};

pub(crate) type Remembered = watch::Receiver<View<Seen>>;

pub(crate) fn follow(server: &ApiServer) -> Remembered {
    server.follow_named(Api::default_namespaced(server.client.clone()), CONFIG_MAP, Seen::of)
}

pub(crate) async fn run(client: Client, remembered: Remembered, nodes: watch::Receiver<Nodes>) {
    let api = Api::<ConfigMap>::default_namespaced(client);
    let inputs = vec![changes(&nodes), changes(&remembered)];
    let write = || async {
        let new = unrecorded(&nodes.borrow(), &remembered.borrow());
        if new.is_empty() {
            return Ok(Next::OnChange);
        }
        let patch = Patch::Merge(json!({"data": new}));
        call(api.patch(CONFIG_MAP, &PatchParams::default(), &patch)).await?;
        Ok(Next::AfterPause)
    };
    keep(&format!("cannot write configmap/{CONFIG_MAP}"), Backoff::default(), inputs, write).await;
}

/// The entries that the ConfigMap lacks.
fn unrecorded(nodes: &Nodes, remembered: &View<Seen>) -> BTreeMap<&'static str, &'static str> {
    let (Some(nodes), Some(recorded)) = (nodes.summary(), remembered.get(CONFIG_MAP)) else {
        return BTreeMap::new();
    };
    let mut present = nodes.present_vendors().0;
    present.retain(|vendor, sighting| recorded.0.get(vendor) < Some(sighting));
    present.iter().map(|(vendor, sighting)| (vendor.as_str(), sighting.as_str())).collect()
}
