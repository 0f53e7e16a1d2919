//! A stand-in API server that answers lists and watches, and patches of pods and of one Node.

use std::convert::Infallible;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use futures_util::{StreamExt as _, stream};
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_util::task::AbortOnDropHandle;

use crate::RUNTIME;
use crate::http::Tls;

pub struct ApiServer {
    shared: Arc<Shared>,
    directory: TempDir,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

#[derive(Default)]
struct Shared {
    /// An event's position, from 1, is its resource version.
    history: watch::Sender<Vec<Event>>,
    silent: watch::Sender<bool>,
    forbidden: watch::Sender<bool>,
    requests: AtomicUsize,
    patching: Mutex<()>,
}

#[derive(Clone)]
struct Event {
    plural: &'static str,
    verb: &'static str,
    object: Value,
}

impl ApiServer {
    pub fn start() -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let (listener, ca) = Tls::new(listener);
        let cluster = json!({"server": url, "certificate-authority-data": ByteString(ca.into())});
        let kubeconfig = json!({
            "clusters": [{"name": "c", "cluster": cluster}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "users": [{"name": "u", "user": {}}],
            "current-context": "c",
        });
        let shared = Arc::new(Shared::default());
        let routes = Router::new().fallback(answer).with_state(shared.clone());
        let task =
            AbortOnDropHandle::new(RUNTIME.spawn(axum::serve(listener, routes).into_future()));
        let server = Self { shared, directory: tempfile::tempdir().unwrap(), _task: task };
        fs::write(server.kubeconfig(), kubeconfig.to_string()).unwrap();
        server
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.directory.path().join("kubeconfig")
    }

    pub fn add_class(&self, name: &str) {
        self.shared.record(
            "runtimeclasses",
            "ADDED",
            json!({"metadata": {"name": name}, "handler": name}),
        );
    }

    pub fn delete_class(&self, name: &str) {
        self.shared.record(
            "runtimeclasses",
            "DELETED",
            json!({"metadata": {"name": name}, "handler": name}),
        );
    }

    /// Merges `patch` into the Node `node-1`, which it creates if need be.
    pub fn patch_node(&self, patch: Value) {
        self.shared.patch_node(&patch);
    }

    pub fn node(&self) -> Value {
        self.shared.list("nodes").remove(0)
    }

    /// Creates or replaces a pod on that node. Its name is also its UID.
    pub fn set_pod(&self, name: &str, status: Value) {
        let spec = json!({"containers": [{"name": "c", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]});
        let pod = json!({"metadata": {"name": name, "uid": name}, "spec": spec, "status": status});
        self.shared.record("pods", "MODIFIED", pod);
    }

    pub fn put_pod(&self, pod: Value) {
        self.shared.record("pods", "MODIFIED", pod);
    }

    pub fn pod(&self, name: &str) -> Value {
        self.shared.list("pods").into_iter().find(|it| it["metadata"]["name"] == name).unwrap()
    }

    /// While silent, it ends every watch and holds every new request open.
    pub fn set_silent(&self, silent: bool) {
        self.shared.silent.send_replace(silent);
    }

    pub fn set_forbidden(&self, forbidden: bool) {
        self.shared.forbidden.send_replace(forbidden);
    }

    pub fn requests(&self) -> usize {
        self.shared.requests.load(Ordering::SeqCst)
    }
}

impl Shared {
    fn record(&self, plural: &'static str, verb: &'static str, mut object: Value) {
        self.history.send_modify(|history| {
            object["metadata"]["resourceVersion"] = json!((history.len() + 1).to_string());
            history.push(Event { plural, verb, object });
        });
    }

    fn list(&self, plural: &str) -> Vec<Value> {
        let mut items: Vec<Value> = Vec::new();
        for Event { verb, object, .. } in
            self.history.borrow().iter().filter(|it| it.plural == plural)
        {
            items.retain(|item| item["metadata"]["name"] != object["metadata"]["name"]);
            items.extend((*verb != "DELETED").then(|| object.clone()));
        }
        items
    }

    fn patch_node(&self, patch: &Value) {
        let _alone = self.patching.lock().unwrap();
        let mut node = self.list("nodes").pop().unwrap_or(json!({"metadata": {"name": "node-1"}}));
        json_patch::merge(&mut node, patch);
        self.record("nodes", "MODIFIED", node);
    }
}

async fn answer(State(shared): State<Arc<Shared>>, uri: Uri, body: String) -> Response {
    shared.requests.fetch_add(1, Ordering::SeqCst);
    drop(shared.silent.subscribe().wait_for(|silent| !silent).await);
    if *shared.forbidden.borrow() {
        let status =
            json!({"kind": "Status", "status": "Failure", "reason": "Forbidden", "code": 403});
        return (StatusCode::FORBIDDEN, Json(status)).into_response();
    }
    let plural = uri.path().rsplit('/').next().unwrap().to_owned();
    let parameter = |name| uri.query()?.split('&').find_map(|it| it.strip_prefix(name));
    if uri.path().contains("/pods/") {
        let mut pod =
            shared.list("pods").into_iter().find(|it| it["metadata"]["name"] == plural).unwrap();
        if !body.is_empty() {
            json_patch::merge(&mut pod, &serde_json::from_str(&body).unwrap());
            shared.record("pods", "MODIFIED", pod.clone());
        }
        return Json(pod).into_response();
    }
    if plural == "node-1" {
        if !body.is_empty() {
            shared.patch_node(&serde_json::from_str(&body).unwrap());
        }
        return Json(shared.list("nodes").pop()).into_response();
    }
    if parameter("watch=").is_none() {
        let version = shared.history.borrow().len().to_string();
        return Json(
            json!({"metadata": {"resourceVersion": version}, "items": shared.list(&plural)}),
        )
        .into_response();
    }
    let mut seen: usize = parameter("resourceVersion=").unwrap().parse().unwrap();
    let lines = WatchStream::new(shared.history.subscribe()).flat_map(move |history| {
        let events = history[std::mem::replace(&mut seen, history.len())..].iter();
        let line = |it: &Event| format!("{}\n", json!({"type": it.verb, "object": it.object}));
        stream::iter(Vec::from_iter(events.filter(|event| event.plural == plural).map(line)))
    });
    let mut silent = shared.silent.subscribe();
    let lines = lines.take_until(async move { drop(silent.wait_for(|silent| *silent).await) });
    Body::from_stream(lines.map(Ok::<_, Infallible>)).into_response()
}
