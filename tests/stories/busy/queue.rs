//! Keeps a node full, with 30 pods waiting, and notes each pod that fails.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{panic, thread};

use serde_json::{Value, json};
use shardgate_tests::{Cluster, await_true};

use crate::{SHARED, pod};

pub(super) const SHARDS: usize = 10;
const WAITING: usize = 30;

#[derive(Default)]
pub(super) struct Queue {
    is_closed: AtomicBool,
    succeeded: AtomicUsize,
    /// The reason of each failed pod, by name.
    failed: Mutex<BTreeMap<String, String>>,
}

impl Queue {
    /// Runs `story` while the queue is fed.
    pub(super) fn during(cluster: &Cluster, story: impl FnOnce(&Self) + Send) {
        let queue = Self::default();
        thread::scope(|scope| {
            scope.spawn(|| queue.feed(cluster));
            let outcome = scope.spawn(|| story(&queue)).join();
            queue.is_closed.store(true, Relaxed);
            outcome.unwrap_or_else(|cause| panic::resume_unwind(cause));
        });
    }

    /// Waits for more pods to end well than were running, so some must have started from now on.
    /// Returns the pods that have failed since the last call.
    pub(super) fn await_progress(&self) -> BTreeMap<String, String> {
        let before = self.succeeded.load(Relaxed);
        await_true("new pods to run", || self.succeeded.load(Relaxed) > before + SHARDS + 2);
        std::mem::take(&mut self.failed.lock().unwrap())
    }

    fn feed(&self, cluster: &Cluster) {
        let columns = "N:metadata.name,P:status.phase,R:status.reason";
        let list = format!("kubectl get pods -l queued --no-headers -o custom-columns={columns}");
        while !self.is_closed.load(Relaxed) {
            let (mut unfinished, mut over) = (0, Vec::new());
            for line in cluster.run(&list).lines() {
                match Vec::from_iter(line.split_whitespace())[..] {
                    [name, "Succeeded", _] => {
                        self.succeeded.fetch_add(1, Relaxed);
                        over.push(name.to_owned());
                    }
                    [name, "Failed", reason] => {
                        self.failed.lock().unwrap().insert(name.into(), reason.into());
                        over.push(name.to_owned());
                    }
                    _ => unfinished += 1,
                }
            }
            if !over.is_empty() {
                cluster.run(&format!("kubectl delete pods --wait=false {}", over.join(" ")));
            }
            let items = Vec::from_iter((unfinished..SHARDS + WAITING).map(|_| holder()));
            // The webhook refuses these while the test has deleted its pods.
            drop(cluster.create(&json!({"apiVersion": "v1", "kind": "List", "items": items})));
            thread::sleep(Duration::from_secs(2));
        }
    }
}

fn holder() -> Value {
    let mut pod = pod("", json!({SHARED: 1}));
    pod["metadata"] = json!({"generateName": "queued-", "labels": {"queued": ""}});
    pod["spec"]["restartPolicy"] = json!("Never");
    pod["spec"]["containers"][0]["command"] = json!(["sleep", fastrand::u8(3..=9).to_string()]);
    pod
}
