//! Copies each good configuration to a second ConfigMap, and reports each bad one in an Event.
//!
//! A server that starts while the first ConfigMap is invalid reads that copy, on whichever node.

use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference};
use kube::{Api, Client};
use serde_json::json;
use shardgate_daemon::config::{KEY, Loaded, last_good_name, text_of};
use shardgate_k8s::api::merge_patch;
use shardgate_k8s::events::{CONFIG_REJECTED, Events};
use shardgate_k8s::retry::{Backoff, Next, changes, keep};
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;

/// Every replica does this. The chart creates the copy empty, so that an uninstall deletes it.
pub(crate) async fn keep_copy(server: ApiServer, name: String, config: watch::Receiver<Loaded>) {
    let api = Api::<ConfigMap>::default_namespaced(server.client.clone());
    let name = last_good_name(&name);
    let copy = server.follow_named(api.clone(), &name, text_of);
    let inputs = vec![changes(&config), changes(&copy)];
    let write = || async {
        let Loaded { document, rejected, .. } = config.borrow().clone();
        let is_due = match copy.borrow().get(&name) {
            None => false,
            Some(None) => true,
            // After a bad edit, replicas may disagree on which good one came last.
            Some(Some(text)) => rejected.is_none() && **text != *document.text,
        };
        if !is_due {
            return Ok(Next::OnChange);
        }
        merge_patch(&api, &name, json!({"data": {KEY: document.text}})).await?;
        // A replica that has yet to see an edit writes the earlier text back.
        Ok(Next::AfterPause)
    };
    keep(&format!("cannot write configmap/{name}"), Backoff::default(), inputs, write).await;
}

pub(crate) async fn report_rejections(
    client: Client,
    name: String,
    mut config: watch::Receiver<Loaded>,
) {
    let object = ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("ConfigMap".into()),
        namespace: Some(client.default_namespace().to_owned()),
        name: Some(name),
        ..ObjectReference::default()
    };
    let mut events = Events::new(client, object, super::reporter());
    let mut reported = None;
    loop {
        let news = config.wait_for(|loaded| loaded.rejected != reported).await;
        let Ok(rejected) = news.map(|loaded| loaded.rejected.clone()) else { return };
        if let Some(error) = &rejected {
            let message = format!("The webhook keeps its last good configuration: {error}");
            events.warning(CONFIG_REJECTED, message).await;
        }
        reported = rejected;
    }
}
