//! Each test describes a cluster, and reads the actions as words.

mod lifecycle;
mod placement;
mod queue;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{self as api, PodTemplate};
use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::{Value, from_value, json};
use shardgate_core::config::Config;
use shardgate_core::dra::{DRIVER, Selector};
use shardgate_core::reservation::{CONTAINER, DYNAMIC_DEVICES, NAME};

use crate::objects::{Reservation, Volume, VolumeClaim};
use crate::{Action, Snapshot, Timers, plan};

const GPU: &str = "nvidia.com/gpu";

/// The objects are JSON, by name, so that a test can set any field.
#[derive(Default)]
struct Cluster {
    nodes: BTreeMap<String, Value>,
    devices: BTreeMap<String, Vec<Value>>,
    pods: BTreeMap<String, Value>,
    claims: BTreeMap<String, Value>,
    /// The node affinity of a volume, and of the claim of the same name.
    volumes: BTreeMap<String, Value>,
    timers: Timers,
    now: Duration,
    created: usize,
}

impl Cluster {
    /// Each node has 8 processors, and devices of 1000 MiB that are called like `a0`.
    fn new(nodes: &[(&str, usize)]) -> Self {
        let mut cluster = Self::default();
        for (name, count) in nodes {
            let allocatable =
                json!({"cpu": "8", "memory": "64Gi", "pods": "110", GPU: count.to_string()});
            let metadata = json!({"name": name, "labels": {"host": name}});
            let node = json!({"metadata": metadata, "status": {"allocatable": allocatable}});
            let device = |index| {
                json!({
                    "name": format!("{name}{index}"), "resource": GPU, "vendor": "nvidia",
                    "model": "T4", "uuid": format!("{name}{index}"), "index": index,
                    "memoryMib": 1000, "slices": {"memoryMib": 1000, "holders": 10},
                    "usable": true, "state": "free",
                })
            };
            cluster.nodes.insert(name.to_string(), node);
            cluster.devices.insert(name.to_string(), (0..*count).map(device).collect());
        }
        cluster
    }

    fn node(&mut self, name: &str) -> &mut Value {
        self.nodes.get_mut(name).unwrap()
    }

    fn device(&mut self, name: &str) -> &mut Value {
        self.devices.values_mut().flatten().find(|device| device["name"] == name).unwrap()
    }

    fn pod(&mut self, name: &str) -> &mut Value {
        self.pods.get_mut(name).unwrap()
    }

    /// A pod that the scheduler has found no node for. Each is younger than the last.
    fn waiting(&mut self, name: &str, requests: Value) -> &mut Value {
        self.created += 1;
        let created = format!("2026-01-01T00:{:02}:{:02}Z", self.created / 60, self.created % 60);
        let pod = json!({
            "metadata": {"name": name, "uid": name, "namespace": "team", "creationTimestamp": created},
            "spec": {"containers": [{"name": "main", "resources": {"requests": requests}}]},
            "status": {"conditions": [{"type": "PodScheduled", "status": "False"}]},
        });
        self.pods.insert(name.to_owned(), pod);
        self.pod(name)
    }

    fn whole(&mut self, name: &str, count: u32) -> &mut Value {
        self.waiting(name, json!({GPU: count.to_string()}))
    }

    fn slice(&mut self, name: &str, mib: u64) -> &mut Value {
        let vendor = Selector::Equals("vendor", "nvidia".into()).to_string();
        let request = json!({"name": "r", "exactly": {
            "deviceClassName": DRIVER,
            "selectors": [{"cel": {"expression": vendor}}],
            "capacity": {"requests": {"memory": format!("{mib}Mi")}},
        }});
        self.claims.insert(name.to_owned(), json!({"spec": {"devices": {"requests": [request]}}}));
        let pod = self.waiting(name, json!({"cpu": "1"}));
        pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": name}]);
        pod
    }

    /// The request of a slice's claim.
    fn request(&mut self, name: &str) -> &mut Value {
        &mut self.claims.get_mut(name).unwrap()["spec"]["devices"]["requests"][0]["exactly"]
    }

    fn run_whole(&mut self, name: &str, device: &str) {
        self.whole(name, 1)["spec"]["nodeName"] = json!(device[..1]);
        self.device(device)["state"] = json!("whole");
    }

    fn run_slice(&mut self, name: &str, mib: u64, device: &str) {
        self.slice(name, mib)["spec"]["nodeName"] = json!(device[..1]);
        let result = json!({
            "request": "r", "driver": DRIVER, "pool": device[..1], "device": device,
            "consumedCapacity": {"memory": format!("{mib}Mi"), "shares": "100k"},
        });
        self.claims.get_mut(name).unwrap()["status"] =
            json!({"allocation": {"devices": {"results": [result]}}});
    }

