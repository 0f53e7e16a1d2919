//! Reviews per second, and the webhook's memory meanwhile.

use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::json;
use shardgate_tests::{ApiServer, Authority, Usage};
use tokio::runtime::Runtime;

use crate::load::Load;
use crate::report::{IDLE_MIB, Samples, figure, heading, mib, resident};
use crate::server::{CONFIG, Server, Setting, review};

const CONNECTIONS: usize = 64;
const ROUNDS: usize = 20;
const ROUND: Duration = Duration::from_millis(500);

struct UnderLoad {
    server: Server,
    load: Load,
    rate: Samples,
    /// The shares of a core that the server and the generator used.
    busy: [Samples; 2],
}

pub(crate) fn measure() {
    let api = ApiServer::start();
    api.add_class("nvidia");
    api.patch_node(json!({"status": {"capacity": {"nvidia.com/gpu.shared": "80"}}}));
    let kubeconfig = &api.kubeconfig();
    let setting = Setting { authority: Authority::generate(), host: "127.0.0.1", kubeconfig };
    let runtime = crate::runtime();
    throughput(&setting, &runtime);
    memory(&setting, &runtime);
}

/// The server gets one core and the generator another, so that it shows which is the limit.
fn throughput(setting: &Setting<'_>, runtime: &Runtime) {
    let allowed = sched_getaffinity(None).unwrap();
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|it| allowed.is_set(*it)));
    pin(cores[0]);
    let server = setting.ours(CONFIG);
    pin(cores[cores.len() - 1]);
    let mut ours = UnderLoad::new(server, setting, runtime);
    (0..ROUNDS).for_each(|_| ours.round(runtime));
    sched_setaffinity(None, &allowed).unwrap();

    heading("Reviews of a 4 KiB pod on one core, over 64 TLS connections");
    figure("Shardgate", ours.rate.median(), "/s");
    figure("  its core is busy", ours.busy[0].median(), "%");
    figure("  the generator's core is busy", ours.busy[1].median(), "%");
}

fn memory(setting: &Setting<'_>, runtime: &Runtime) {
    heading("The webhook's resident memory");
    let server = setting.ours(CONFIG);
    setting.checked_reply(&server);
    thread::sleep(Duration::from_secs(2));
    resident("Idle, after a review", server.usage(), IDLE_MIB);
    let mut ours = UnderLoad::new(server, setting, runtime);
    runtime.block_on(ours.load.run(ROUND * 10));
    figure("Peak under that load", mib(ours.server.usage().peak_kib), "MiB");
}

impl UnderLoad {
    fn new(server: Server, setting: &Setting<'_>, runtime: &Runtime) -> Self {
        let (review, reply) = (review(), setting.checked_reply(&server));
        let load = Load::connect(server.addr, &setting.authority, CONNECTIONS, &review, reply);
        Self {
            server,
            load: runtime.block_on(load),
            rate: Samples::default(),
            busy: Default::default(),
        }
    }

    fn round(&mut self, runtime: &Runtime) {
        let spent = || [self.server.usage().cpu, Usage::of("self").cpu];
        let (before, began) = (spent(), Instant::now());
        let answered = runtime.block_on(self.load.run(ROUND));
        let took = began.elapsed();
        for ((busy, before), after) in self.busy.iter_mut().zip(before).zip(spent()) {
            busy.add(100.0 * (after - before).div_duration_f64(took));
        }
        self.rate.add(answered as f64 / took.as_secs_f64());
    }
}

/// This thread, and the processes that it starts.
fn pin(core: usize) {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).unwrap();
}
