//! How soon a burst of pods runs in each mode, beside the same pods with no accelerator.

use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use shardgate_core::reservation::NAME;
use shardgate_core::view::View;
use shardgate_k8s::watch::ApiServer;
use shardgate_tests::{Cluster, RUNTIME, Setup, Usage};
use tokio::time::timeout;

use crate::api;
use crate::report::{Samples, Target, figure, heading, row};

const PODS: usize = 50;
/// How many devices each mode that shares them has.
const DEVICES: usize = 5;
const ROUNDS: usize = 5;
const LONE_SLICES: usize = 2;
const WARM: &str = "dynamic slices, on reserved devices";
const COLD: &str = "dynamic slices, with none reserved";
const TIMEOUT: Duration = Duration::from_secs(180);

/// The kubelet goes on working for a moment after a pod has started or gone.
const REST: Duration = Duration::from_secs(3);

/// Each with a pattern for its command line.
const PROGRAMS: [(&str, &str); 3] = [
    ("our servers", "^shardgate-(plugin|webhook) serve"),
    ("the control plane", "^(kube-(apiserver|scheduler|controller)|etcd)"),
    ("the kubelet", "^kubelet"),
];

/// In seconds.
#[derive(Default)]
struct Tally {
    bound: Samples,
    running: Samples,
    spent: [Samples; PROGRAMS.len()],
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Created,
    Bound,
    Running,
}

pub(crate) fn measure() {
    let cluster = Cluster::start(Setup::DEFAULT.with_stock_clocks());
    cluster.simulate_cards();
    let models = [("dynamic", PODS), ("shared", DEVICES), ("sliced", DEVICES)];
    let models = models.into_iter().flat_map(|(model, count)| vec![model; count]);
    let mut inventory = Vec::from_iter(models.enumerate().map(|(index, model)| {
        json!({"manufacturer": "nvidia", "index": index, "name": model, "uuid": format!("GPU-{index}"),
            "memory": 81920, "appendix": {"minor_number": index}})
    }));
    cluster.node(1).add_device_nodes(&format!("/dev/nvidia{{0..{}}}", inventory.len()));
    cluster.node(1).add_device_nodes(&format!("/dev/davinci{{_manager,{{0..{DEVICES}}}}}"));
    inventory.extend((0..DEVICES).map(|id| {
        json!({"manufacturer": "ascend", "index": id, "name": "910A", "uuid": format!("D{id}"),
            "memory": 32768, "appendix": {"physical_id": id}})
    }));
    let rule = |mode: &str| json!({"match": {"model": mode}, "mode": mode, "allocation": "cdi"});
    let mut rules = ["sliced", "shared", "dynamic"].map(rule).to_vec();
    rules[0]["slices"] = json!(vec!["tenth"; 10]);
    // One place is for the slice that keeps the device reserved.
    rules[2]["shards"] = json!(PODS / DEVICES + 1);
    rules.push(json!({"match": {"vendor": "ascend"}, "mode": "partitioned", "partitions": vec!["vir02"; 10]}));
    let values = json!({
        "plugin": {"inventory": inventory, "hamiCore": {"enabled": true}},
        "config": {"node": {"settlePeriod": "2s"}, "slices": {"tenth": {"memory": "10%"}}, "devices": rules},
    });
    cluster.install(&values.to_string());
    cluster.await_allocatable("nvidia.com/gpu", PODS as u32);
    println!("\n{}", cluster.run_on_control_plane("shardgate-bench on-node bursts"));
}

/// This runs on the control plane, which sees the processes of the node too.
pub(crate) fn take_turns() {
    let contenders = [
        ("No accelerator and no webhook", "shardgate-system", json!({})),
        ("whole, of dynamic devices", "default", json!({"nvidia.com/gpu": 1})),
        ("shared", "default", json!({"nvidia.com/gpu.shared": 1})),
        ("sliced", "default", json!({"nvidia.com/gpu.sliced.tenth": 1})),
        ("partitioned", "default", json!({"huawei.com/npu.partitioned.vir02": 1})),
        (WARM, "default", slice()),
        (COLD, "default", slice()),
    ];
    let client = RUNTIME.block_on(Client::try_default()).unwrap();
    let (mut tallies, began) = (contenders.each_ref().map(|_| Tally::default()), Instant::now());
    let (mut order, mut random) = (Vec::from_iter(0..tallies.len()), fastrand::Rng::with_seed(1));
    let mut first = Tally::default();
    for _ in 0..ROUNDS {
        random.shuffle(&mut order);
        for turn in &order {
            let ((name, namespace, limits), tally) = (&contenders[*turn], &mut tallies[*turn]);
            in_time(async {
                if *name == WARM {
                    reserve_devices(&client).await;
                }
                burst(&client, namespace, limits, PODS, tally).await;
            });
        }
        for _ in 0..LONE_SLICES {
            in_time(burst(&client, "default", &slice(), 1, &mut first));
        }
    }
    let named = || contenders.iter().map(|it| it.0).zip(&tallies);
    for (percent, bound) in [(50, 1.1), (99, 1.5)] {
        heading(&format!("From creation to Running in a burst of {PODS} pods, p{percent}"));
        let plain = tallies[0].running.percentile(percent);
        figure(contenders[0].0, plain, "s");
        for (mode, tally) in named().skip(1) {
            let target = match mode {
                COLD => Target::None,
                WARM => Target::AtMost(f64::max(bound, 1.3)),
                _ => Target::AtMost(bound),
            };
            row(mode, tally.running.percentile(percent) / plain, "times", target);
        }
    }
    heading("From creation to bound, for a first slice on an idle cluster");
    figure("p50", first.bound.median(), "s");
    row("The slowest", first.bound.percentile(100), "s", Target::AtMost(2.0));
    for (mode, tally) in named() {
        heading(&format!("{mode}: where the time goes"));
        figure("From creation to bound, p50", tally.bound.median(), "s");
        for ((name, _), spent) in PROGRAMS.iter().zip(&tally.spent) {
            figure(&format!("Processor time of {name}, for a burst"), spent.median(), "s");
        }
    }
    let load = Usage::of("self").cpu.div_duration_f64(began.elapsed());
    heading(&format!("The load generator used {:.1}% of a core", 100.0 * load));
}

