//! Random clusters with one waiting pod, judged by a model that shares no code with the planner.

use fastrand::Rng;
use serde_json::json;

use super::Cluster;

const SEEDS: u64 = 600;
const NODES: [&str; 3] = ["a", "b", "c"];
const DEVICE_MIB: u64 = 1000;
const PROCESSORS: u64 = 8;

#[derive(Debug)]
struct Holder {
    name: String,
    device: String,
    /// Absent for a whole device.
    mib: Option<u64>,
    processors: u64,
    priority: i32,
    is_idle: bool,
}

#[derive(Debug)]
struct Case {
    devices: Vec<String>,
    holders: Vec<Holder>,
    /// The rest describes the waiting pod.
    count: usize,
    mib: Option<u64>,
    processors: u64,
    priority: i32,
}

impl Case {
    fn random(random: &mut Rng) -> Self {
        let per_node = random.usize(1..=3);
        let of_node = |node| (0..per_node).map(move |index| format!("{node}{index}"));
        let devices = Vec::from_iter(NODES.into_iter().flat_map(of_node));
        let mut holders = Vec::new();
        for device in &devices {
            let mut left = DEVICE_MIB;
            while left > 0 && (left == DEVICE_MIB || random.u8(..8) > 0) {
                let is_whole = left == DEVICE_MIB && random.u8(..4) == 0;
                let mib = (random.u64(2..=6) * 100).min(left);
                left -= if is_whole { left } else { mib };
                let on_node = holders.iter().filter(|it: &&Holder| it.device[..1] == device[..1]);
                let processors_left = PROCESSORS - on_node.map(|it| it.processors).sum::<u64>();
                holders.push(Holder {
                    name: format!("p{}", holders.len()),
                    device: device.clone(),
                    mib: (!is_whole).then_some(mib),
                    processors: random.u64(0..=2).min(processors_left),
                    priority: random.i32(0..4),
                    is_idle: random.u8(..12) == 0,
                });
            }
        }
        Self {
            devices,
            holders,
            count: random.usize(1..=2),
            mib: (random.u8(..3) > 0).then(|| random.u64(1..=10) * 100),
            processors: random.u64(0..=4),
            priority: random.i32(0..5),
        }
    }

    fn cluster(&self) -> Cluster {
        let mut cluster = Cluster::new(&NODES.map(|name| (name, self.devices.len() / NODES.len())));
        cluster.admission = "reclaimIdle: 1m";
        for Holder { name, device, mib, processors, priority, is_idle } in &self.holders {
            if let Some(mib) = mib {
                cluster.hold(&format!("for-{device}"), device);
                cluster.run_slice(name, *mib, device);
            } else {
                cluster.run_whole(name, device);
            }
            let spec = &mut cluster.run(name, device)["spec"];
            spec["priority"] = json!(priority);
            spec["containers"][0]["resources"]["requests"]["cpu"] = json!(processors.to_string());
            if *is_idle {
                cluster.device(device)["idleSeconds"][name] = json!(60);
            }
        }
        cluster.plan();
        cluster.after(60);
        if let Some(mib) = self.mib {
            cluster.slice("waiting", mib);
            let requests =
                &mut cluster.claims.get_mut("waiting").unwrap()["spec"]["devices"]["requests"];
            *requests = json!(vec![requests[0].clone(); self.count]);
        } else {
            cluster.whole("waiting", self.count as u32);
        }
        let spec = &mut cluster.pod("waiting")["spec"];
        spec["priority"] = json!(self.priority);
        spec["containers"][0]["resources"]["requests"]["cpu"] = json!(self.processors.to_string());
        cluster
    }

    /// Whether the waiting pod fits some node once these holders have gone.
    fn fits_without(&self, is_gone: impl Fn(&Holder) -> bool) -> bool {
        NODES.iter().any(|node| {
            let staying =
                self.holders.iter().filter(|it| it.device.starts_with(node) && !is_gone(it));
            let has_room = |device: &&String| {
                let there = staying.clone().filter(|it| it.device == **device);
                let used: u64 = there.map(|it| it.mib.unwrap_or(DEVICE_MIB)).sum();
                device.starts_with(node) && used + self.mib.unwrap_or(DEVICE_MIB) <= DEVICE_MIB
            };
            self.devices.iter().filter(has_room).count() >= self.count
                && staying.clone().map(|it| it.processors).sum::<u64>() + self.processors
                    <= PROCESSORS
        })
    }
}

/// An idle holder goes before any other.
fn rank(holder: &Holder) -> i32 {
    if holder.is_idle { -1 } else { holder.priority }
}

#[test]
fn victims_are_lower_or_idle_and_make_room_and_none_could_be_spared() {
    let mut evictions = 0;
    for seed in 0..SEEDS {
        let case = Case::random(&mut Rng::with_seed(seed));
        let mut cluster = case.cluster();
        let names = cluster.victims();
        let is_victim = |holder: &Holder| names.split(' ').any(|name| name == holder.name);
        let victims = Vec::from_iter(case.holders.iter().filter(|it| is_victim(it)));
        let context = format!("seed {seed}, victims {names:?}, {case:#?}");
        let Some(highest) = victims.iter().map(|it| rank(it)).max() else {
            let is_needless = case.fits_without(|_| false);
            let is_hopeless = !case.fits_without(|it| rank(it) < case.priority);
            let is_schedulers = cluster.told("waiting").contains("the scheduler can preempt");
            assert!(is_needless || is_hopeless || is_schedulers, "{context}");
            continue;
        };
        evictions += 1;
        assert!(highest < case.priority, "{context}");
        assert!(case.fits_without(is_victim), "{context}");
        for spared in &victims {
            assert!(!case.fits_without(|it| is_victim(it) && it.name != spared.name), "{context}");
        }
        // In the other cases, victims of a lower priority may be ones that only the scheduler takes.
        let is_for_devices = case.mib.is_some() && case.processors == 0;
        assert!(!is_for_devices || !case.fits_without(|it| rank(it) < highest), "{context}");
    }
    assert!(evictions > SEEDS / 3, "only {evictions} cases needed victims");
}
