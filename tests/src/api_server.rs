//! A stand-in API server for gets, lists, watches, merge patches, new Events, reviews of tokens
//! and port-forwards.
//!
//! It refuses what the real one refuses in those calls. It has no pages, label selectors or RBAC.

pub(crate) mod rules;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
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

use self::rules::{Refusal, Selection};
use crate::http::Tls;
use crate::{RUNTIME, await_true, port_forward};

pub struct ApiServer {
    addr: SocketAddr,
    shared: Arc<Shared>,
    directory: TempDir,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

#[derive(Default)]
struct Shared {
    /// A change's position, from 1, is its resource version.
    history: watch::Sender<Vec<Change>>,
    silent: watch::Sender<bool>,
    forbidden: watch::Sender<bool>,
    watch_forbidden: watch::Sender<bool>,
    /// The plural of one kind that is forbidden alone.
    forbidden_kind: Mutex<&'static str>,
    requests: AtomicUsize,
    /// Whether each user may get `ops.shardgate.dev`. A user's name is also its token.
    users: Mutex<BTreeMap<String, bool>>,
    reviews: AtomicUsize,
    patching: Mutex<()>,
}

#[derive(Clone)]
struct Change {
    plural: &'static str,
    before: Option<Value>,
    after: Option<Value>,
}

impl ApiServer {
    pub fn start() -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let addr = listener.local_addr().unwrap();
        let url = format!("https://{addr}");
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
        let server = Self { addr, shared, directory: tempfile::tempdir().unwrap(), _task: task };
        fs::write(server.kubeconfig(), kubeconfig.to_string()).unwrap();
        server
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.directory.path().join("kubeconfig")
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    pub fn add_class(&self, name: &str) {
        self.shared.put("runtimeclasses", json!({"metadata": {"name": name}, "handler": name}));
    }

    pub fn delete_class(&self, name: &str) {
        self.delete("runtimeclasses", name);
    }

    pub fn list(&self, plural: &str) -> Vec<Value> {
        self.shared.list(plural)
    }

    /// Creates or replaces an object. Nothing is validated.
    pub fn put(&self, plural: &'static str, object: Value) {
        self.shared.put(plural, object);
    }

    pub fn delete(&self, plural: &'static str, name: &str) {
        let before = self.shared.list(plural).into_iter().find(|it| it["metadata"]["name"] == name);
        self.shared.history.send_modify(|it| it.push(Change { plural, before, after: None }));
    }

    /// Creates or replaces a ConfigMap in `default`, with or without a configuration.
    pub fn put_config(&self, name: &str, text: Option<&str>) {
        let data = text.map(|text| json!({"config.yaml": text}));
        let metadata = json!({"name": name, "namespace": "default"});
        self.put("configmaps", json!({"metadata": metadata, "data": data}));
    }

    /// Merges `patch` into the Node `node-1`, which it creates if need be. Nothing is validated.
    pub fn patch_node(&self, patch: Value) {
        let _alone = self.shared.patching.lock().unwrap();
        let mut node =
            self.shared.list("nodes").pop().unwrap_or(json!({"metadata": {"name": "node-1"}}));
        json_patch::merge(&mut node, &patch);
        self.shared.put("nodes", node);
    }

    pub fn node(&self) -> Value {
        self.shared.list("nodes").remove(0)
    }

    /// Creates or replaces a pod on that node. Its name is also its UID.
    pub fn set_pod(&self, name: &str, status: Value) {
        let container = json!({"name": "c", "resources": {"limits": {"nvidia.com/gpu": "1"}}});
        let spec = json!({"nodeName": "node-1", "containers": [container]});
        let pod = json!({"metadata": {"name": name, "uid": name}, "spec": spec, "status": status});
        self.put_pod(pod);
    }