fn in_time(turn: impl Future<Output = ()>) {
    let limited = RUNTIME.block_on(async { timeout(TIMEOUT, turn).await });
    limited.expect("a pod did not start, or did not end");
}

fn slice() -> Value {
    json!({"nvidia.com/gpu.sliced": 1, "nvidia.com/gpu.sliced.memory-mib": 3000})
}

/// Runs a slice on each of the first devices. They end with the next burst.
async fn reserve_devices(client: &Client) {
    for index in 0..DEVICES {
        let mut pod = api::pod(&format!("keeper-{index}"), &slice());
        pod["metadata"]["labels"] = json!({"burst": "yes"});
        pod["metadata"]["annotations"] = json!({"nvidia.com/devices": index.to_string()});
        api::post(client, api::PODS, &pod).await.unwrap();
    }
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let mut stages = ApiServer::new(client.clone()).follow(pods, "", stage);
    let running = |view: &View<Stage>| view.iter().filter(|it| *it.1 == Stage::Running).count();
    stages.wait_for(|view| running(view) == DEVICES).await.unwrap();
    tokio::time::sleep(REST).await;
}

/// Creates `count` pods at once, and ends them again.
async fn burst(client: &Client, namespace: &str, limits: &Value, count: usize, tally: &mut Tally) {
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let mut stages = ApiServer::new(client.clone()).follow(pods.clone(), "", stage);
    stages.wait_for(|view| *view != View::Pending).await.unwrap();
    let names = Vec::from_iter((0..count).map(|number| format!("burst-{number}")));
    let start = async |name: &String| {
        let mut pod = api::pod(name, limits);
        pod["metadata"]["labels"] = json!({"burst": "yes"});
        let began = Instant::now();
        api::post(client, &format!("/api/v1/namespaces/{namespace}/pods"), &pod).await.unwrap();
        let reach = async |stage| {
            stages.clone().wait_for(|view| view.get(name) >= Some(&stage)).await.unwrap();
            began.elapsed().as_secs_f64()
        };
        (reach(Stage::Bound).await, reach(Stage::Running).await)
    };
    let spent = || PROGRAMS.map(|(_, command)| processor_time(command));
    let before = spent();
    for (bound, running) in join_all(names.iter().map(start)).await {
        tally.bound.add(bound);
        tally.running.add(running);
    }
    for ((samples, before), after) in tally.spent.iter_mut().zip(before).zip(spent()) {
        samples.add(after.saturating_sub(before).as_secs_f64());
    }
    let ours = ListParams::default().labels("burst");
    pods.delete_collection(&DeleteParams::default(), &ours).await.unwrap();
    stages.wait_for(|view| names.iter().all(|name| view.get(name).is_none())).await.unwrap();
    let ours = Api::<Pod>::namespaced(client.clone(), "shardgate-system");
    let mut ours = ApiServer::new(client.clone()).follow(ours, "", drop);
    let is_reserving = |view: &View<()>| view.iter().any(|(name, ())| name.starts_with(NAME));
    ours.wait_for(|view| view.is_known() && !is_reserving(view)).await.unwrap();
    tokio::time::sleep(REST).await;
}

fn stage(pod: Pod) -> Stage {
    if pod.status.and_then(|it| it.phase).as_deref() == Some("Running") {
        Stage::Running
    } else if pod.spec.and_then(|it| it.node_name).is_some() {
        Stage::Bound
    } else {
        Stage::Created
    }
}

fn processor_time(command: &str) -> Duration {
    let found = Command::new("pgrep").args(["--full", command]).output().unwrap();
    String::from_utf8(found.stdout).unwrap().lines().map(|pid| Usage::of(pid).cpu).sum()
}
