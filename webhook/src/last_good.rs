//! Copies each good configuration to a second ConfigMap, and reports each bad one in an Event.
//!
//! A server that starts while the first ConfigMap is invalid reads that copy, on whichever node.

use k8s_openapi::api::core::v1::{ConfigMap, EventSource, ObjectReference};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;
use shardgate_daemon::backoff::Backoff;
use shardgate_daemon::cluster::{call, follow_named};
use shardgate_daemon::config::{Current, KEY, last_good_name, text_of};
use shardgate_daemon::events::{CONFIG_REJECTED, Recorder};
use shardgate_daemon::last_error::LastError;
use tokio::sync::watch;

/// Every replica does this. The chart creates the copy empty, so that an uninstall deletes it.
pub(crate) async fn keep_copy(client: Client, name: String, mut config: watch::Receiver<Current>) {
    let (api, name) = (Api::<ConfigMap>::default_namespaced(client), last_good_name(&name));
    let mut copy = follow_named(api.clone(), &name, text_of);
    let (mut last_error, mut backoff) = (LastError::default(), Backoff::default());
    loop {
        let Current { loaded, document } = config.borrow_and_update().clone();
        let is_due = match copy.borrow_and_update().get(&name) {
            None => false,
            Some(None) => true,
            // After a bad edit, replicas may disagree on which good one came last.
            Some(Some(text)) => loaded.rejected.is_none() && **text != *document.text,
        };
        if is_due {
            let patch = Patch::Merge(json!({"data": {KEY: document.text}}));
            let outcome = call(api.patch(&name, &PatchParams::default(), &patch)).await;
            if let Some(error) = last_error.news(&outcome) {
                tracing::warn!(%error, "cannot write configmap/{name}; trying again");
            }
            // A success pauses too, because a replica that has yet to see an edit writes it back.
            backoff.pause().await;
            continue;
        }
        backoff.reset();
        tokio::select! {
            Ok(()) = config.changed() => {}
            Ok(()) = copy.changed() => {}
            else => return,
        }
    }
}

pub(crate) async fn report_rejections(
    client: Client,
    name: String,
    mut config: watch::Receiver<Current>,
) {
    let object = ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("ConfigMap".into()),
        namespace: Some(client.default_namespace().to_owned()),
        name: Some(name),
        ..ObjectReference::default()
    };
    let source = EventSource { component: Some("shardgate-webhook".into()), host: None };
    let (mut events, mut reported) = (Recorder::new(client, object, source), None);
    loop {
        let news = config.wait_for(|current| current.loaded.rejected != reported).await;
        let Ok(rejected) = news.map(|current| current.loaded.rejected.clone()) else { return };
        if let Some(error) = &rejected {
            let message = format!("The webhook keeps its last good configuration: {error}");
            events.warning(CONFIG_REJECTED, message).await;
        }
        reported = rejected;
    }
}
