//! Remembers each vendor and size of device that a Node has ever shown, as a key of a ConfigMap.
//!
//! Replicas only add to the record, so they never undo each other's work.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use serde_json::json;
use shardgate_admission::cluster::{Nodes, SeenVendors};
use shardgate_core::view::View;
use shardgate_k8s::api::merge_patch;
use shardgate_k8s::retry::{Backoff, Next, changes, keep};
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;

const CONFIG_MAP: &str = SeenVendors::CONFIG_MAP;

pub(crate) type Remembered = watch::Receiver<View<SeenVendors>>;

pub(crate) fn follow(server: &ApiServer) -> Remembered {
    let api = Api::<ConfigMap>::default_namespaced(server.client.clone());
    server.follow_named(api, CONFIG_MAP, SeenVendors::from)
}

pub(crate) async fn run(client: Client, remembered: Remembered, nodes: watch::Receiver<Nodes>) {
    let api = Api::<ConfigMap>::default_namespaced(client);
    let inputs = vec![changes(&nodes), changes(&remembered)];
    let write = || async {
        let new = unrecorded(&nodes.borrow(), &remembered.borrow());
        let Some(new) = new else { return Ok(Next::OnChange) };
        merge_patch(&api, CONFIG_MAP, json!({"data": new})).await?;
        Ok(Next::AfterPause)
    };
    keep(&format!("cannot write configmap/{CONFIG_MAP}"), Backoff::default(), inputs, write).await;
}

fn unrecorded(nodes: &Nodes, remembered: &View<SeenVendors>) -> Option<BTreeMap<String, String>> {
    let new = nodes.summary()?.vendors.beyond(remembered.get(CONFIG_MAP)?);
    (!new.is_empty()).then_some(new)
}
