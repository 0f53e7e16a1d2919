//! Each test describes a cluster, and reads the actions as words.

mod fit;
mod idle;
mod lifecycle;
mod placement;
mod preemption;
mod properties;
mod queue;
mod spread;
mod stuck;
mod turn;

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{self as api, PodTemplate};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, from_value, json};
use shardgate_core::config::Config;
use shardgate_core::dra::{DRIVER, HoldSelector, Selector};
use shardgate_core::hold::HOLDS;
use shardgate_core::reservation::{CONTAINER, DYNAMIC_DEVICES, NAME};

use crate::objects::{Pod, Reservation, Volume, VolumeClaim};
use crate::{Action, Notice, Snapshot, Timers, plan};

const GPU: &str = "nvidia.com/gpu";
/// The Unix time at which a test begins.
const START: Duration = Duration::from_secs(1_800_000_000);

/// The objects are JSON, by name, so that a test can set any field.
#[derive(Default)]
struct Cluster {
    nodes: BTreeMap<String, Value>,
    devices: BTreeMap<String, Vec<Value>>,
    pods: BTreeMap<String, Value>,
    claims: BTreeMap<String, Value>,
    /// The node affinity of a volume, and of the claim of the same name.
    volumes: BTreeMap<String, Value>,
    budgets: BTreeMap<String, Value>,
    /// The names of the hand-written templates for our devices.
    templates: Vec<&'static str>,
    /// The configuration's section.
    admission: &'static str,
    /// Each as its pod's name and its text.
    notices: Vec<String>,
    timers: Timers,
    now: Duration,
    created: usize,
}

impl Cluster {
    /// Each node has 8 processors, and devices of 1000 MiB that are called like `a0`.
    fn new(nodes: &[(&str, usize)]) -> Self {
        let mut cluster = Self { now: START, ..Self::default() };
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
        let created = self.time(self.created as u64);
        let pod = json!({
            "metadata": {"name": name, "uid": name, "namespace": "team", "creationTimestamp": created},
            "spec": {"containers": [{"name": "main", "resources": {"requests": requests}}]},
            "status": {"conditions": [{"type": "PodScheduled", "status": "False"}]},
        });
        self.pods.insert(name.to_owned(), pod);
        self.pod(name)
    }

    /// That many seconds from now.
    fn time(&self, seconds: u64) -> String {
        Timestamp::from_second((self.now.as_secs() + seconds) as i64).unwrap().to_string()
    }

    fn whole(&mut self, name: &str, count: u32) -> &mut Value {
        self.waiting(name, json!({GPU: count.to_string()}))
    }

