//! Whatever happens in whatever order, no device is given away more than once.

use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shardgate_core::config::Config;
use shardgate_core::vendor::Vendor;

use super::{Ledger, Stage, World};
use crate::device::Device;
use crate::edits::Kit;
use crate::enforcer::{Enforcement, Quota};
use crate::host::Host;
use crate::layout::{Cut, Layout, Share, lay_out};
use crate::node::NodeFacts;

const CARD_MIB: u64 = 65_000;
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
        gate_closed: bool,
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
        10 => any::<bool>().prop_map(|gate_closed| Event::Second { gate_closed }),
        1 => prop::bool::weighted(0.3).prop_map(Event::Cordon),
        1 => Just(Event::Restart),
    ]
}

/// A node with one card, and a kubelet that gives out any healthy ID that is free.
struct Node {
    config: Config,
    facts: NodeFacts,
    ledger: Ledger,
    held: Vec<Share>,
    exiting: Vec<Share>,
    now: Instant,
}

impl Node {
    fn layout(&self) -> Layout {
        let device = Device {
            memory_mib: Some(CARD_MIB),
            cores: Some(UNITS),
            ..Device::new(Vendor::Amd, 0, "a".into())
        };
        let host = Host::new(&std::env::temp_dir(), "/".as_ref()).unwrap();
        lay_out(&self.config, &host, &self.facts, (device, Ok(Kit::default())))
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
                let healthy =
                    self.ledger.all().filter(|it| it.stage != Stage::Retired).map(|it| &it.share);
                let free = Vec::from_iter(
                    healthy.filter(|it| !self.held.iter().any(|held| held.key() == it.key())),
                );
                self.held.extend(choice.checked_rem(free.len()).map(|it| free[it].clone()));
            }
            Event::Release(choice) => {
                self.exiting
                    .extend(choice.checked_rem(self.held.len()).map(|it| self.held.remove(it)));
            }
            Event::Second { gate_closed } => {
                let is_held = &|share: &Share| self.held.iter().any(|it| it.key() == share.key());
                let world =
                    World { complete: true, gate_closed, is_held, settle: SETTLE, now: self.now };
                self.ledger.advance(&[self.layout()], &world);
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

    /// Even if every listed ID were taken now, the card would hold it all.
    fn check(&self) {
        let listed = Vec::from_iter(self.ledger.all().map(|it| &it.share));
        for running in self.held.iter().chain(&self.exiting) {
            let is_same =
                |it: &&Share| it.key() == running.key() && it.terms.cut == running.terms.cut;
            assert!(listed.iter().any(is_same), "{running:?} is in use, and not in {listed:?}");
        }
        let (mut mib, mut percent, mut units, mut tickets) = (0, 0, vec![false; UNITS as usize], 0);
        for share in &listed {
            match &share.terms.cut {
                Cut::Slice(Quota {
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
                Cut::Ticket => {
                    // Each number once, so there are never more than the largest `shards` so far.
                    assert_eq!(
                        listed.iter().filter(|it| it.id == share.id).count(),
                        1,
                        "{listed:?}"
                    );
                    tickets += 1;
                }
                _ => assert_eq!(listed.len(), 1, "{listed:?}"),
            }
        }
        assert!(
            mib <= CARD_MIB && percent <= 100 && (tickets == 0 || tickets == listed.len()),
            "{listed:?}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 400, ..ProptestConfig::default() })]

    #[test]
    fn quotas_in_use_never_exceed_the_card(events in prop::collection::vec(event(), 0..150)) {
        let (config, facts, ledger, held, exiting) = Default::default();
        let mut node = Node { config, facts, ledger, held, exiting, now: Instant::now() };
        events.into_iter().for_each(|event| node.apply(event));

        // And once the pods have gone, the wanted layout arrives.
        node.held.clear();
        (0..5).for_each(|_| node.apply(Event::Second { gate_closed: true }));
        if let Some(wanted) = node.layout().wanted() {
            prop_assert_eq!(Vec::from_iter(node.ledger.all().map(|it| it.share.clone())), wanted);
        }
    }
}
