//! Whatever happens in whatever order, no device is given away more than once.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shardgate_core::config::Config;
use shardgate_core::vendor::Vendor;

use super::{Conditions, Ledger};
use crate::model::{
    Assignment, Device, DeviceFiles, Enforcement, Layout, NodeFacts, Quota, Shard, ShardKind, Stage,
};
use crate::observe::Observed;
use crate::observe::assignments::Checkpoint;
use crate::plan::offer::lay_out;

const DEVICE_MIB: u64 = 65_000;
const UNITS: u32 = 304;
const SETTLE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
enum Event {
    /// One rule, in YAML.
    Edit(String),
    Allocate(usize),
    /// A pod is force-deleted: the kubelet frees its ID, and it runs for another second.
    Release(usize),
    Second {
        is_tainted: bool,
    },
    Cordon(bool),
    Restart,
}

fn rule() -> impl Strategy<Value = String> {
    let sizes = prop::collection::vec("half|quarter|tenth|big|wide", 1..5);
    prop_oneof![
        "mode: (whole|hidden)",
        "shards: [1-6](, resource: amd.com/gpu|, naming: perDevice)?",
        sizes.prop_map(|sizes| format!("mode: sliced, slices: [{}]", sizes.join(", "))),
    ]
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        2 => rule().prop_map(Event::Edit),
        6 => any::<usize>().prop_map(Event::Allocate),
        4 => any::<usize>().prop_map(Event::Release),
        10 => any::<bool>().prop_map(|is_tainted| Event::Second { is_tainted }),
        1 => prop::bool::weighted(0.3).prop_map(Event::Cordon),
        1 => Just(Event::Restart),
    ]
}

/// A node with one device, and a kubelet that gives out any healthy ID that is free.
struct SimulatedNode {
    config: Config,
    facts: NodeFacts,
    ledger: Ledger,
    held: Vec<Shard>,
    exiting: Vec<Shard>,
    now: Duration,
}

impl SimulatedNode {
    fn layout(&self) -> Layout {
        let device = Device {
            memory_mib: Some(DEVICE_MIB),
            cores: Some(UNITS),
            ..Device::new(Vendor::Amd, 0, "a".into())
        };
        lay_out(
            &self.config,
            &Default::default(),
            &self.facts,
            &Default::default(),
            &(device, Ok(DeviceFiles::default())),
        )
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Edit(rule) => {
                let sizes = "half: {memory: 50%}, quarter: {memory: 25%}, tenth: {memory: 10%}, \
                             big: {memory: 40Gi, cores: 10%}, wide: {memory: 1Gi, cores: 70%}";
                if let Ok(config) =
                    Config::parse(format!("slices: {{{sizes}}}\ndevices: [{{{rule}}}]").as_bytes())
                {
                    self.config = config;
                }
            }
            Event::Allocate(choice) => {
                let healthy = self
                    .ledger
                    .shards()
                    .filter(|it| it.stage != Stage::Retired)
                    .map(|it| &it.shard);
                let free = Vec::from_iter(
                    healthy.filter(|it| !self.held.iter().any(|held| held.key() == it.key())),
                );
                self.held.extend(choice.checked_rem(free.len()).map(|it| free[it].clone()));
            }
            Event::Release(choice) => {
                self.exiting
                    .extend(choice.checked_rem(self.held.len()).map(|it| self.held.remove(it)));
            }
            Event::Second { is_tainted } => {
                let assign = |shard: &Shard| Assignment {
                    pod: String::new(),
                    container: String::new(),
                    resource: shard.terms.resource.clone(),
                    id: shard.id.clone(),
                };
                let assignments = Vec::from_iter(self.held.iter().map(assign));
                let observed = Observed {
                    is_complete: true,
                    is_tainted,
                    checkpoint: Some(Checkpoint { assignments, ..Checkpoint::default() }),
                    now: self.now,
                    ..Observed::default()
                };
                let conditions = Conditions { observed: &observed, settle_period: SETTLE };
                self.ledger.advance(&[self.layout()], &conditions);
                self.check();
                self.now += Duration::from_secs(1);
                self.exiting.clear();
            }
            Event::Cordon(on) => self.facts.cordon = Vec::from_iter(on.then(|| "0".into())),
            Event::Restart => {
                self.ledger =
                    serde_json::from_str(&serde_json::to_string(&self.ledger).unwrap()).unwrap()
            }
        }
    }

    /// Even if every listed ID were taken now, the device would hold it all.
    fn check(&self) {
        let listed = Vec::from_iter(self.ledger.shards().map(|it| &it.shard));
        for running in self.held.iter().chain(&self.exiting) {
            let is_same =
                |it: &&Shard| it.key() == running.key() && it.terms.kind == running.terms.kind;
            assert!(listed.iter().any(is_same), "{running:?} is in use, and not in {listed:?}");
        }
        let (mut mib, mut percent, mut units, mut replicas) =
            (0, 0, vec![false; UNITS as usize], 0);
        for shard in &listed {
            match &shard.terms.kind {
                ShardKind::Slice(Quota {
                    memory_mib,
                    cores,
                    enforcement: Enforcement::CuMask { first, last },
                }) => {
                    (mib, percent) = (mib + memory_mib, percent + u32::from(*cores));
                    assert!(
                        (*first..=*last)
                            .all(|unit| !std::mem::replace(&mut units[unit as usize], true))
                    );
                }
                ShardKind::Replica => {
                    // Each number once, so there are never more than the largest `shards` so far.
                    assert_eq!(
                        listed.iter().filter(|it| it.id == shard.id).count(),
                        1,
                        "{listed:?}"
                    );
                    replicas += 1;
                }
                _ => assert_eq!(listed.len(), 1, "{listed:?}"),
            }
        }
        assert!(
            mib <= DEVICE_MIB && percent <= 100 && (replicas == 0 || replicas == listed.len()),
            "{listed:?}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 400, ..ProptestConfig::default() })]

    #[test]
    fn quotas_in_use_never_exceed_the_device(events in prop::collection::vec(event(), 0..150)) {
        let (config, facts, ledger, held, exiting) = Default::default();
        let mut node = SimulatedNode { config, facts, ledger, held, exiting, now: Duration::ZERO };
        events.into_iter().for_each(|event| node.apply(event));

        // And once the pods have gone, the wanted layout arrives.
        node.held.clear();
        (0..5).for_each(|_| node.apply(Event::Second { is_tainted: true }));
        if let Some(wanted) = node.layout().wanted() {
            prop_assert_eq!(Vec::from_iter(node.ledger.shards().map(|it| it.shard.clone())), wanted.shards.clone());
        }
    }
}
