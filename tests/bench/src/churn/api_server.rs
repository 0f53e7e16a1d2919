//! Stands in for the API server of a large cluster, which would not fit on this machine.
//!
//! It makes up each page of a list. It accepts every write, and shows new reservations and holds in
//! its watches. No plugin confirms a hold, so every plan has to find its victims again.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::Method;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use futures_util::{StreamExt as _, stream};
use serde_json::{Value, json};
use shardgate_core::dra::{DRIVER, HoldSelector, Selector};
use shardgate_core::node::INJECTION;
use shardgate_core::reservation::{DYNAMIC_DEVICES, NAME, WANTED_DEVICE};
use shardgate_tests::RUNTIME;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::sync::broadcast;
use tokio_util::task::AbortOnDropHandle;

use super::DEVICE_MIB;
use crate::nodes::{self, COUNT};

const DEVICES: usize = 8;
pub(super) const HOLDERS: usize = COUNT * DEVICES;
pub(super) const BATCH_PODS: usize = 200;
pub(super) const PRODUCTION_PODS: usize = 10;
const GPU: &str = "nvidia.com/gpu";

pub(super) struct LargeCluster {
    pub(super) kubeconfig: PathBuf,
    _directory: TempDir,
    _tasks: [AbortOnDropHandle<()>; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Nodes,
    Pods,
    Reservations,
    Claims,
    Templates,
    Other,
}

struct Objects {
    /// The first devices of each node have a slice, and the others a whole-device pod.
    slices_per_node: usize,
    events: broadcast::Sender<(Kind, String)>,
    counter: AtomicUsize,
}

pub(super) fn start(slices_per_node: usize) -> LargeCluster {
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let cluster = json!({"server": format!("http://{}", listener.local_addr().unwrap())});
    let config = json!({
        "clusters": [{"name": "c", "cluster": cluster}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    });
    let directory = tempfile::tempdir().unwrap();
    let kubeconfig = directory.path().join("kubeconfig");
    fs::write(&kubeconfig, config.to_string()).unwrap();
    let objects = Arc::new(Objects {
        slices_per_node,
        events: broadcast::channel(4096).0,
        counter: AtomicUsize::new(0),
    });
    let routes = Router::new().fallback(answer).with_state(objects.clone());
    let serving = RUNTIME.spawn(async { axum::serve(listener, routes).await.unwrap() });
    let stirring = RUNTIME.spawn(stir(objects));
    LargeCluster {
        kubeconfig,
        _directory: directory,
        _tasks: [serving, stirring].map(AbortOnDropHandle::new),
    }
}

/// A change during a plan makes the leader copy a whole view, which is when its memory peaks.
async fn stir(objects: Arc<Objects>) {
    for number in 0.. {
        for kind in [Kind::Pods, Kind::Claims, Kind::Reservations] {
            let mut object = objects.get(kind, objects.count(kind) - 1);
            object["metadata"]["labels"]["round"] = json!(format!("{number}"));
            object["status"]["reservedFor"] =
                json!([{"resource": "pods", "name": "", "uid": format!("{number}")}]);
            if kind == Kind::Claims {
                object["metadata"]["name"] = json!("of-another-driver");
                object["status"]["allocation"] = json!({});
            }
            objects.announce(kind, "MODIFIED", &object);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

async fn answer(
    State(objects): State<Arc<Objects>>,
    Query(query): Query<BTreeMap<String, String>>,
    Parts { method, uri, .. }: Parts,
    body: String,
) -> Response {
    let path = uri.path();
    let is_unscheduled = query.get("fieldSelector").is_some_and(|it| it.contains("nodeName"));
    let kind = match path {
        "/api/v1/nodes" => Kind::Nodes,
        "/api/v1/pods" if !is_unscheduled => Kind::Pods,
        "/api/v1/namespaces/default/pods" => Kind::Reservations,
        _ if path.ends_with("/resourceclaims") => Kind::Claims,
        _ if path.ends_with("/podtemplates") => Kind::Templates,
        _ => Kind::Other,
    };
    if method != Method::GET {
        return Json(objects.write(kind, path, serde_json::from_str(&body).unwrap()))
            .into_response();
    }
    if query.contains_key("watch") {
        let lines = stream::unfold(objects.events.subscribe(), move |mut events| async move {
            loop {
                match events.recv().await.ok()? {
                    (of, line) if of == kind => return Some((Ok::<_, Infallible>(line), events)),
                    _ => {}
                }
            }
        });
        let first = query.contains_key("sendInitialEvents").then(|| objects.initial_events(kind));
        let first = stream::iter(first.into_iter().flatten()).map(Ok);
        return Body::from_stream(first.chain(lines)).into_response();
    }
    let Some(limit) = query.get("limit") else {
        return Json(json!({"metadata": {"name": path.rsplit('/').next()}})).into_response();
    };
    let first = query.get("continue").map_or(0, |it| it.parse().unwrap());
    let end = objects.count(kind).min(first + limit.parse::<usize>().unwrap());
    let items = Vec::from_iter((first..end).map(|number| objects.get(kind, number)));
    let next = (end < objects.count(kind)).then(|| end.to_string());
    Json(json!({"metadata": {"resourceVersion": "1", "continue": next}, "items": items}))
        .into_response()
}

impl Objects {
    fn initial_events(self: Arc<Self>, kind: Kind) -> impl Iterator<Item = String> {
        let metadata =
            json!({"resourceVersion": "1", "annotations": {"k8s.io/initial-events-end": "true"}});
        let bookmark = json!({"apiVersion": "v1", "kind": "Any", "metadata": metadata});
        let added = (0..self.count(kind)).map(move |number| ("ADDED", self.get(kind, number)));
        let events = added.chain([("BOOKMARK", bookmark)]);
        events.map(|(change, object)| format!("{}\n", json!({"type": change, "object": object})))
    }

    fn count(&self, kind: Kind) -> usize {
        let slices = COUNT * self.slices_per_node;
        match kind {
            Kind::Nodes => COUNT,
            Kind::Pods => BATCH_PODS + PRODUCTION_PODS + HOLDERS,
            Kind::Claims => BATCH_PODS + PRODUCTION_PODS + slices,
            Kind::Reservations => slices,
            Kind::Templates => 1,
            Kind::Other => 0,
        }
    }

    fn get(&self, kind: Kind, number: usize) -> Value {
        let of_slice =
            |number| number / self.slices_per_node * DEVICES + number % self.slices_per_node;
        match (kind, number.checked_sub(BATCH_PODS + PRODUCTION_PODS)) {
            (Kind::Nodes, _) => self.node(number),
            (Kind::Reservations, _) => reservation(of_slice(number)),
            (Kind::Pods, Some(device)) => holder(device, self.is_slice(device)),
            (Kind::Pods, None) => waiting(number),
            (Kind::Claims, Some(slice)) => allocated_claim(of_slice(slice)),
            (Kind::Claims, None) => claim(HOLDERS + number, 6000 + 1000 * (number as u64 % 10)),
            _ => {
                json!({"metadata": {"name": NAME, "uid": uid(0)}, "template": {"spec": reservation(0)["spec"]}})
            }
        }
    }

    fn write(&self, kind: Kind, path: &str, mut object: Value) -> Value {
        if let Some(name) =
            path.strip_prefix("/api/v1/nodes/").and_then(|it| it.strip_suffix("/status"))
        {
            let mut node = self.node(name.rsplit('-').next().unwrap().parse().unwrap());
            json_patch::merge(&mut node, &object);
            self.announce(Kind::Nodes, "MODIFIED", &node);
        } else if kind == Kind::Reservations {
            object["metadata"]["name"] = json!(format!("{NAME}-new-{}", self.next_number()));
            object["spec"]["nodeName"] = Value::Null;
            self.announce(kind, "ADDED", &object);
        } else if let Some(name) = path.strip_prefix("/api/v1/namespaces/default/pods/") {
            object = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}});
            self.announce(Kind::Reservations, "DELETED", &object);
        }
        object
    }

    fn announce(&self, kind: Kind, change: &str, object: &Value) {
        let mut object = object.clone();
        object["metadata"]["resourceVersion"] = json!(self.next_number().to_string());
        drop(self.events.send((kind, format!("{}\n", json!({"type": change, "object": object})))));
    }

    fn next_number(&self) -> usize {
        self.counter.fetch_add(1, Ordering::Relaxed)
    }

    fn is_slice(&self, device: usize) -> bool {
        device % DEVICES < self.slices_per_node
    }

    fn node(&self, number: usize) -> Value {
        let device = |device: usize| {
            let is_slice = self.is_slice(device);
            json!({
                "name": device_name(device), "resource": GPU, "vendor": "nvidia", "model": "Tesla T4",
                "uuid": format!("GPU-{}", uid(device)), "index": device % DEVICES, "usable": true,
                "memoryMib": DEVICE_MIB, "slices": {"memoryMib": DEVICE_MIB, "holders": 20},
                "state": if is_slice { "reserved" } else { "whole" },
                "reservation": is_slice.then(|| reservation_name(device)),
                "holder": (!is_slice).then(|| uid(device)),
            })
        };
        let devices = Value::from_iter((number * DEVICES..(number + 1) * DEVICES).map(device));
        let report = json!({"byRuntime": [GPU], "shardMib": {GPU: DEVICE_MIB}, "deviceMib": {"nvidia": DEVICE_MIB}, "dynamicMib": {"nvidia": [DEVICE_MIB]}});
        let resources = json!({"cpu": "96", "memory": "1Ti", "ephemeral-storage": "1Ti", "pods": "110", GPU: DEVICES.to_string()});
        let mut node = nodes::node(number);
        node["metadata"]["labels"]["kubernetes.io/hostname"] = node["metadata"]["name"].clone();
        node["metadata"]["annotations"] =
            json!({DYNAMIC_DEVICES: devices.to_string(), INJECTION: report.to_string()});
        node["status"]["capacity"] = resources.clone();
        node["status"]["allocatable"] = resources;
        node
    }
}

/// A workload has 20 pods, and a namespace has 10 workloads.
fn pod(number: usize, is_slice: bool) -> Value {
    let workload = number / 20;
    let mut requests = json!({"cpu": "4", "memory": "16Gi"});
    let mut spec = json!({"priority": 0});
    let mut status = json!({});
    if is_slice {
        spec["resourceClaims"] =
            json!([{"name": "shardgate-0", "resourceClaimTemplateName": "shardgate-template"}]);
        status["resourceClaimStatuses"] =
            json!([{"name": "shardgate-0", "resourceClaimName": claim_name(number)}]);
    } else {
        requests[GPU] = json!("1");
    }
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "training", "uid": uid(1 << 30 | workload), "controller": true});
    let metadata = json!({
        "name": pod_name(number), "namespace": namespace(number), "uid": uid(number), "ownerReferences": [owner],
        "labels": {"app": format!("training-{workload}"), "team": namespace(number), "tier": "gpu"},
        "creationTimestamp": "2026-01-01T00:00:00Z",
    });
    let container = json!({"name": "main", "image": "example.com/team/training:1", "resources": {"requests": requests}});
    spec["containers"] = json!([container]);
    json!({"metadata": metadata, "spec": spec, "status": status})
}

