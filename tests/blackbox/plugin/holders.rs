//! What the plugin writes on the pods that hold its devices.

use std::time::{Duration, Instant};

use serde_json::json;
use shardgate_tests::{ApiServer, await_true};

use super::{SHARED, machine};

#[test]
fn a_burst_of_holders_is_annotated_at_a_steady_pace() {
    let (api, machine) = (ApiServer::start(), machine(""));
    let holders = Vec::from_iter((1..=10).map(|n| (format!("pod-{n}"), format!("GPU-a::{n}"))));
    holders.iter().for_each(|(pod, _)| api.set_pod(pod, json!({"phase": "Pending"})));
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve_in(&api.kubeconfig()));
    kubelet.plugin(SHARED);

    let began = Instant::now();
    machine.set_claims(&Vec::from_iter(holders.iter().map(|(pod, id)| (&**pod, SHARED, &**id))));
    await_true("each pod to name its device", || {
        api.list("pods").iter().all(|pod| {
            let held = &pod["metadata"]["annotations"]["shardgate.dev/held-devices"];
            held.as_str().is_some_and(|it| it.contains("GPU-a"))
        })
    });
    assert!(began.elapsed() >= Duration::from_secs(3), "{:?}", began.elapsed());
}
