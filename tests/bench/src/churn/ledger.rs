//! What became of each pod of a run, as the API server shows it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, Client, ResourceExt as _};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardgate_core::reservation::{DYNAMIC_DEVICES, DynamicDevice};
use shardgate_core::view::View;
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch::Receiver;

use super::{DEVICES_PER_NODE, NODES, load};
use crate::api;

pub(super) const GRACE: Duration = Duration::from_secs(3);
/// A claim is freed a moment after its pod has gone.
const FREEING_TIME: Duration = Duration::from_secs(1);

/// The UID of a pod, and the name of its device.
type Holdings = Vec<(String, String)>;

pub(super) struct Ledger {
    pods: Receiver<View<SeenPod>>,
    by_claims: Receiver<View<Holdings>>,
    by_nodes: Receiver<View<Holdings>>,
    /// By the pod's name.
    entries: BTreeMap<String, Entry>,
    /// By the pod's UID.
    devices: BTreeMap<String, String>,
    /// In eighths of a device, summed over the looks.
    allocated: u64,
    working: u64,
    looks: u64,
}

#[derive(Clone, PartialEq)]
struct SeenPod {
    uid: String,
    is_bound: bool,
    is_nominated: bool,
    is_ending: bool,
}

struct Entry {
    is_production: bool,
    eighths: u64,
    uid: String,
    created: Instant,
    bound: Option<Instant>,
    gone: Option<Instant>,
    has_victims: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Outcome {
    /// Of the production pods, in seconds.
    pub(super) waits: Vec<f64>,
    /// The same, of those that had victims.
    pub(super) waits_with_victims: Vec<f64>,
    pub(super) unbound: usize,
    pub(super) allocated_percent: f64,
    pub(super) working_percent: f64,
    pub(super) evictions: usize,
    pub(super) overtaken: usize,
    pub(super) useless: usize,
}

impl Ledger {
    pub(super) fn follow(client: &Client) -> Self {
        let server = ApiServer::new(client.clone());
        let live = "status.phase!=Succeeded,status.phase!=Failed";
        Self {
            pods: server.follow(Api::default_namespaced(client.clone()), live, seen),
            by_claims: server.follow(Api::default_namespaced(client.clone()), "", of_claim),
            by_nodes: server.follow(Api::all(client.clone()), "", of_node),
            entries: BTreeMap::new(),
            devices: BTreeMap::new(),
            allocated: 0,
            working: 0,
            looks: 0,
        }
    }

    /// Returns the manifest, which the caller must create at once.
    pub(super) fn add(&mut self, is_production: bool, eighths: u64, seconds: u32) -> Value {
        let name = format!("pod-{}", self.entries.len());
        let manifest = load::manifest(&name, is_production, eighths, seconds);
        let created = Instant::now();
        let entry = Entry {
            is_production,
            eighths,
            uid: String::new(),
            created,
            bound: None,
            gone: None,
            has_victims: false,
        };
        self.entries.insert(name, entry);
        manifest
    }

    pub(super) fn waiting_batch_pods(&self, eighths: u64) -> usize {
        let batch = self.entries.values().filter(|it| !it.is_production && it.eighths == eighths);
        batch.filter(|it| it.bound.is_none()).count()
    }

    pub(super) fn look(&mut self, is_measured: bool) {
        let now = Instant::now();
        for holdings in [&self.by_claims, &self.by_nodes] {
            self.devices.extend(holdings.borrow().iter().flat_map(|(_, all)| all.clone()));
        }
        let pods = self.pods.borrow().clone();
        self.looks += u64::from(is_measured);
        for (name, entry) in &mut self.entries {
            let Some(pod) = pods.get(name) else {
                entry.gone = entry.gone.or(entry.bound.and(Some(now)));
                continue;
            };
            entry.uid.clone_from(&pod.uid);
            entry.has_victims |= pod.is_nominated;
            entry.bound = entry.bound.or(pod.is_bound.then_some(now));
            if is_measured && pod.is_bound {
                self.allocated += entry.eighths;
                self.working += if pod.is_ending { 0 } else { entry.eighths };
            }
        }
    }

    pub(super) async fn outcome(mut self, client: &Client) -> Outcome {
        let mut outcome = Outcome::default();
        let path = "/api/v1/namespaces/default/events?fieldSelector=reason=Preempted,reportingComponent=shardgate-webhook";
        for event in api::get(client, path).await["items"].as_array().unwrap() {
            let said = event["message"].as_str().unwrap();
            let name = said.split(['/', ',']).nth(1).unwrap();
            let victim = &self.entries[event["involvedObject"]["name"].as_str().unwrap()];
            let waiting = &self.entries[name];
            assert!(waiting.is_production && !victim.is_production, "{event}");
            outcome.evictions += 1;
            if !self.has_served(victim, waiting) {
                let free = victim.gone.map(|gone| gone + FREEING_TIME);
                let is_overtaken =
                    waiting.bound.is_some_and(|bound| free.is_none_or(|free| bound < free));
                *(if is_overtaken { &mut outcome.overtaken } else { &mut outcome.useless }) += 1;
            }
            self.entries.get_mut(name).unwrap().has_victims = true;
        }
        for entry in self.entries.values().filter(|entry| entry.is_production) {
            let wait = entry.bound.unwrap_or_else(Instant::now) - entry.created;
            let grace = if entry.has_victims { GRACE } else { Duration::ZERO };
            let seconds = wait.saturating_sub(grace).as_secs_f64();
            outcome.waits.push(seconds);
            outcome.waits_with_victims.extend(entry.has_victims.then_some(seconds));
            outcome.unbound += usize::from(entry.bound.is_none());
        }
        let all = (self.looks * u64::from(NODES) * u64::from(DEVICES_PER_NODE) * 8) as f64;
        outcome.allocated_percent = 100.0 * self.allocated as f64 / all;
        outcome.working_percent = 100.0 * self.working as f64 / all;
        outcome
    }

    /// Whether the victim's device went to its waiting pod, or to a production pod that swapped with it.
    fn has_served(&self, victim: &Entry, waiting: &Entry) -> bool {
        let device = &self.devices[&victim.uid];
        let takers = self
            .entries
            .values()
            .filter(|it| it.is_production && self.devices.get(&it.uid) == Some(device));
        takers.into_iter().any(|taker| {
            taker.uid == waiting.uid
                || victim.gone.is_some()
                    && taker.bound >= victim.gone
                    && taker.bound <= waiting.bound
        })
    }
}

fn seen(pod: Pod) -> SeenPod {
    SeenPod {
        uid: pod.uid().unwrap(),
        is_ending: pod.metadata.deletion_timestamp.is_some(),
        is_bound: pod.spec.is_some_and(|spec| spec.node_name.is_some()),
        is_nominated: pod.status.is_some_and(|status| status.nominated_node_name.is_some()),
    }
}

fn of_claim(claim: ResourceClaim) -> Holdings {
    let status = claim.status.unwrap_or_default();
    let results = status.allocation.and_then(|it| it.devices?.results).unwrap_or_default();
    let users = status.reserved_for.into_iter().flatten();
    users.zip(results).map(|(user, result)| (user.uid, result.device)).collect()
}

fn of_node(node: Node) -> Holdings {
    let text = node.annotations().get(DYNAMIC_DEVICES).map_or("[]", String::as_str);
    let devices: Vec<DynamicDevice> = serde_json::from_str(text).unwrap();
    devices
        .into_iter()
        .filter_map(|it| Some((it.holder?.to_string(), it.name.to_string())))
        .collect()
}