    fn slice(&mut self, name: &str, mib: u64) -> &mut Value {
        let vendor = Selector::Equals("vendor", "nvidia".into()).to_string();
        let hold = HoldSelector { key: name.into(), priority: Some(0) }.to_string();
        let request = json!({"name": "r", "exactly": {
            "deviceClassName": DRIVER,
            "selectors": [{"cel": {"expression": vendor}}, {"cel": {"expression": hold}}],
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

    fn run_whole(&mut self, name: &str, device: &str) -> &mut Value {
        self.whole(name, 1);
        self.device(device)["state"] = json!("whole");
        self.device(device)["holder"] = json!(name);
        self.run(name, device)
    }

    fn run(&mut self, name: &str, device: &str) -> &mut Value {
        let pod = self.pod(name);
        pod["spec"]["nodeName"] = json!(device[..1]);
        pod["status"] = json!({"phase": "Running"});
        pod
    }

    /// Reserves a device, and runs slices of these sizes and priorities on it, called like `a0-1`.
    fn fill(&mut self, device: &str, slices: &[(u64, i32)]) {
        self.hold(&format!("for-{device}"), device);
        for (number, (mib, priority)) in slices.iter().enumerate() {
            let name = format!("{device}-{number}");
            self.run_slice(&name, *mib, device);
            self.run(&name, device)["spec"]["priority"] = json!(priority);
        }
    }

    /// The holds on the Nodes, as each pod's name and its devices.
    fn holds(&self) -> String {
        let snapshot = self.snapshot();
        let holds =
            snapshot.nodes.iter().flat_map(|(_, node)| &node.holds).flat_map(|it| &it.holds);
        let devices = |all: &[shardgate_core::text::Interned]| {
            Vec::from_iter(all.iter().map(ToString::to_string)).join("+")
        };
        Vec::from_iter(holds.map(|it| format!("{} {}", it.pod, devices(&it.devices)))).join(", ")
    }

    /// The plugins publish the holds.
    fn confirm(&mut self) {
        for (name, node) in self.snapshot().nodes.iter() {
            let version = node.holds.as_ref().map(|holds| holds.version);
            self.devices
                .get_mut(name)
                .unwrap()
                .iter_mut()
                .for_each(|it| it["confirmedHolds"] = json!(version));
        }
    }

    /// Plans until the holds are confirmed and nothing more happens. Returns the victims' names.
    fn victims(&mut self) -> String {
        let mut victims = Vec::new();
        for _ in 0..6 {
            let actions = self.after(1);
            let evictions = actions.split(", ").filter_map(|it| it.strip_prefix("evict "));
            victims.extend(evictions.map(str::to_owned));
            self.confirm();
        }
        victims.join(" ")
    }

    /// The latest notice on a pod.
    fn told(&self, name: &str) -> &str {
        let mut notices = self.notices.iter().rev();
        notices.find_map(|it| it.strip_prefix(name)?.strip_prefix(": ")).unwrap_or_default()
    }

    fn run_slice(&mut self, name: &str, mib: u64, device: &str) {
        self.slice(name, mib)["spec"]["nodeName"] = json!(device[..1]);
        let user = json!({"resource": "pods", "name": name, "uid": name});
        let result = json!({
            "request": "r", "driver": DRIVER, "pool": device[..1], "device": device,
            "consumedCapacity": {"memory": format!("{mib}Mi"), "shares": "100k"},
        });
        self.claims.get_mut(name).unwrap()["status"] =
            json!({"allocation": {"devices": {"results": [result]}}, "reservedFor": [user]});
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
        let plan = plan(&snapshot, &mut self.timers, self.now);
        self.notices.extend(plan.notices.iter().map(|notice| match notice {
            Notice::Waiting(pod, status) => format!("{}: {}", pod.name, status.describe()),
            Notice::Stuck(pod, impasse) => format!("{}: {}", pod.name, impasse.describe()),
            Notice::Misfit(pod, problem) => format!("{}: {problem}", pod.name),
            Notice::Idle(pod, _) => format!("{}: idle", pod.name),
        }));
        Vec::from_iter(plan.actions.iter().map(|action| self.apply(action))).join(", ")
    }

    fn plan(&mut self) -> String {
        self.after(0)
    }

    fn apply(&mut self, action: &Action) -> String {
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
                name.to_string()
            }
            Action::Release(Reservation { name, .. }) => {
                self.pod(name)["metadata"]["annotations"] = json!({"shardgate.dev/released": ""});
                name.to_string()
            }
            Action::Keep(Reservation { name, .. }) => {
                self.pod(name)["metadata"]["annotations"] = json!({});
                name.to_string()
            }
            Action::Delete(Reservation { name, .. }) => {
                self.end(name);
                name.to_string()
            }
            Action::Widen(widening) => format!("{} by {:?}", widening.claim, widening.sizes),
            Action::Replace(Pod { name, .. }, _) => {
                self.end(name);
                name.to_string()
            }
            Action::Hold(node, holds) => {
                let annotations = holds.as_ref().map(|it| json!({HOLDS: json!(it).to_string()}));
                self.node(&node.name)["metadata"]["annotations"] = json!(annotations);
                node.name.to_string()
            }
            Action::Evict(eviction) => {
                let mut names = Vec::from_iter(eviction.victims.iter().map(|(pod, _)| &*pod.name));
                names.sort();
                for name in &names {
                    self.pod(name)["metadata"]["deletionTimestamp"] = json!(self.time(30));
                }
                names.join(" ")
            }
        };
        format!("{} {subject}", action.name())
    }

    fn snapshot(&self) -> Snapshot {
        let node = |(name, node): (&String, &Value)| {
            let mut node = node.clone();
            let devices = json!(self.devices[name]).to_string();
            node["metadata"]["annotations"][DYNAMIC_DEVICES] = json!(devices);
            (name.clone(), Box::new(from_value::<api::Node>(node).unwrap().into()))
        };
        let claim = |(name, claim): (&String, &Value)| {
            let claim: ResourceClaim = from_value(claim.clone()).unwrap();
            (format!("team/{name}"), Box::new(claim.into()))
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
        let budget = |(name, budget): (&String, &Value)| {
            let budget: PodDisruptionBudget = from_value(budget.clone()).unwrap();
            (format!("team/{name}"), budget.into())
        };
        let config = format!("{{node: {{settlePeriod: 5s}}, admission: {{{}}}}}", self.admission);
        Snapshot {
            config: Config::parse(config.as_bytes()).unwrap().into(),
            namespaces: [("team".to_owned(), BTreeMap::new())].into_iter().collect(),
            budgets: self.budgets.iter().map(budget).collect(),
            nodes: self.nodes.iter().map(node).collect(),
            pods: pods().filter_map(|(name, pod)| Some((name, Pod::of(pod)?.into()))).collect(),
            reservations: pods()
                .filter_map(|(name, pod)| Some((name, Reservation::of(pod)?.into())))
                .collect(),
            claims: self.claims.iter().map(claim).collect(),
            templates: self.templates.iter().map(|name| (format!("team/{name}"), ())).collect(),
            volume_claims: self.volumes.keys().map(volume_claim).collect(),
            volumes: self.volumes.iter().map(volume).collect(),
        }
    }
}

fn on_host(operator: &str, host: &str) -> Value {
    let expression = json!({"key": "host", "operator": operator, "values": [host]});
    json!({"nodeSelectorTerms": [{"matchExpressions": [expression]}]})
}
