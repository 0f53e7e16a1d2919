//! Pods that say what they hold, and the judge of what they said.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};
use shardgate_tests::Node;

use crate::{pod, slice};

const WHOLE: &str = "whole";

/// Without `mib` it asks for a whole device. It logs its size and device every 0.2 s, and ignores SIGTERM as a busy program would.
/// It does not end while the node has the file `/var/lib/kubelet/tenants/stay`.
pub(crate) fn tenant(mib: Option<u64>, ticks: u32) -> Value {
    let (mut pod, size) = match mib {
        Some(mib) => (slice("", mib), format!("{mib}m")),
        None => (pod("", json!({"nvidia.com/gpu": 1})), WHOLE.to_owned()),
    };
    let script = format!(
        "trap : TERM; say() {{ echo $HOSTNAME {size} ${{CUDA_DEVICE_MEMORY_LIMIT:-{WHOLE}}} /dev/nvidia[0-9]* >>/t/dynamic; }}
         while [ -e /t/stay ]; do say; sleep 1; done
         for i in $(seq {ticks}); do say; sleep 0.2; done"
    );
    let container = json!({"command": ["sh", "-c", script], "volumeMounts": [{"name": "log", "mountPath": "/t"}]});
    json_patch::merge(&mut pod["spec"]["containers"][0], &container);
    let volume = json!({"name": "log", "hostPath": {"path": "/var/lib/kubelet/tenants", "type": "DirectoryOrCreate"}});
    let metadata = json!({"name": null, "generateName": "tenant-", "labels": {"tenant": ""}});
    json_patch::merge(
        &mut pod,
        &json!({"metadata": metadata, "spec": {"restartPolicy": "Never", "volumes": [volume]}}),
    );
    pod
}

pub(crate) fn log(node: &Node<'_>) -> String {
    fs::read_to_string(node.path("/var/lib/kubelet/tenants/dynamic")).unwrap_or_default()
}

/// A pod holds its slice from its first line to its last. Returns how many pods there were, and the
/// fullest that a device was, in percent. `mib_of` gives a device's size by its minor number.
pub(crate) fn judge(log: &str, mib_of: fn(usize) -> u64) -> Result<(usize, u64), String> {
    let lines = Vec::from_iter(log.lines().map(|line| Vec::from_iter(line.split(' '))));
    let last =
        BTreeMap::from_iter(lines.iter().enumerate().map(|(number, words)| (words[0], number)));
    let (mut running, mut fullest) = (BTreeMap::new(), 0);
    for (number, words) in lines.iter().enumerate() {
        let [pod, asked, limit, node] = words[..] else {
            return Err(format!("not one device: {words:?}"));
        };
        if asked != limit {
            return Err(format!("{pod} asked for {asked} and got {limit}"));
        }
        let device = node.trim_start_matches("/dev/nvidia").parse();
        let device: usize = device.map_err(|_| format!("{pod} has no device"))?;
        let mib = limit.strip_suffix('m').map_or(mib_of(device), |mib| mib.parse().unwrap());
        running.insert(pod, (device, mib));
        let held: u64 = running.values().filter(|it| it.0 == device).map(|it| it.1).sum();
        if held > mib_of(device) {
            return Err(format!("{node} is over-committed: {running:?}"));
        }
        fullest = fullest.max(held * 100 / mib_of(device));
        if last[pod] == number {
            running.remove(pod);
        }
    }
    Ok((last.len(), fullest))
}

#[test]
fn the_judge_objects_to_each_planted_fault() {
    let cases = [
        ("a 9000m 9000m 0; b 9000m 9000m 0; a 9000m 9000m 0", "over-committed"),
        ("a 1m 1m 0; b whole whole 0; a 1m 1m 0", "over-committed"),
        ("a whole 1m 0", "asked for whole"),
        ("a 9000m 9001m 0", "asked for 9000m"),
        ("a 9000m 9000m 0 1", "not one device"),
        ("a 9000m 9000m 0; b 9000m 9000m 1; a 9000m 9000m 0; c 8192m 8192m 0", "Ok((3, 54))"),
    ];
    for (log, verdict) in cases {
        let said = format!("{:?}", judge(&log.replace("; ", "\n"), |_| 16384));
        assert!(said.contains(verdict), "{log}: {said}");
    }
}
