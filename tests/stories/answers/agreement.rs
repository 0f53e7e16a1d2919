//! Random pods, for each of which `capacity --fit` and `explain` must agree with the real scheduler.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use shardgate_core::reservation::DYNAMIC_DEVICES;
use shardgate_tests::{Cluster, await_some, await_true, yaml};

use super::{LOST_CLAIM, ask, cluster};
use crate::{SHARED, pod, setting};

/// No pod ends within a round, so one that does not fit must still wait at the round's end.
const ROUND: usize = 25;
const GPU: &str = "nvidia.com/gpu";
/// The planner reserves a device in about a second.
const TIME_TO_BE_WRONG: Duration = Duration::from_secs(3);

#[test]
#[ignore = "needs a cluster"]
fn capacity_and_explain_agree_with_the_scheduler() {
    let cluster = &cluster();
    let seed = setting("SOAK_SEED", 1);
    let pods = setting("AGREEMENT_PODS", 100) as usize;
    let mut random = Rng::with_seed(seed);
    let uuids =
        Vec::from_iter(devices(cluster).iter().map(|it| it["uuid"].as_str().unwrap().to_owned()));
    let mut outcomes = BTreeMap::<String, usize>::new();
    for round in 0..pods / ROUND {
        let mut waiting = Vec::new();
        for number in round * ROUND..(round + 1) * ROUND {
            let pod = generate(&mut random, &format!("p{number}"), &uuids);
            let outcome = try_one(cluster, &pod, &mut waiting);
            *outcomes.entry(outcome).or_default() += 1;
        }
        fill_up(cluster, &mut random, &uuids, &mut waiting);
        sleep(TIME_TO_BE_WRONG);
        for name in waiting {
            let pod = cluster.get(&format!("pod {name}"));
            assert!(
                pod["spec"]["nodeName"].is_null(),
                "seed {seed}: it was said not to fit: {pod}"
            );
        }
        cluster.run("kubectl delete pods --all --grace-period=1");
        await_true("the devices to be free", || {
            devices(cluster).iter().all(|it| it["state"] == "free")
        });
    }
    println!("{outcomes:#?}");
    assert!(outcomes["bound"] > pods / 5 && outcomes.len() > 10, "the pods are too much alike");
}

/// Returns `bound`, or the words of the cause without its figures.
fn try_one(cluster: &Cluster, pod: &Value, waiting: &mut Vec<String>) -> String {
    let name = pod["metadata"]["name"].as_str().unwrap();
    let (fit, is_fine) = ask(cluster, "capacity --fit -", &pod.to_string());
    assert_eq!(is_fine, fit["count"].as_u64().unwrap() > 0, "{fit}");
    let created = cluster.create(pod);
    println!("{pod}\n{fit}");
    if is_fine {
        created.unwrap();
        let node = await_bound(cluster, pod);
        assert!(fit["nodes"].get(&node).is_some(), "{name} went to {node}");
        return "bound".to_owned();
    }
    let cause = fit["cause"].as_str().unwrap();
    if let Some(refusal) = cause.strip_prefix("it would be refused: ") {
        assert!(created.unwrap_err().contains(refusal));
        return "refused".to_owned();
    }
    created.unwrap();
    let explained = await_some(&format!("the scheduler to try {name}"), || {
        let (explained, _) = ask(cluster, &format!("explain {name}"), "");
        assert!(explained["node"].is_null(), "{explained}");
        let cause = explained["cause"].as_str().filter(|it| !it.contains("not looked at"))?;
        (!recreate_if_lost(cluster, pod, cause)).then(|| cause.to_owned())
    });
    assert_eq!(explained, cause);
    waiting.push(name.to_owned());
    cause.split(['(', '"']).next().unwrap().replace(|c: char| c.is_ascii_digit(), "")
}

/// Creates as many pods as `capacity --fit` has room for. They must all be bound, and one more not.
fn fill_up(cluster: &Cluster, random: &mut Rng, uuids: &[String], waiting: &mut Vec<String>) {
    let one_that_fits = |_| {
        let mut pod = generate(random, "last", uuids);
        // With several claims to a pod, the count depends on how the scheduler arranges them.
        pod["spec"]["containers"].as_array_mut().unwrap().truncate(1);
        let count = ask(cluster, "capacity --fit -", &pod.to_string()).0["count"].as_u64().unwrap();
        (count > 0).then_some((pod, count))
    };
    let Some((last, count)) = (0..20).find_map(one_that_fits) else { return };
    println!("{count} of {last}");
    for name in (0..count).map(|number| format!("copy-{number}")) {
        let mut copy = last.clone();
        copy["metadata"]["name"] = json!(name);
        cluster.create(&copy).unwrap();
        await_bound(cluster, &copy);
    }
    assert_ne!(try_one(cluster, &last, waiting), "bound");
}

