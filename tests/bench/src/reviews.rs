//! Reviews per second, and the webhook's memory meanwhile.

use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::json;
use shardgate_tests::{ApiServer, Authority, Usage};
use tokio::runtime::Runtime;

use crate::load::Load;
use crate::report::{Samples, Target, figure, heading, mib, resident, row};
use crate::server::{CONFIG, Server, Setting, response, review};

const CONNECTIONS: usize = 64;
const ROUNDS: usize = 20;
const ROUND: Duration = Duration::from_millis(500);

struct Contender {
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

/// The servers get one core and the generator another, so that it shows which is the limit.
fn throughput(setting: &Setting<'_>, runtime: &Runtime) {
    let allowed = sched_getaffinity(None).unwrap();
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|it| allowed.is_set(*it)));
    pin(cores[0]);
    let ours = setting.ours(CONFIG);
    let response = response(&setting.checked_reply(&ours));
    let servers = [ours, setting.skimming_yardstick(&response), setting.yardstick(&response)];
    pin(cores[cores.len() - 1]);
    let mut all = servers.map(|it| Contender::new(it, setting, runtime));
    let (mut ratio, mut ceiling) = (Samples::default(), Samples::default());
    for _ in 0..ROUNDS {
        let [ours, skimming, yardstick] = all.each_mut().map(|it| it.round(runtime));
        ratio.add(ours / yardstick);
        ceiling.add(skimming / yardstick);
    }
    sched_setaffinity(None, &allowed).unwrap();

    heading("Reviews of a 4 KiB pod on one core, over 64 TLS connections");
    let names = [
        "Shardgate",
        "The same server, only skimming the JSON",
        "The same server, without parsing",
    ];
    for (name, it) in names.iter().zip(&all) {
        figure(name, it.rate.median(), "/s");
        figure("  its core is busy", it.busy[0].median(), "%");
        figure("  the generator's core is busy", it.busy[1].median(), "%");
    }
    row("Ratio of Shardgate to the last", ratio.median(), "", Target::AtLeast(0.7));
    figure("Ratio of skimming to the last", ceiling.median(), "");
}

fn memory(setting: &Setting<'_>, runtime: &Runtime) {
    heading("The webhook's resident memory");
    let server = setting.ours(CONFIG);
    setting.checked_reply(&server);
    thread::sleep(Duration::from_secs(2));
    resident("Idle, after a review", server.usage(), Target::AtMost(12.0));
    let mut ours = Contender::new(server, setting, runtime);
    runtime.block_on(ours.load.run(ROUND * 10));
    row("Peak under that load", mib(ours.server.usage().peak_kib), "MiB", Target::AtMost(24.0));
}

impl Contender {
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

    fn round(&mut self, runtime: &Runtime) -> f64 {
        let spent = || [self.server.usage().cpu, Usage::of("self").cpu];
        let (before, began) = (spent(), Instant::now());
        let answered = runtime.block_on(self.load.run(ROUND));
        let took = began.elapsed();
        for ((busy, before), after) in self.busy.iter_mut().zip(before).zip(spent()) {
            busy.add(100.0 * (after - before).div_duration_f64(took));
        }
        let rate = answered as f64 / took.as_secs_f64();
        self.rate.add(rate);
        rate
    }
}

/// This thread, and the processes that it starts.
fn pin(core: usize) {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).unwrap();
}