fn holder(device: usize, is_slice: bool) -> Value {
    let mut pod = pod(device, is_slice);
    pod["spec"]["nodeName"] = json!(nodes::name(device / DEVICES));
    pod["status"]["phase"] = json!("Running");
    pod
}

/// The batch pods have ten sizes, and each production pod has one of its own.
fn waiting(number: usize) -> Value {
    let mut pod = pod(HOLDERS + number, true);
    pod["metadata"]["ownerReferences"] = Value::Null;
    pod["metadata"]["labels"] = json!({"app": "waiting"});
    pod["spec"]["priority"] = json!(if number < BATCH_PODS { 0 } else { 1000 });
    pod["status"]["conditions"] = json!([{"type": "PodScheduled", "status": "False"}]);
    pod
}

fn claim(number: usize, mib: u64) -> Value {
    let hold = HoldSelector { key: format!("{mib:012}"), priority: Some(0) }.to_string();
    let vendor = Selector::Equals("vendor", "nvidia".into()).to_string();
    let selectors = [vendor, hold].map(|cel| json!({"cel": {"expression": cel}}));
    let capacity = json!({"requests": {"memory": format!("{mib}Mi")}});
    let request = json!({"name": "device-0", "exactly": {"deviceClassName": DRIVER, "selectors": selectors, "capacity": capacity}});
    let metadata = json!({"name": claim_name(number), "namespace": namespace(number)});
    json!({"metadata": metadata, "spec": {"devices": {"requests": [request]}}})
}