/// Also waits until the plugin has said which devices a pod for whole ones got.
fn await_bound(cluster: &Cluster, written: &Value) -> String {
    let name = written["metadata"]["name"].as_str().unwrap();
    let pod = await_some(&format!("{name} to be bound"), || {
        let pod = cluster.get(&format!("pod {name}"));
        let is_bound = pod["spec"]["nodeName"].is_string();
        if !is_bound && pod["spec"]["resourceClaims"][1].is_object() {
            let (explained, _) = ask(cluster, &format!("explain {name}"), "");
            recreate_if_lost(cluster, written, explained["cause"].as_str().unwrap_or_default());
        }
        is_bound.then_some(pod)
    });
    if pod["spec"].to_string().contains(&format!("\"{GPU}\":")) {
        await_true(&format!("the device of {name}"), || {
            devices(cluster).iter().any(|device| device["holder"] == pod["metadata"]["uid"])
        });
    }
    pod["spec"]["nodeName"].as_str().unwrap().to_owned()
}

/// Under load, Kubernetes 1.34 does that to some pods with several claims. This follows the remedy.
fn recreate_if_lost(cluster: &Cluster, pod: &Value, cause: &str) -> bool {
    let is_lost = cause.contains(LOST_CLAIM);
    if is_lost {
        let name = pod["metadata"]["name"].as_str().unwrap();
        cluster.run(&format!("kubectl delete pod {name} --cascade=foreground"));
        cluster.create(pod).unwrap();
    }
    is_lost
}

fn devices(cluster: &Cluster) -> Vec<Value> {
    let of_node = |node: &Value| {
        yaml(node["metadata"]["annotations"][DYNAMIC_DEVICES].as_str().unwrap())
            .as_array()
            .unwrap()
            .clone()
    };
    cluster.get("nodes")["items"].as_array().unwrap().iter().flat_map(of_node).collect()
}

fn generate(random: &mut Rng, name: &str, uuids: &[String]) -> Value {
    let memory = |random: &mut Rng| json!({"nvidia.com/gpumem": random.u64(1..=22) * 1000});
    let mut limits = match random.u8(..12) {
        0 => json!({GPU: random.u8(1..=4)}),
        1 => json!({SHARED: 1}),
        2 => json!({"nvidia.com/gpumem-percentage": random.u8(1..=9) * 10}),
        3 => json!({"nvidia.com/gpumem": random.u64(25..=90) * 1000}),
        _ => memory(random),
    };
    let is_slice = limits.get(GPU).or(limits.get(SHARED)).is_none();
    if is_slice && random.u8(..3) == 0 {
        limits["nvidia.com/gpucores"] = json!(random.choice([30, 60, 100]));
    }
    if is_slice && random.u8(..6) == 0 {
        limits[GPU] = json!(2);
    }
    if random.u8(..6) == 0 {
        limits["cpu"] = json!(random.choice(["700m", "1100m", "64"]));
    }
    let mut pod = pod(name, limits);
    pod["spec"]["terminationGracePeriodSeconds"] = json!(0);
    let other = |name, limits| json!({"name": name, "image": "busybox:1.37", "command": ["true"], "resources": {"limits": limits}});
    match random.u8(..8) {
        0 if is_slice => pod["spec"]["initContainers"] = json!([other("init", memory(random))]),
        1 | 2 if is_slice => {
            let mut second = other("second", memory(random));
            second["command"] = Value::Null;
            pod["spec"]["containers"].as_array_mut().unwrap().push(second);
        }
        _ => {}
    }
    let some = |random: &mut Rng| {
        let count = random.usize(1..=3);
        random.choose_multiple(uuids.iter().map(String::as_str), count).join(",")
    };
    match random.u8(..10) {
        0 => pod["metadata"]["annotations"] = json!({"nvidia.com/use-gpuuuid": some(random)}),
        1 => pod["metadata"]["annotations"] = json!({"nvidia.com/nouse-gpuuuid": some(random)}),
        2 => {
            let model = random.choice(["Stand-in", "H200"]);
            pod["metadata"]["annotations"] = json!({"nvidia.com/use-gputype": model});
        }
        _ => {}
    }
    if random.u8(..4) == 0 {
        let node = format!("node-{}", random.u8(1..=4));
        pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node});
    }
    if random.bool() {
        pod["spec"]["tolerations"] = json!([{"key": "dedicated", "operator": "Exists"}]);
    }
    pod
}
