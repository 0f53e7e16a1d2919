//! Plays Volcano's scheduler for the churn.

use serde_json::{Value, json};
use shardgate_tests::Cluster;

use super::modes::{Mode, TEMPLATE};

/// Binds one waiting pod, if the chip has room. A call that fails is made again next time.
pub(super) fn bind_next(cluster: &Cluster) -> Option<()> {
    let get = |what: &str| {
        let text = cluster.try_run(&format!("kubectl get -o json {what}"), "").ok()?;
        serde_json::from_str::<Value>(&text).ok()
    };
    let pods = get(
        "pods -l churn=scheduled --field-selector status.phase!=Succeeded,status.phase!=Failed",
    )?;
    let (bound, waiting): (Vec<&Value>, Vec<&Value>) =
        pods["items"].as_array()?.iter().partition(|pod| pod["spec"]["nodeName"].is_string());
    let name = waiting.first()?["metadata"]["name"].as_str()?;

    let node = get("node node-1")?;
    let annotation = |key: &str| node["metadata"]["annotations"][key].as_str();
    // Volcano would wait minutes for the lock of a pod that is gone, or was never bound.
    let holder = annotation("vnpu/mutex.lock").and_then(|lock| lock.rsplit(',').next());
    let is_locked = holder.is_some_and(|it| bound.iter().any(|pod| pod["metadata"]["name"] == it));
    let chip = Vec::from_iter(annotation("huawei.com/node-vnpu-register")?.split(','));
    let (die, is_healthy) = (chip[1], chip[5] == "true");
    let room = node["status"]["allocatable"][Mode::Scheduled.resource()?].as_str()?.parse().ok()?;
    if is_locked || !is_healthy || bound.len() >= room || node["spec"]["taints"][0].is_object() {
        return None;
    }
    let bind = format!(
        "kubectl annotate --overwrite node node-1 vnpu/mutex.lock=$(date -Is),default,{name}
         kubectl annotate --overwrite pod {name} huawei.com/bind-phase=allocating \
           huawei.com/vnpu-devices-to-allocate=0,{die},NPU,0,0,0,{TEMPLATE}:
         kubectl create -f -"
    );
    let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"kind": "Node", "name": "node-1"}});
    cluster.try_run(&bind, &binding.to_string()).ok().map(drop)
}
