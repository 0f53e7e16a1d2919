//! Slices of any size, through DRA.
//!
//! `make soak` sets `DYNAMIC_MINUTES`, for which the faults then repeat.

mod claims;
mod clusters;
mod faults;
mod pool;
mod tenants;

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Setup, await_some, await_true};

use super::{dry_run, slice};

const SLICED: &str = "nvidia.com/gpu.sliced";
/// The model and MiB of NVIDIA's devices, by index.
const DEVICES: [(&str, u64); 4] =
    [("Tesla T4", 16384), ("Tesla T4", 16384), ("A100-40GB", 40960), ("A100-40GB", 40960)];

/// One node with five dynamic devices.
fn cluster() -> Cluster {
    let cluster = Cluster::for_story(Setup::DEFAULT);
    cluster.simulate_cards();
    cluster.node(1).add_device_nodes("/dev/nvidia3");
    cluster.install(&values(json!({"mode": "dynamic", "shards": 20})).to_string());
    cluster.await_allocatable("nvidia.com/gpu", 4);
    cluster.await_allocatable("amd.com/gpu", 1);
    await_true("the webhook to know of them", || {
        dry_run(&cluster, &slice("probe", 100))
            .is_ok_and(|it| it["spec"]["resourceClaims"].is_array())
    });
    cluster
}

/// Device 0 follows `first`, and is injected by CDI. The others follow the preset, by variable.
fn values(mut first: Value) -> Value {
    let nvidia = DEVICES.iter().enumerate().map(|(index, (name, memory))| {
        json!({"manufacturer": "nvidia", "index": index, "name": name, "uuid": format!("GPU-sim-{index}"),
            "memory": memory, "appendix": {"minor_number": index}})
    });
    let amd = json!({"manufacturer": "amd", "index": 0, "name": "MI210", "uuid": "GPU-sim-amd",
        "memory": 65536, "cores": 100, "appendix": {"card_id": 1, "renderd_id": 128}});
    (first["match"], first["allocation"]) = (json!({"vendor": "nvidia", "index": 0}), json!("cdi"));
    let lenient = json!({"matchLabels": {"trial": "yes"}, "matchExpressions": [{"key": "strict", "operator": "DoesNotExist"}]});
    json!({
        "preset": "dynamic",
        "config": {
            "admission": {"memoryQuota": true, "overrides": [{"namespaceSelector": lenient, "mode": "audit"}]},
            "node": {"quietPeriod": "1s", "settlePeriod": "4s"},
            "devices": [first],
        },
        "plugin": {"usage": true, "inventory": Vec::from_iter(nvidia.chain([amd]))},
    })
}

/// The UUIDs in the node's ResourceSlices.
fn published(cluster: &Cluster) -> Vec<String> {
    let path = "{.items[*].spec.devices[*].attributes.uuid.string}";
    let listed = cluster.try_run(&format!("kubectl get resourceslices -o jsonpath='{path}'"), "");
    listed.unwrap_or_default().split_whitespace().map(str::to_owned).collect()
}

#[track_caller]
fn await_published(cluster: &Cluster, devices: usize) {
    await_true(&format!("{devices} published devices"), || published(cluster).len() == devices);
}

/// The device nodes, memory limits and core limits of a running pod's container.
#[track_caller]
fn holdings(cluster: &Cluster, pod: &str, container: &str) -> String {
    let script = "echo $(ls /dev/nvidia[0-9] /dev/dri/renderD* 2>/dev/null) \
        $CUDA_DEVICE_MEMORY_LIMIT_0 $CUDA_DEVICE_MEMORY_LIMIT_1 $CUDA_DEVICE_SM_LIMIT_0 $HSA_CU_MASK";
    let exec = format!("kubectl exec -qi {pod} -c {container} -- sh");
    await_some(&format!("{container} of {pod} to run"), || cluster.try_run(&exec, script).ok())
}

fn delete_pods(cluster: &Cluster) {
    cluster.run("kubectl delete pods --all --grace-period=1");
}
