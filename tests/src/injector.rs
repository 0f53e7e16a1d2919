//! Another mutating webhook, as real clusters have several.
//!
//! At `/NAME` it applies the JSON Patch in the pod's annotation `NAME`, and removes that annotation.

use axum::extract::Path;
use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::RUNTIME;
use crate::http::Tls;

/// Prints its `clientConfig` as one line, and serves on loopback until it is killed.
pub fn serve_injector() {
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let (listener, ca) = Tls::new(listener);
    println!("{}", json!({"url": url, "caBundle": ByteString(ca.into())}));
    let routes = Router::new().route("/{name}", post(answer));
    RUNTIME.block_on(axum::serve(listener, routes).into_future()).unwrap();
}

async fn answer(Path(name): Path<String>, Json(mut review): Json<Value>) -> Json<Value> {
    let request = review["request"].take();
    let mut response = json!({"uid": request["uid"], "allowed": true});
    if let Some(patch) = request["object"]["metadata"]["annotations"][&name].as_str() {
        let mut patch: Vec<Value> = serde_json::from_str(patch).unwrap();
        patch.push(json!({"op": "remove", "path": format!("/metadata/annotations/{name}")}));
        response["patch"] = json!(ByteString(json!(patch).to_string().into()));
        response["patchType"] = json!("JSONPatch");
    }
    review["response"] = response;
    Json(review)
}
