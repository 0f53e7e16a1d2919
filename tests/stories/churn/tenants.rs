//! Keeps short pods coming, and checks by their own word that none had what another held.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};
use shardgate_tests::Cluster;

use super::modes::Mode;
use super::volcano;
use super::witness::Witness;
use crate::pod;

/// More than fit, so that each freed ID is wanted at once.
const UNFINISHED: usize = 5;

#[derive(Default)]
pub(super) struct Churn {
    pub(super) done: AtomicBool,
    /// How often the mode has been changed.
    pub(super) changes: AtomicUsize,
    /// How many containers have started, and been checked.
    pub(super) started: AtomicUsize,
}

impl Churn {
    pub(super) fn mode(&self) -> Mode {
        Mode::ALL[self.changes.load(Relaxed) % Mode::ALL.len()]
    }

    /// Calls fail while things are broken, which is no fault of ours.
    pub(super) fn feed(&self, cluster: &Cluster) {
        let columns = "kubectl get pods -l churn --no-headers -o custom-columns=A:metadata.name,B:status.phase,C:metadata.labels.churn,U:metadata.uid,R:status.reason,T:status.containerStatuses[0].state.terminated.reason,D:metadata.deletionTimestamp";
        while !self.done.load(Relaxed) {
            thread::sleep(Duration::from_secs(1));
            let (mode, Ok(listed)) = (self.mode(), cluster.try_run(columns, "")) else {
                continue;
            };
            let pods = Vec::from_iter(listed.lines().filter(|it| it.ends_with("<none>")));
            let is_wanted = |it: &&str| {
                it.contains("Running") || it.contains("Pending") && it.contains(&mode.name())
            };
            let (wanted, over): (Vec<&str>, Vec<&str>) = pods.into_iter().partition(is_wanted);
            over.iter().filter(|it| it.contains("Failed")).for_each(|it| println!("{it}"));
            if !over.is_empty() {
                let names =
                    Vec::from_iter(over.iter().filter_map(|it| it.split(' ').next())).join(" ");
                drop(cluster.try_run(&format!("kubectl delete --wait=false pods {names}"), ""));
            }
            if mode == Mode::Scheduled {
                volcano::bind_next(cluster);
            }
            if wanted.len() < UNFINISHED {
                let items = vec![tenant(mode); UNFINISHED - wanted.len()];
                drop(cluster.create(&json!({"apiVersion": "v1", "kind": "List", "items": items})));
            }
        }
    }

    /// Replays the tenants' log against every claim that the kubelet's checkpoint has ever had.
    pub(super) fn audit(&self, cluster: &Cluster) {
        let (mut witness, mut seen) = (Witness::default(), 0);
        while !self.done.load(Relaxed) {
            thread::sleep(Duration::from_millis(100));
            let log = fs::read_to_string(cluster.node(1).path("/var/lib/kubelet/tenants/log"))
                .unwrap_or_default();
            let checkpoint =
                fs::read(cluster.plugin_dir().join("kubelet_internal_checkpoint")).unwrap();
            let checkpoint: Value = serde_json::from_slice(&checkpoint).unwrap();
            for entry in checkpoint["Data"]["PodDeviceEntries"].as_array().into_iter().flatten() {
                witness.claims.insert(
                    entry["PodUID"].as_str().unwrap().to_owned(),
                    entry["DeviceIDs"].to_string(),
                );
            }
            for line in log[seen..].split_inclusive('\n').filter(|it| it.ends_with('\n')) {
                seen += line.len();
                witness.hear(line).unwrap();
                self.started.fetch_add(line.starts_with("start").into(), Relaxed);
            }
        }
        println!("{} containers were checked", self.started.load(Relaxed));
    }
}

fn tenant(mode: Mode) -> Value {
    let (mut pod, kind) = (pod("", mode.limits()), mode.name());
    let script = format!(
        "trap : TERM
         echo start $POD {kind} $(find /dev -name nvidia?) ${{ASCEND_VISIBLE_DEVICES#void}} $ASCEND_VNPU_SPECS >>/t/log
         for i in $(seq 15); do sleep 0.2; echo alive $POD >>/t/log; done; echo end $POD >>/t/log"
    );
    let container = json!({
        "command": ["sh", "-c", script],
        "env": [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}],
        "volumeMounts": [{"name": "log", "mountPath": "/t"}],
    });
    json_patch::merge(&mut pod["spec"]["containers"][0], &container);
    let volume = json!({"name": "log", "hostPath": {"path": "/var/lib/kubelet/tenants", "type": "DirectoryOrCreate"}});
    json_patch::merge(
        &mut pod,
        &json!({
            "metadata": {"name": null, "generateName": "churn-", "labels": {"churn": kind}},
            "spec": {"restartPolicy": "Never", "volumes": [volume]},
        }),
    );
    pod
}
