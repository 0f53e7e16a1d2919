//! The plugin, with eight simulated cards and a stand-in kubelet.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Child;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use serde_json::{Value, json};
use shardgate_tests::{Kubelet, Machine, Usage};
use tokio::runtime::Runtime;

use crate::report::{IDLE_MIB, Samples, Target, figure, heading, mib, resident, row};
use crate::runtime;
use crate::socket::Socket;

const CARDS: usize = 8;
const SHARED: &str = "nvidia.com/gpu.shared";
const IDLE: Duration = Duration::from_secs(10);

/// Its log goes to a file, so that no reader competes with it.
struct Running {
    child: Child,
    kubelet: Kubelet,
    machine: Machine,
    began: Instant,
}

pub(crate) fn measure() {
    let runtime = runtime();
    let plugins = [10, 50, 500, 1000].map(Running::start);
    let mut sockets =
        plugins.each_ref().map(|it| runtime.block_on(Socket::connect(&it.socket())).unwrap());
    runtime.block_on(take_turns(&mut sockets)).unwrap();
    let [usual, small, large, _] = &sockets;
    heading("Preferred allocation of 8 IDs, p50");
    sockets.iter().for_each(|it| show_preference(&format!("Of {}", it.ids.len()), it));
    figure("Ratio of 4000 to 400", large.prefer.median() / small.prefer.median(), "");
    heading("Allocate, p50");
    show_allocation("Shardgate", usual);
    drop(plugins);
    idle(&runtime);
    registration();
}

pub(crate) fn beside(path: &Path) -> anyhow::Result<()> {
    let runtime = runtime();
    let peer = runtime.block_on(Socket::connect(path));
    let peer = peer.with_context(|| format!("cannot use {} as a device plugin", path.display()))?;
    let running = Running::start(peer.ids.len().div_ceil(CARDS));
    let mut both = [peer, runtime.block_on(Socket::connect(&running.socket()))?];
    runtime.block_on(take_turns(&mut both))?;
    let [peer, ours] = &both;
    heading("Preferred allocation of 8 IDs, p50");
    show_preference(&format!("The peer, of {}", peer.ids.len()), peer);
    show_preference(&format!("Shardgate, of {}", ours.ids.len()), ours);
    // The bound is set against NVIDIA's plugin with 4,000 IDs. A shorter list gets no verdict.
    let bound = if peer.ids.len() >= 4000 { Target::AtLeast(10.0) } else { Target::None };
    row("Ratio", peer.prefer.median() / ours.prefer.median(), "", bound);
    heading("Allocate, p50");
    show_allocation("The peer", peer);
    show_allocation("Shardgate", ours);
    heading("Peak resident memory, up to the end of those calls");
    for (name, socket) in [("The peer", peer), ("Shardgate", ours)] {
        socket.usage().into_iter().for_each(|it| figure(name, mib(it.peak_kib), "MiB"));
    }
    Ok(())
}

pub(crate) fn inventory() -> Value {
    let card = |index: usize| {
        let uuid = format!("GPU-5c88e1a{index}-43b7-91d2-6f0e-7a3c9b1d24f8");
        json!({"manufacturer": "nvidia", "index": index, "uuid": uuid, "memory": 81920, "appendix": {"minor_number": index}})
    };
    (0..CARDS).map(card).collect()
}

pub(crate) fn device_nodes() -> String {
    (0..CARDS).fold("/dev/nvidiactl".to_owned(), |all, it| format!("{all} /dev/nvidia{it}"))
}

async fn take_turns(sockets: &mut [Socket]) -> anyhow::Result<()> {
    for round in 0..300 {
        for socket in &mut *sockets {
            for call in 0..20 {
                socket.allocate(round * 20 + call).await?;
            }
            socket.prefer().await?;
        }
    }
    Ok(())
}

fn show_preference(label: &str, socket: &Socket) {
    figure(label, socket.prefer.median(), "ms");
    if socket.usage().is_some() {
        figure("  in the plugin, and not the client or the wait", socket.prefer_cpu.median(), "ms");
    }
}

fn show_allocation(name: &str, socket: &Socket) {
    let (allocate, empty) = (socket.allocate.median(), socket.empty.median());
    figure(name, allocate * 1e3, "µs");
    figure("  an empty call", empty * 1e3, "µs");
    figure("  ratio", allocate / empty, "");
}

fn idle(runtime: &Runtime) {
    heading("The plugin when idle, with 8 cards of 10 shards");
    let running = Running::start(10);
    runtime.block_on(async {
        let mut socket = Socket::connect(&running.socket()).await.unwrap();
        socket.prefer().await.unwrap();
        socket.allocate(0).await.unwrap();
    });
    let usage = || Usage::of(&running.child.id().to_string());
    let before = usage();
    sleep(IDLE);
    let after = usage();
    resident("Resident memory, after an allocation", after, IDLE_MIB);
    figure("Processor", 1e3 * (after.cpu - before.cpu).div_duration_f64(IDLE), "mcore");
    figure("Wake-ups", (after.wakeups - before.wakeups) as f64 / IDLE.as_secs_f64(), "/s");
}

fn registration() {
    let [mut first, mut again, mut kubelet]: [Samples; 3] = Default::default();
    for _ in 0..20 {
        let mut running = Running::start(10);
        first.add_time(running.registered() - running.began);
        running.restart();
        again.add_time(running.registered() - running.began);
        sleep(Duration::from_millis(300));
        running.kubelet = running.machine.kubelet();
        kubelet.add_time(running.registered() - running.kubelet.started);
    }
    heading("Time to registered, the worst of 20");
    for (label, times) in [
        ("From a first start", first),
        ("From a later start", again),
        ("From a new kubelet.sock", kubelet),
    ] {
        figure(label, times.percentile(100), "ms");
        figure("  the median", times.median(), "ms");
    }
}

impl Running {
    fn start(shards: usize) -> Self {
        let machine = Machine::new(&format!("devices: [{{shards: {shards}}}]"));
        machine.set_inventory(&inventory());
        machine.add_nodes(&device_nodes());
        let (kubelet, began) = (machine.kubelet(), Instant::now());
        Self { child: spawn(&machine), kubelet, machine, began }
    }

    /// As after a reboot.
    fn restart(&mut self) {
        self.stop();
        drop(fs::remove_dir_all(self.machine.path("/run")));
        (self.kubelet, self.began) = (self.machine.kubelet(), Instant::now());
        self.child = spawn(&self.machine);
    }

    fn stop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }

    fn registered(&self) -> Instant {
        self.kubelet.plugin(SHARED).at
    }

    fn socket(&self) -> PathBuf {
        self.kubelet.plugin(SHARED).socket
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop();
    }
}

fn spawn(machine: &Machine) -> Child {
    machine.command("serve").stderr(File::create(machine.path("/log")).unwrap()).spawn().unwrap()
}
