//! How soon a burst of pods runs in each mode, beside the same pods with no accelerator.

use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use shardgate_core::view::View;
use shardgate_k8s::watch::ApiServer;
use shardgate_tests::{Cluster, RUNTIME, Setup, Usage, await_true};
use tokio::time::timeout;

use crate::api;
use crate::report::{Samples, Target, figure, heading, row};

const PODS: usize = 50;
/// How many devices each mode that shares them has.
const DEVICES: usize = 5;
const ROUNDS: usize = 5;
const TIMEOUT: Duration = Duration::from_secs(180);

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
    let models = [("whole", PODS), ("shared", DEVICES), ("sliced", DEVICES), ("dynamic", DEVICES)];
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
    let mut rules = ["sliced", "whole", "shared", "dynamic"].map(rule).to_vec();
    rules[0]["slices"] = json!(vec!["tenth"; 10]);
    // A burst that takes every place can leave its last claim unscheduled for minutes.
    rules[3]["shards"] = json!(PODS / DEVICES + 2);
    rules.push(json!({"match": {"vendor": "ascend"}, "mode": "partitioned", "partitions": vec!["vir02"; 10]}));
    let values = json!({
        "plugin": {"inventory": inventory, "hamiCore": {"enabled": true}},
        "config": {"slices": {"tenth": {"memory": "10%"}}, "devices": rules},
    });
    cluster.install(&values.to_string());
    cluster.await_allocatable("nvidia.com/gpu", PODS as u32);
    await_true("the slice", || !cluster.run("kubectl get resourceslices -o name").is_empty());
    println!("\n{}", cluster.run_on_control_plane("shardgate-bench on-node bursts"));
}

/// This runs on the control plane, which sees the processes of the node too.
pub(crate) fn take_turns() {
    let contenders = [
        ("No accelerator and no webhook", "shardgate-system", json!({})),
        ("whole", "default", json!({"nvidia.com/gpu": 1})),
        ("shared", "default", json!({"nvidia.com/gpu.shared": 1})),
        ("sliced", "default", json!({"nvidia.com/gpu.sliced.tenth": 1})),
        ("partitioned", "default", json!({"huawei.com/npu.partitioned.vir02": 1})),
        (
            "dynamic",
            "default",
            json!({"nvidia.com/gpu.sliced": 1, "nvidia.com/gpu.sliced.memory-mib": 3000}),
        ),
    ];
    let client = RUNTIME.block_on(Client::try_default()).unwrap();
    let (mut tallies, began) = (contenders.each_ref().map(|_| Tally::default()), Instant::now());
    let (mut order, mut random) = (Vec::from_iter(0..tallies.len()), fastrand::Rng::with_seed(1));
    for _ in 0..ROUNDS {
        random.shuffle(&mut order);
        for turn in &order {
            let ((_, namespace, limits), tally) = (&contenders[*turn], &mut tallies[*turn]);
            let burst = async { timeout(TIMEOUT, burst(&client, namespace, limits, tally)).await };
            RUNTIME.block_on(burst).expect("a pod did not start, or did not end");
        }
    }
    let named = || contenders.iter().map(|it| it.0).zip(&tallies);
    for (percent, bound) in [(50, 1.1), (99, 1.5)] {
        heading(&format!("From creation to Running in a burst of {PODS} pods, p{percent}"));
        let plain = tallies[0].running.percentile(percent);
        figure(contenders[0].0, plain, "s");
        for (mode, tally) in named().skip(1) {
            row(mode, tally.running.percentile(percent) / plain, "times", Target::AtMost(bound));
        }
    }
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

/// Creates all pods at once, and ends them again.
async fn burst(client: &Client, namespace: &str, limits: &Value, tally: &mut Tally) {
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let mut stages = ApiServer::new(client.clone()).follow(pods.clone(), "", stage);
    stages.wait_for(|view| *view != View::Pending).await.unwrap();
    let names = Vec::from_iter((0..PODS).map(|number| format!("burst-{number}")));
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
    // The kubelet cleans up for a moment longer.
    tokio::time::sleep(Duration::from_secs(3)).await;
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
