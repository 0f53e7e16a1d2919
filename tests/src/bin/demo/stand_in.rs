//! The demo without a cluster. The binaries are real, but no container runs.

use serde_json::Value;
use shardgate_tests::{ApiServer, Machine, Webhook, await_true};

use crate::{EXAMPLES, example, report, request};

pub(crate) fn run(values: &Value) {
    let config = values["config"].to_string();
    let api = ApiServer::start();
    ["nvidia", "amd"].into_iter().for_each(|class| api.add_class(class));
    let webhook = Webhook::start(&config, Some(&api), &[]);
    await_true("the webhook", || webhook.is_ready());

    let machine = Machine::new(&config);
    machine.set_inventory(&values["plugin"]["inventory"]);
    machine.add_nodes("/dev/nvidiactl /dev/nvidia-uvm /dev/nvidia0 /dev/nvidia1 /dev/nvidia2");
    machine.add_nodes("/dev/kfd /dev/dri/card1 /dev/dri/renderD128");
    let (kubelet, _plugin) = (machine.kubelet(), machine.serve());

    for written in EXAMPLES.map(example) {
        let (stored, _) = webhook.admit(&written);
        let plugin = kubelet.plugin(request(&stored).0);
        let answer = plugin.allocate(&plugin.prefer(&plugin.healthy(), &[], 1)).unwrap();
        report(&written, &stored, ("would see", &nodes(&machine, &answer.cdi_devices[0].name)));
    }
}

/// Resolves a CDI name as the container runtime would.
fn nodes(machine: &Machine, qualified: &str) -> String {
    let (kind, name) = qualified.split_once('=').unwrap();
    let spec = machine.json(&format!("/run/cdi/{}.json", kind.replace('/', "-")));
    let device = spec["devices"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
    let nodes = [device, &spec].map(|it| it["containerEdits"]["deviceNodes"].as_array().unwrap());
    Vec::from_iter(nodes.into_iter().flatten().map(|node| node["path"].as_str().unwrap())).join(" ")
}