    /// Creates or replaces a pod. If it names no namespace, it goes into `default`.
    pub fn put_pod(&self, mut pod: Value) {
        pod["metadata"].as_object_mut().unwrap().entry("namespace").or_insert(json!("default"));
        self.shared.put("pods", pod);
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

    /// Refuses every call about one kind, in place of any that was named earlier.
    pub fn forbid_kind(&self, plural: &'static str) {
        *self.shared.forbidden_kind.lock().unwrap() = plural;
    }

    /// Refuses new watches only, as a role with `list` and without `watch` does.
    pub fn set_watch_forbidden(&self, forbidden: bool) {
        self.shared.watch_forbidden.send_replace(forbidden);
    }

    /// Its name is also its token.
    pub fn add_user(&self, name: &str, may_read_ops: bool) {
        self.shared.users.lock().unwrap().insert(name.to_owned(), may_read_ops);
    }

    /// How many TokenReviews and SubjectAccessReviews it has answered.
    pub fn reviews(&self) -> usize {
        self.shared.reviews.load(Ordering::SeqCst)
    }

    /// Waits until exactly `count` watches are open. No list or readiness shows that one is.
    #[track_caller]
    pub fn await_watches(&self, count: usize) {
        let what = format!("{count} open watches");
        await_true(&what, || self.shared.history.receiver_count() == count);
    }

    /// How many requests have arrived. The latest may yet be held or refused.
    pub fn requests(&self) -> usize {
        self.shared.requests.load(Ordering::SeqCst)
    }
}

impl Shared {
    fn list(&self, plural: &str) -> Vec<Value> {
        objects(&self.history.borrow(), plural)
    }

    /// Creates or replaces an object, and returns it with its new resource version.
    fn put(&self, plural: &'static str, mut object: Value) -> Value {
        self.history.send_modify(|history| {
            let before = objects(history, plural).into_iter().find(|it| is_same(it, &object));
            object["metadata"]["resourceVersion"] = json!((history.len() + 1).to_string());
            history.push(Change { plural, before, after: Some(object.clone()) });
        });
        object
    }

    fn get(&self, selection: &Selection) -> Result<Value, Refusal> {
        let found = self.list(selection.plural).into_iter().find(|it| selection.matches(it));
        let message = format!("{} {} not found", selection.plural, json!(selection.name));
        found.ok_or(Refusal(StatusCode::NOT_FOUND, message))
    }

    fn patch(&self, selection: &Selection, patch: &Value) -> Result<Value, Refusal> {
        let _alone = self.patching.lock().unwrap();
        let old = self.get(selection)?;
        let new = rules::patched(&old, patch)?;
        // A patch that changes nothing keeps the version, and wakes no watcher.
        Ok(if new == old { old } else { self.put(selection.plural, new) })
    }

    fn create_event(&self, namespace: &str, mut event: Value) -> Result<Value, Refusal> {
        event["metadata"]["namespace"] = json!(namespace);
        rules::validate(&event)?;
        if event["regarding"]["namespace"].as_str().unwrap_or("default") != namespace {
            let message = "regarding.namespace: does not match event.namespace";
            return Err(Refusal(StatusCode::UNPROCESSABLE_ENTITY, message.into()));
        }
        let length = |field: &str| event[field].as_str().map_or(0, str::len);
        let required =
            ["eventTime", "action", "reason", "reportingController", "reportingInstance"];
        if required.into_iter().any(|field| length(field) == 0) || length("note") > 1024 {
            let message = "a required field is empty, or the note is over 1024 bytes";
            return Err(Refusal(StatusCode::UNPROCESSABLE_ENTITY, message.into()));
        }
        if self.list("events").iter().any(|stored| is_same(stored, &event)) {
            return Err(Refusal(StatusCode::CONFLICT, "the Event already exists".into()));
        }
        Ok(self.put("events", event))
    }

    fn review(&self, body: &str) -> Value {
        self.reviews.fetch_add(1, Ordering::SeqCst);
        let mut review: Value = serde_json::from_str(body).unwrap();
        let users = self.users.lock().unwrap();
        let spec = &review["spec"];
        review["status"] = match spec["token"].as_str() {
            Some(token) if users.contains_key(token) => {
                json!({"authenticated": true, "user": {"username": token}})
            }
            Some(_) => json!({"user": {}, "error": "invalid bearer token"}),
            None => {
                let ops = json!({"group": "shardgate.dev", "resource": "ops", "verb": "get"});
                let may_read_ops = users.get(spec["user"].as_str().unwrap()) == Some(&true);
                json!({"allowed": may_read_ops && spec["resourceAttributes"] == ops})
            }
        };
        review
    }

