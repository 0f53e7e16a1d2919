//! The plugin, facing a stand-in kubelet.

mod allocation;
mod amd;
mod check;
mod codes;
mod detection;
mod edits;
mod faults;
mod handover;
mod health;
mod holders;
mod hosts;
mod injection;
mod layout;
mod lifecycle;
mod limits;
mod partitions;
mod reader;
mod recovery;
mod relayout;
mod scheduled;
mod slices;
mod spare;
mod stored;
mod unknown;
pub(crate) mod usage;
mod xids;

use serde_json::{Value, json};
use shardgate_proto::ContainerAllocateResponse;
use shardgate_tests::{CARDS, Machine, Registered, await_true};

const SHARED: &str = "nvidia.com/gpu.shared";
const BRIEF: &str = "node: {quietPeriod: 400ms}\n";

/// No device's numbers are its index, so that none can be taken for another.
fn inventory() -> Value {
    json!([
        {"manufacturer": "nvidia", "index": 0, "uuid": "GPU-a", "name": "H100", "appendix": {"minor_number": 3, "numa": "1"}},
        {"manufacturer": "nvidia", "index": 1, "uuid": "GPU-b", "name": "L4", "appendix": {"minor_number": 2}},
        {"manufacturer": "amd", "index": 0, "uuid": "GPU-c", "name": "MI300X", "appendix": {"card_id": 1, "renderd_id": 129}},
    ])
}

fn machine(config: &str) -> Machine {
    let machine = Machine::new(config);
    machine.set_inventory(&inventory());
    machine.add_nodes("/dev/nvidiactl /dev/nvidia-uvm /dev/nvidia0 /dev/nvidia2 /dev/nvidia3");
    machine.add_nodes(
        "/dev/kfd /dev/dri/card0 /dev/dri/card1 /dev/dri/renderD128 /dev/dri/renderD129",
    );
    machine
}

/// All of an answer, on one line.
fn summary(answer: Result<ContainerAllocateResponse, String>) -> String {
    let answer = answer.unwrap();
    let pair = |container: &str, host: &str| match container == host {
        true => container.to_owned(),
        false => format!("{container}<-{host}"),
    };
    let env = answer.envs.iter().map(|(name, value)| format!("{name}={value}"));
    let cdi = answer.cdi_devices.iter().map(|device| format!("cdi:{}", device.name));
    let nodes = answer.devices.iter().map(|it| pair(&it.container_path, &it.host_path));
    let mounts = answer.mounts.iter().map(|it| {
        format!(
            "{}:{}",
            if it.read_only { "ro" } else { "rw" },
            pair(&it.container_path, &it.host_path)
        )
    });
    Vec::from_iter(env.chain(cdi).chain(nodes).chain(mounts)).join(" ")
}

/// A machine with two cards of a vendor, which the plugin must find by itself.
fn installed(config: &str, vendor: &str) -> Machine {
    let machine = Machine::new(config);
    machine.install(vendor, "", CARDS);
    machine
}

/// The first card in `state`, and the second one well.
fn first_is(state: &str) -> String {
    CARDS.replacen("ok", state, 1)
}

#[track_caller]
fn await_healthy(plugin: &Registered, count: usize) {
    await_true(&format!("{count} healthy IDs"), || plugin.healthy().len() == count);
}

fn column(devices: &[Value], pointer: &str) -> Value {
    devices.iter().map(|device| device.pointer(pointer).cloned().unwrap_or_default()).collect()
}
