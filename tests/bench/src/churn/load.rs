//! Keeps a queue of batch pods waiting, and sends production pods at random. This runs on a node.

use std::time::{Duration, Instant};

use fastrand::Rng;
use kube::Client;
use serde_json::{Value, json};
use shardgate_tests::RUNTIME;
use tokio::time::sleep;

use super::DEVICE_MIB;
use super::ledger::{GRACE, Ledger};
use crate::api;

/// In eighths of a device. All eight make a whole-device pod.
const PRODUCTION_SIZES: [u64; 8] = [1, 2, 2, 3, 4, 4, 6, 8];
/// Two of each always wait, so that every gap is filled at once.
const BATCH_SIZES: [u64; 5] = [8, 6, 4, 3, 2];
const TICK: Duration = Duration::from_millis(50);
/// The cluster fills, and then its first pods end.
const WARM_UP: Duration = Duration::from_secs(90);
/// The last production pods get this long to be bound.
const COOL_DOWN: Duration = Duration::from_secs(25);
const MEAN_GAP_SECONDS: f64 = 3.0;

/// Reads its minutes and seed from standard input, and prints the outcome as JSON.
pub(crate) fn run() {
    let (minutes, seed): (u64, u64) = serde_json::from_reader(std::io::stdin().lock()).unwrap();
    // Each kind has its own sequence, so that both runs get the same production pods.
    let mut batch = Rng::with_seed(seed);
    let mut production = batch.fork();
    RUNTIME.block_on(async {
        let client = Client::try_default().await.unwrap();
        let mut ledger = Ledger::follow(&client);
        let start = Instant::now() + WARM_UP;
        let end = start + Duration::from_secs(60 * minutes);
        let mut next_arrival = start;
        while Instant::now() < end + COOL_DOWN {
            let now = Instant::now();
            ledger.look((start..end).contains(&now));
            let pod = if (next_arrival..end).contains(&now) {
                next_arrival +=
                    Duration::from_secs_f64(-MEAN_GAP_SECONDS * (1.0 - production.f64()).ln());
                let eighths = production.choice(PRODUCTION_SIZES).unwrap();
                Some(ledger.add(true, eighths, production.u32(10..=30)))
            } else {
                let lacking =
                    BATCH_SIZES.into_iter().find(|size| ledger.waiting_batch_pods(*size) < 2);
                lacking.map(|eighths| ledger.add(false, eighths, batch.u32(60..=180)))
            };
            if let Some(pod) = pod {
                api::post(&client, api::PODS, &pod).await.unwrap();
            }
            sleep(TICK).await;
        }
        println!("{}", json!(ledger.outcome(&client).await));
    });
}

/// It ignores SIGTERM, so an eviction takes all of its grace period.
pub(super) fn manifest(name: &str, is_production: bool, eighths: u64, seconds: u32) -> Value {
    let limits = match eighths {
        8 => json!({"nvidia.com/gpu": 1}),
        _ => json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": DEVICE_MIB * eighths / 8}),
    };
    let mut pod = api::pod(name, &limits);
    let script = format!("trap '' TERM; sleep {seconds}");
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    pod["spec"]["restartPolicy"] = json!("Never");
    pod["spec"]["terminationGracePeriodSeconds"] = json!(GRACE.as_secs());
    pod["spec"]["priorityClassName"] = json!(is_production.then_some("production"));
    pod
}
