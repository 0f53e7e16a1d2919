//! Nodes without a kubelet, whose offers come from the real plugin.

use std::collections::BTreeMap;
use std::thread;

use kube::Client;
use serde_json::json;
use shardgate_core::node::INJECTION;
use shardgate_core::text::short_hash;
use shardgate_proto::registration::RegistrationStatus;
use shardgate_proto::registration::registration_client::RegistrationClient;
use shardgate_tests::{Machine, Plugin, RUNTIME, await_some, await_true};

use super::kubelet::NodeAgents;
use super::trace::Node;
use super::{DEVICE_MIB, HALVED, Mode};
use crate::api;

pub(super) const MODEL: &str = "example.com/model";

/// Returns the agents of each node with devices. Only `dynamic` needs them once pods arrive.
pub(super) fn add(client: &Client, mode: Mode, nodes: &[Node]) -> BTreeMap<String, NodeAgents> {
    let mut agents = BTreeMap::new();
    let mut devices = 0;
    let numbered = nodes.iter().enumerate().map(|(number, node)| {
        devices += node.gpu;
        (format!("packed-{number}"), devices - node.gpu, node)
    });
    for batch in Vec::from_iter(numbered).chunks(16) {
        thread::scope(|scope| {
            let added = Vec::from_iter(batch.iter().map(|(name, first_device, node)| {
                scope.spawn(|| {
                    Some((name.clone(), add_one(client, mode, name, *first_device, node)?))
                })
            }));
            agents.extend(added.into_iter().filter_map(|thread| thread.join().unwrap()));
        });
    }
    agents
}

/// A trace's models may be any text, and a label's value may not.
pub(super) fn model_label(model: &str) -> String {
    short_hash(model.trim(), 12)
}

fn add_one(
    client: &Client,
    mode: Mode,
    name: &str,
    first_device: u32,
    node: &Node,
) -> Option<NodeAgents> {
    let path = format!("/api/v1/nodes/{name}");
    let object = json!({
        "metadata": {"name": name, "labels": {MODEL: model_label(&node.model)}},
        "status": {"nodeInfo": {"containerRuntimeVersion": "containerd://2.0.0"}},
    });
    RUNTIME.block_on(api::post(client, "/api/v1/nodes", &object)).unwrap();
    let mut offer = json!({"cpu": format!("{}m", node.cpu_milli), "memory": format!("{}Mi", node.memory_mib), "pods": "110"});
    let agents = (node.gpu > 0).then(|| run_plugin(client, mode, name, first_device, node.gpu));
    if let Some(agents) = &agents {
        json_patch::merge(&mut offer, &agents.resources());
    }
    let status = json!({"status": {"capacity": offer, "allocatable": offer}});
    RUNTIME.block_on(api::patch(client, &format!("{path}/status"), &status));
    // The API server taints a new Node as not ready.
    RUNTIME.block_on(api::patch(client, &path, &json!({"spec": {"taints": null}})));
    agents.filter(|_| mode == Mode::Dynamic)
}

fn run_plugin(
    client: &Client,
    mode: Mode,
    name: &str,
    first_device: u32,
    devices: u32,
) -> NodeAgents {
    let machine = Machine::new(&mode.config().to_string());
    machine.add_nodes("/dev/nvidiactl /dev/nvidia-uvm /registry/empty");
    let device = |index: u32| {
        machine.add_nodes(&format!("/dev/nvidia{index}"));
        let number = first_device + index;
        json!({"manufacturer": "nvidia", "index": index, "uuid": format!("GPU-{number}"), "memory": DEVICE_MIB,
            "name": if number % 8 == 7 { HALVED } else { "Plain" }, "appendix": {"minor_number": index}})
    };
    machine.set_inventory(&(0..devices).map(device).collect());
    let (kubelet, registry) = (machine.kubelet(), machine.path("/registry"));
    let mut serve = machine.command("serve");
    serve.args(["--node-name", name, "--registry-dir"]).arg(&registry);
    let plugin = Plugin::spawn(serve.env("KUBECONFIG", std::env::var_os("KUBECONFIG").unwrap()));

    if mode == Mode::Dynamic {
        let socket = await_some("the driver's socket", || {
            let mut paths = registry.read_dir().unwrap().flatten().map(|entry| entry.path());
            let path = paths.find(|path| path.extension().is_some_and(|it| it == "sock"))?;
            RUNTIME.block_on(RegistrationClient::connect(format!("unix://{}", path.display()))).ok()
        });
        let accepted = RegistrationStatus { plugin_registered: true, error: String::new() };
        RUNTIME.block_on(socket.clone().notify_registration_status(accepted)).unwrap();
    }
    await_true("the plugin's report", || {
        let node = RUNTIME.block_on(api::get(client, &format!("/api/v1/nodes/{name}")));
        plugin.is_ready() && node["metadata"]["annotations"][INJECTION].is_string()
    });
    let status = plugin.status().to_string();
    assert!(!status.contains(r#""healthy":false"#), "{status}");
    NodeAgents::new(machine, kubelet, plugin)
}
