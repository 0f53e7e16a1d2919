//! The requests that the helpers send, against a function that stands in for the API server.
#![allow(clippy::unwrap_used)]

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response};
use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference};
use kube::client::Body;
use kube::{Api, Client};
use serde_json::{Value, json};
use shardgate_core::view::View;
use shardgate_k8s::events::Events;
use shardgate_k8s::node;
use shardgate_k8s::watch::ApiServer;
use tokio::time::sleep;

/// The bodies of the requests that had one.
type Written = Arc<Mutex<Vec<Value>>>;

/// `refuse` gives the status code of a request that fails. Any other gets an empty object or list,
/// or a watch that stays silent.
fn client(refuse: impl Fn(&Request<Body>) -> Option<u16> + Send + 'static) -> (Client, Written) {
    let written = Written::default();
    let log = written.clone();
    let answer = move |request: Request<Body>| {
        let refusal = refuse(&request);
        let log = log.clone();
        async move {
            if request.uri().to_string().contains("watch=true") {
                std::future::pending::<()>().await;
            }
            let body = request.into_body().collect_bytes().await.unwrap();
            log.lock().unwrap().extend(serde_json::from_slice::<Value>(&body));
            let reply = match refusal {
                Some(code) => json!({"status": "Failure", "code": code, "message": "no"}),
                None => json!({"metadata": {"resourceVersion": "1"}, "items": []}),
            };
            let response = Response::builder().status(refusal.unwrap_or(200));
            Ok::<_, Infallible>(response.body(Body::from(reply.to_string().into_bytes())).unwrap())
        }
    };
    (Client::new(tower::service_fn(answer), "default"), written)
}

#[tokio::test]
async fn an_edit_of_a_node_is_repeated_only_after_a_conflict() {
    for (code, patches) in [(409, 5), (403, 1)] {
        let (client, written) =
            client(move |request| (request.method() == "PATCH").then_some(code));
        let error = node::set_taint(&client, "node-1", true).await.unwrap_err();
        assert_eq!(format!("{error:#}"), "cannot edit the Node: no");
        assert_eq!(written.lock().unwrap().len(), patches, "after {code}");
    }
}

#[tokio::test]
async fn events_of_one_reason_keep_their_own_notes_within_the_limit() {
    let (client, written) = client(|_| None);
    let mut events = Events::new(client, ObjectReference::default(), "test".into());
    events.warning("DeviceUnhealthy", "first".into()).await;
    events.warning("DeviceUnhealthy", "second".into()).await;
    events.warning("DeviceUnhealthy", "€".repeat(400)).await;
    let notes = Vec::from_iter(written.lock().unwrap().iter().map(|event| event["note"].clone()));
    assert_eq!(notes, ["first", "second", &"€".repeat(341)]);
}

#[tokio::test]
async fn two_processes_give_a_single_warning_one_name() {
    let (client, written) = client(|_| None);
    for note in ["same", "same", "other"] {
        let mut events = Events::new(client.clone(), ObjectReference::default(), "test".into());
        events.warning_once("AdmissionWarning", note.into()).await;
    }
    let written = written.lock().unwrap();
    assert_eq!(written[0]["metadata"]["name"], written[1]["metadata"]["name"]);
    assert_ne!(written[0]["metadata"]["name"], written[2]["metadata"]["name"]);
}

#[tokio::test]
async fn a_refusal_lasts_as_long_as_its_own_watch() {
    let (client, _) = client(|request| request.uri().to_string().contains("secret").then_some(403));
    let server = ApiServer::new(client.clone());
    let api = Api::<ConfigMap>::default_namespaced(client);
    let mut refused = server.follow_named(api.clone(), "secret", drop);
    refused.wait_for(|view| *view == View::Forbidden).await.unwrap();
    // A watch of the same kind counts as working after two seconds.
    let _allowed = server.follow_named(api, "open", drop);
    sleep(Duration::from_millis(2200)).await;
    assert_eq!(server.refused_watches(), ["cannot watch configmaps: no".to_owned()].into());
    drop(refused);
    sleep(Duration::from_millis(10)).await;
    assert!(server.refused_watches().is_empty());
}