    fn watch(&self, selection: Selection, mut seen: usize) -> Body {
        let lines = WatchStream::new(self.history.subscribe()).flat_map(move |history| {
            let changes = history.iter().zip(1..).skip(std::mem::replace(&mut seen, history.len()));
            let events = changes.filter_map(|(change, version)| change.event(&selection, version));
            stream::iter(Vec::from_iter(events.map(|event| format!("{event}\n"))))
        });
        let mut silent = self.silent.subscribe();
        let lines = lines.take_until(async move { drop(silent.wait_for(|silent| *silent).await) });
        Body::from_stream(lines.map(Ok::<_, Infallible>))
    }
}

impl Change {
    /// To a watcher, an object that enters its selection is added, and one that leaves is deleted.
    fn event(&self, selection: &Selection, version: usize) -> Option<Value> {
        let is_selected =
            |object: &Value| self.plural == selection.plural && selection.matches(object);
        let (verb, mut object) =
            match (self.before.clone().filter(is_selected), self.after.clone().filter(is_selected))
            {
                (None, None) => return None,
                (None, Some(after)) => ("ADDED", after),
                (Some(_), Some(after)) => ("MODIFIED", after),
                (Some(before), None) => ("DELETED", before),
            };
        object["metadata"]["resourceVersion"] = json!(version.to_string());
        Some(json!({"type": verb, "object": object}))
    }
}

fn objects(history: &[Change], plural: &str) -> Vec<Value> {
    let mut objects = Vec::new();
    for change in history.iter().filter(|it| it.plural == plural) {
        objects.retain(|object| change.before.as_ref().is_none_or(|old| !is_same(old, object)));
        objects.extend(change.after.clone());
    }
    objects
}

fn is_same(a: &Value, b: &Value) -> bool {
    ["namespace", "name"].into_iter().all(|field| a["metadata"][field] == b["metadata"][field])
}

async fn answer(
    State(shared): State<Arc<Shared>>,
    Query(query): Query<BTreeMap<String, String>>,
    request: Parts,
    body: String,
) -> Result<Response, Refusal> {
    shared.requests.fetch_add(1, Ordering::SeqCst);
    drop(shared.silent.subscribe().wait_for(|silent| !silent).await);
    let is_watch = query.get("watch").is_some_and(|it| it == "true");
    if *shared.forbidden.borrow() || is_watch && *shared.watch_forbidden.borrow() {
        return Err(Refusal(StatusCode::FORBIDDEN, "forbidden".into()));
    }
    let parameter = |name: &str| query.get(name).map_or("", String::as_str);
    let path = request.uri.path();
    if path.ends_with("/v1/tokenreviews") || path.ends_with("/v1/subjectaccessreviews") {
        return Ok((StatusCode::CREATED, Json(shared.review(&body))).into_response());
    }
    if let Some(pod) = path.strip_suffix("/portforward") {
        shared.get(&Selection::parse(pod, "")?)?;
        return Ok(port_forward::accept(request, parameter("ports").parse().unwrap()));
    }
    let selection = Selection::parse(path, parameter("fieldSelector"))?;
    if *shared.forbidden_kind.lock().unwrap() == selection.plural {
        return Err(Refusal(StatusCode::FORBIDDEN, "forbidden".into()));
    }
    // As a server without the gate WatchList does.
    if parameter("sendInitialEvents") == "true" {
        return Err(Refusal(StatusCode::UNPROCESSABLE_ENTITY, "sendInitialEvents is off".into()));
    }
    let body_as = |content_type: &str| {
        if request.headers.get(CONTENT_TYPE).is_none_or(|it| it != content_type) {
            let message = format!("the body must be {content_type}");
            return Err(Refusal(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
        serde_json::from_str(&body)
            .map(Value::Object)
            .map_err(|error| Refusal(StatusCode::BAD_REQUEST, error.to_string()))
    };
    let reply = match (request.method.as_str(), &selection.namespace, &selection.name) {
        ("GET", _, None) if is_watch => {
            let seen = parameter("resourceVersion").parse().unwrap_or(0);
            return Ok(shared.watch(selection, seen).into_response());
        }
        ("GET", _, None) => {
            let history = shared.history.borrow();
            let mut items = objects(&history, selection.plural);
            items.retain(|it| selection.matches(it));
            json!({"metadata": {"resourceVersion": history.len().to_string()}, "items": items})
        }
        ("GET", _, Some(_)) => shared.get(&selection)?,
        ("POST", _, None) if parameter("dryRun") == "All" => body_as("application/json")?,
        ("PATCH", None, Some(_)) if selection.plural == "deviceclasses" => {
            shared.put(selection.plural, body_as("application/apply-patch+yaml")?)
        }
        ("PATCH", _, Some(_)) => {
            shared.patch(&selection, &body_as("application/merge-patch+json")?)?
        }
        ("POST", Some(namespace), None) if selection.plural == "events" => {
            let event = shared.create_event(namespace, body_as("application/json")?)?;
            return Ok((StatusCode::CREATED, Json(event)).into_response());
        }
        _ => {
            return Err(Refusal(
                StatusCode::METHOD_NOT_ALLOWED,
                "the stand-in cannot do that".into(),
            ));
        }
    };
    Ok(Json(reply).into_response())
}