    fn end(&mut self, name: &str) {
        self.pods.remove(name);
        self.claims.remove(name);
    }

    /// Binds a reservation, and lets the plugin report its device.
    fn hold(&mut self, name: &str, device: &str) {
        if !self.pods.contains_key(name) {
            self.whole(name, 1)["spec"]["priorityClassName"] = json!(NAME);
        }
        self.pod(name)["spec"]["nodeName"] = json!(device[..1]);
        self.device(device)["state"] = json!("reserved");
        self.device(device)["reservation"] = json!(name);
    }

    /// Plans some seconds later, and applies the actions. A new reservation is called like `r1`.
    fn after(&mut self, seconds: u64) -> String {
        self.now += Duration::from_secs(seconds);
        let snapshot = self.snapshot();
        let actions = plan(&snapshot, &mut self.timers, self.now);
        Vec::from_iter(actions.iter().map(|action| self.apply(action))).join(", ")
    }

    fn plan(&mut self) -> String {
        self.after(0)
    }

    fn apply(&mut self, action: &Action<'_>) -> String {
        let subject = match action {
            Action::Reserve(new) => {
                let spec = json!({"priorityClassName": NAME, "containers": [{"name": CONTAINER}]});
                let template: PodTemplate =
                    from_value(json!({"template": {"spec": spec}})).unwrap();
                let mut pod = json!(new.pod(&template));
                let name = (1..).map(|n| format!("r{n}")).find(|it| !self.pods.contains_key(it));
                pod["metadata"]["name"] = json!(name);
                // The API server fills this in.
                pod["spec"]["containers"][0]["resources"]["requests"][GPU] = json!("1");
                let wanted = &pod["metadata"]["annotations"]["shardgate.dev/wanted-device"];
                let wanted = wanted.as_str().unwrap_or("any").to_owned();
                self.pods.insert(name.unwrap(), pod);
                wanted
            }
            Action::Shrink(Reservation { name, .. }) => {
                let shrunk = &crate::shrunk()["spec"]["containers"][0]["resources"]["requests"];
                let requests =
                    &mut self.pod(name)["spec"]["containers"][0]["resources"]["requests"];
                requests.as_object_mut().unwrap().extend(shrunk.as_object().unwrap().clone());
                name.clone()
            }
            Action::Release(Reservation { name, .. }) => {
                self.pod(name)["metadata"]["annotations"] = json!({"shardgate.dev/released": ""});
                name.clone()
            }
            Action::Keep(Reservation { name, .. }) => {
                self.pod(name)["metadata"]["annotations"] = json!({});
                name.clone()
            }
            Action::Delete(Reservation { name, .. })
            | Action::Replace(crate::objects::Pod { name, .. }) => {
                self.end(name);
                name.clone()
            }
        };
        format!("{} {subject}", action.name())
    }

    fn snapshot(&self) -> Snapshot {
        let node = |(name, node): (&String, &Value)| {
            let mut node = node.clone();
            let devices = json!(self.devices[name]).to_string();
            node["metadata"]["annotations"] = json!({DYNAMIC_DEVICES: devices});
            (name.clone(), Arc::new(from_value::<api::Node>(node).unwrap().into()))
        };
        let claim = |(name, claim): (&String, &Value)| {
            let claim: ResourceClaim = from_value(claim.clone()).unwrap();
            (format!("team/{name}"), Arc::new(claim.into()))
        };
        let pods = || {
            let typed = |pod: &Value| from_value::<api::Pod>(pod.clone()).unwrap();
            self.pods.iter().map(move |(name, pod)| (name.clone(), typed(pod)))
        };
        let volume_claim =
            |name: &String| (format!("team/{name}"), VolumeClaim { volume: Some(name.clone()) });
        let volume = |(name, nodes): (&String, &Value)| {
            (name.clone(), Volume { nodes: from_value(nodes.clone()).unwrap() })
        };
        Snapshot {
            config: Config::parse(b"node: {settlePeriod: 5s}").unwrap().into(),
            nodes: self.nodes.iter().map(node).collect(),
            pods: pods().map(|(name, pod)| (name, Arc::new(pod.into()))).collect(),
            reservations: pods().map(|(name, pod)| (name, Reservation::of(pod))).collect(),
            claims: self.claims.iter().map(claim).collect(),
            volume_claims: self.volumes.keys().map(volume_claim).collect(),
            volumes: self.volumes.iter().map(volume).collect(),
        }
    }
}

fn on_host(operator: &str, host: &str) -> Value {
    let expression = json!({"key": "host", "operator": operator, "values": [host]});
    json!({"nodeSelectorTerms": [{"matchExpressions": [expression]}]})
}