fn allocated_claim(device: usize) -> Value {
    let mut claim = claim(device, 12_000);
    let result = json!({
        "request": "device-0", "driver": DRIVER, "pool": nodes::name(device / DEVICES), "device": device_name(device),
        "consumedCapacity": {"memory": "12000Mi", "cores": "0", "shares": "50k"},
    });
    let user = json!({"resource": "pods", "name": pod_name(device), "uid": uid(device)});
    claim["status"] =
        json!({"allocation": {"devices": {"results": [result]}}, "reservedFor": [user]});
    claim
}

fn reservation(device: usize) -> Value {
    let metadata = json!({
        "name": reservation_name(device), "resourceVersion": "123456789",
        "annotations": {WANTED_DEVICE: device_name(device)},
    });
    let container =
        json!({"name": "reservation", "resources": {"requests": {GPU: "1", "memory": "4Mi"}}});
    let spec = json!({"priorityClassName": NAME, "nodeName": nodes::name(device / DEVICES), "containers": [container]});
    json!({"metadata": metadata, "spec": spec})
}

/// They are as long as real ones, and as scattered.
fn uid(number: usize) -> String {
    let bits = fastrand::Rng::with_seed(number as u64).u32(..);
    format!("{bits:08x}-0000-4000-8000-{number:012x}")
}

fn namespace(number: usize) -> String {
    format!("team-{}", number / 200)
}

fn pod_name(number: usize) -> String {
    format!("training-run-7d9c5b8f6-{number:05}")
}

fn claim_name(number: usize) -> String {
    format!("{}-shardgate-0-abcde", pod_name(number))
}

fn device_name(device: usize) -> String {
    format!("nvidia-{device:010x}")
}

fn reservation_name(device: usize) -> String {
    format!("{NAME}-{:05x}", device * 7919 % 1_000_003)
}
