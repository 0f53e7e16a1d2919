//! What sampling usage costs: the plugin and its probe with it on, less the same with it off.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use shardgate_tests::{ApiServer, Hardware, Machine, Plugin, await_true};

use crate::report::{Target, figure, heading, row};

pub(crate) const CARDS: usize = 8;
pub(crate) const CONTAINERS: usize = 80;
const SHARED: &str = "nvidia.com/gpu.shared";
const LENGTH: Duration = Duration::from_secs(60);

pub(crate) fn measure() {
    let nodes = [true, false].map(|is_on| {
        let (machine, api) = (Machine::new(""), ApiServer::start());
        let (kubelet, plugin) = (machine.kubelet(), start(&machine, &api, is_on));
        (plugin, kubelet, machine, api)
    });
    await_true("a figure for each container", || {
        nodes[0].0.get("/metrics").matches("container_memory_used_bytes{").count() == CONTAINERS
    });
    let spent = || nodes.each_ref().map(|(plugin, ..)| processor_seconds(&plugin.process.id()));
    let before = spent();
    sleep(LENGTH);
    let after = spent();
    let [on, off] = [0, 1].map(|it| (after[it] - before[it]) * 1e3 / LENGTH.as_secs_f64());
    heading(&format!("The plugin and its probe, with {CARDS} devices and {CONTAINERS} containers"));
    figure("Without usage", off, "mCPU");
    row("What sampling adds", on - off, "mCPU", Target::Under(10.0));
}

pub(crate) fn install_cards(machine: &Machine) {
    let cards =
        (0..CARDS).map(|card| format!("{}00 {:x} {card} 81920 ok\n", card + 1, 0x10 + card));
    machine.install("nvidia", "", &String::from_iter(cards));
    (0..CARDS).for_each(|card| machine.add_nodes(&format!("/dev/nvidia{card}")));
}

fn start(machine: &Machine, api: &ApiServer, is_on: bool) -> Plugin {
    install_cards(machine);
    machine.write("/proc/self/status", "NSpid:\t9\n");
    let (mut processes, mut held) = (String::new(), Vec::new());
    for number in 0..CONTAINERS {
        let (uid, id, pid, card) =
            (format!("{number:032x}"), format!("{number:064x}"), 100 + number, number % CARDS);
        machine.write(&format!("/proc/{pid}/cgroup"), format!("0::/kubepods/pod{uid}/{id}\n"));
        processes += &format!("{card} {pid} 1000 5\n");
        let running = json!({"name": "main", "containerID": format!("containerd://{id}"), "state": {"running": {}}});
        api.put_pod(json!({
            "metadata": {"name": format!("p{number}"), "namespace": "default", "uid": uid},
            "spec": {"nodeName": "node-1", "containers": [{"name": "main"}]},
            "status": {"phase": "Running", "containerStatuses": [running]},
        }));
        held.push((
            uid,
            format!("GPU-00000{}00-0000-4000-8000-00000000cafe::{}", card + 1, 1 + number / CARDS),
        ));
    }
    machine.write(&format!("{}.processes", Hardware::of("nvidia").library.0), processes);
    machine.set_claims(&Vec::from_iter(held.iter().map(|(uid, id)| (&**uid, SHARED, &**id))));
    let mut serve = machine.command("serve");
    Plugin::spawn(
        serve
            .arg("--node-name=node-1")
            .args(is_on.then_some("--usage"))
            .env("KUBECONFIG", api.kubeconfig()),
    )
}

/// Of a process and its children, with the threads that have ended, as the probe's calls do.
fn processor_seconds(pid: &str) -> f64 {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stats = fs::read_dir("/proc").unwrap().flatten();
    let stats = stats.filter_map(|it| fs::read_to_string(it.path().join("stat")).ok());
    let ticks = |stat: String| {
        let fields = Vec::from_iter(stat.rsplit_once(") ")?.1.split(' '));
        let is_ours = stat.split(' ').next() == Some(pid) || fields[1] == pid;
        is_ours.then(|| fields[11..13].iter().map(|it| it.parse::<f64>().unwrap()).sum::<f64>())
    };
    stats.filter_map(ticks).sum::<f64>() / TICKS_PER_SECOND
}
