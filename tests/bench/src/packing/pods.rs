//! Submits the pods in their order, and counts what those that found a place have.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures_util::{StreamExt as _, stream};
use k8s_openapi::api::core::v1::Pod as StoredPod;
use kube::api::DeleteParams;
use kube::{Api, Client};
use serde_json::{Value, json};
use shardgate_core::dra;
use shardgate_k8s::watch::ApiServer;
use shardgate_tests::Usage;
use tokio::time::timeout;

use super::nodes::{MODEL, model_label};
use super::trace::Pod;
use super::{DEVICE_MIB, Mode};
use crate::api;

const MILLI: &str = "example.com/gpu-milli";
const RESERVING_TIME: Duration = Duration::from_secs(5);
const DECISION_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
enum Decision {
    Bound,
    Refused,
}

/// Returns a sentence on the load, which shows whether this process was the limit.
pub(super) async fn submit(client: &Client, mode: Mode, pods: &[Pod], at_once: usize) -> String {
    let stored = Api::<StoredPod>::default_namespaced(client.clone());
    let decisions = ApiServer::new(client.clone()).follow(stored.clone(), "", decision);
    let (began, before) = (Instant::now(), Usage::of("self").cpu);
    let place = async |(number, pod): (usize, &Pod)| {
        let (name, mut decisions) = (format!("pod-{number}"), decisions.clone());
        api::post(client, api::PODS, &manifest(&name, mode, pod)).await.unwrap();
        let decided = decisions.wait_for(|view| view.get(&name).is_some_and(Option::is_some));
        drop(timeout(DECISION_TIMEOUT, decided).await.expect("the scheduler is silent"));
        // The scheduler refuses a slice until a device has been reserved for it.
        let patience = if mode == Mode::Dynamic && is_slice(mode, pod) {
            RESERVING_TIME
        } else {
            Duration::ZERO
        };
        let bound = decisions.wait_for(|view| view.get(&name) == Some(&Some(Decision::Bound)));
        // No pod leaves, so it would never fit, and the scheduler would keep trying.
        if timeout(patience, bound).await.is_err() {
            stored.delete(&name, &DeleteParams::default()).await.unwrap();
        }
    };
    stream::iter(pods.iter().enumerate()).for_each_concurrent(at_once, place).await;
    let (took, spent) = (began.elapsed(), Usage::of("self").cpu.saturating_sub(before));
    format!(
        "{:.0} pods a second; the load generator used {:.0}% of a core",
        pods.len() as f64 / took.as_secs_f64(),
        100.0 * spent.div_duration_f64(took)
    )
}

/// What the bound pods asked for, in thousandths of a GPU. Their requests and claims must say the same.
///
/// In a burst, the scheduler of 1.34.3 can give out the same room twice. The plugin would make such
/// a claim wait, so it is left out, and counted in the second number.
pub(super) async fn allocated_milli(client: &Client, mode: Mode) -> (u64, usize) {
    let items = |list: Value| list["items"].as_array().cloned().unwrap_or_default();
    let bound =
        items(api::get(client, &format!("{}?fieldSelector=spec.nodeName!=", api::PODS)).await);
    let asked = bound.iter().map(|pod| pod["metadata"]["annotations"][MILLI].as_str().unwrap());
    let milli: u64 = asked.map(|text| text.parse::<u64>().unwrap()).sum();
    if mode != Mode::Dynamic {
        return (milli, 0);
    }
    let claims = items(api::get(client, "/apis/resource.k8s.io/v1/resourceclaims").await);
    let results =
        claims.iter().filter_map(|it| it["status"]["allocation"]["devices"]["results"].as_array());
    let (mut by_device, mut excess) = (BTreeMap::<_, u64>::new(), Vec::new());
    for result in results.flatten() {
        let mib = dra::mib(result["consumedCapacity"]["memory"].as_str().unwrap()).unwrap();
        let share = mib * 1000 / u64::from(DEVICE_MIB);
        let taken =
            by_device.entry((result["pool"].as_str(), result["device"].as_str())).or_default();
        if *taken + share <= 1000 { *taken += share } else { excess.push(share) }
    }
    let whole = bound.iter().filter_map(|pod| {
        pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"].as_str()
    });
    let whole: u64 = whole.map(|count| count.parse::<u64>().unwrap() * 1000).sum();
    let usable = whole + by_device.values().sum::<u64>();
    assert_eq!(usable + excess.iter().sum::<u64>(), milli);
    (usable, excess.len())
}

fn decision(pod: StoredPod) -> Option<Decision> {
    if pod.spec?.node_name.is_some() {
        return Some(Decision::Bound);
    }
    let conditions = pod.status?.conditions?;
    let refusal =
        conditions.into_iter().find(|it| it.reason.as_deref() == Some("Unschedulable"))?;
    // The scheduler may see a pod before its claim.
    (!refusal.message?.contains("not found")).then_some(Decision::Refused)
}

/// A pod asks for the least that the mode has for it.
fn is_slice(mode: Mode, pod: &Pod) -> bool {
    match mode {
        Mode::Whole => false,
        Mode::PreCut => pod.num_gpu == 1 && pod.gpu_milli <= 500,
        Mode::Dynamic => pod.num_gpu > 0 && pod.gpu_milli < 1000,
    }
}

fn manifest(name: &str, mode: Mode, pod: &Pod) -> Value {
    let limits = match pod.num_gpu {
        0 => json!({}),
        count if is_slice(mode, pod) => {
            json!({"nvidia.com/gpu.sliced": count, "nvidia.com/gpu.sliced.memory-mib": pod.gpu_milli * DEVICE_MIB / 1000})
        }
        count => json!({"nvidia.com/gpu": count}),
    };
    let mut manifest = api::pod(name, &limits);
    manifest["metadata"]["annotations"] = json!({MILLI: pod.milli().to_string()});
    manifest["spec"]["containers"][0]["resources"]["requests"] =
        json!({"cpu": format!("{}m", pod.cpu_milli), "memory": format!("{}Mi", pod.memory_mib)});
    if !pod.gpu_spec.is_empty() {
        let models = Vec::from_iter(pod.gpu_spec.split('|').map(model_label));
        let term =
            json!({"matchExpressions": [{"key": MODEL, "operator": "In", "values": models}]});
        manifest["spec"]["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    }
    manifest
}
