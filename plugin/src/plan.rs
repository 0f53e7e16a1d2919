//! Applies the rules to the devices: which IDs each offers, and how it is handed over.
//!
//! Nothing here does I/O.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use shardgate_core::config::{Candidate, Config, Mode, Naming, Rule};
use shardgate_core::resource;
use shardgate_core::shard::ShardId;
use shardgate_core::text::FileError;
use shardgate_core::vendor::Vendor;

use crate::cdi::Foreign;
use crate::device::Device;
use crate::edits::{Equipped, Kit, Lack};
use crate::handover::{self, Choice, Delivery, Route};
use crate::node::NodeFacts;

/// A device and everything that was decided about it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Card {
    pub(crate) device: Device,
    pub(crate) kit: Result<Kit, Lack>,
    pub(crate) rule: Rule,
    pub(crate) choice: Choice,
    /// The error says why the device cannot be handed over at present.
    pub(crate) delivery: Result<Delivery, String>,
}

/// One ID of one resource.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Share {
    pub(crate) resource: String,
    pub(crate) id: ShardId,
}

/// Fails, at the line of the rule, for what no waiting can put right.
pub(crate) fn plan(
    config: &Config,
    devices: Vec<Equipped>,
    foreign: &Foreign,
    node: &NodeFacts,
) -> Result<Vec<Card>, FileError> {
    let rules: Vec<Rule> =
        devices.iter().map(|(device, _)| rule_for(config, device, node)).collect();
    let mut offered: BTreeMap<Vendor, Vec<&Device>> = BTreeMap::new();
    for ((device, _), _) in devices.iter().zip(&rules).filter(|it| it.1.mode != Mode::Hidden) {
        offered.entry(device.vendor).or_default().push(device);
    }
    let mut cards = Vec::new();
    for ((device, kit), rule) in devices.iter().zip(rules) {
        let (vendor, runtime) = (device.vendor, node.runtime.as_deref());
        let peers = offered.get(&vendor).map_or(&[][..], Vec::as_slice);
        let choice = handover::choose(rule.policy.allocation, vendor, peers, foreign, runtime);
        let delivery = choice.route.deliver(device, kit, foreign);
        if rule.mode != Mode::Hidden {
            check(config, device, &rule, choice.route, &delivery)
                .map_err(|cause| FileError::at(rule.line, cause))?;
        }
        let delivery = delivery.map_err(|lack| lack.to_string());
        cards.push(Card { device: device.clone(), kit: kit.clone(), rule, choice, delivery });
    }
    check_agreement(&cards)?;
    Ok(cards)
}

impl Card {
    pub(crate) fn shares(&self) -> Vec<Share> {
        let base = self.device.vendor.profile().base;
        let renamed = self.rule.resource.clone();
        let share = |number, resource: &String| Share {
            resource: resource.clone(),
            id: ShardId { device: self.device.name(), number },
        };
        match self.rule.mode {
            Mode::Hidden => Vec::new(),
            Mode::Whole => vec![share(NonZeroU16::MIN, &renamed.unwrap_or(base.to_owned()))],
            Mode::Shared { shards, naming } => {
                let pool = renamed.unwrap_or(resource::pooled(base));
                let own = resource::per_device(base, self.device.index);
                // By parity, so that no ID changes its resource when `shards` does.
                let resource = |number: NonZeroU16| match naming {
                    Naming::PerDevice => &own,
                    Naming::Both if number.get().is_multiple_of(2) => &own,
                    Naming::Pooled | Naming::Both => &pool,
                };
                let numbers = (1..=shards.get()).filter_map(NonZeroU16::new);
                numbers.map(|number| share(number, resource(number))).collect()
            }
        }
    }

    /// How many IDs it has in each resource.
    pub(crate) fn resources(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for share in self.shares() {
            *counts.entry(share.resource).or_default() += 1;
        }
        counts
    }

    /// What an administrator should put right, though the card is offered.
    pub(crate) fn advice(&self) -> Vec<String> {
        let Self { device, kit, choice, .. } = self;
        let (mut advice, shares) = (Vec::new(), self.shares().len());
        if let (Ok(kit), Route::OwnSpec | Route::Opaque, 1..) = (kit, choice.route, shares) {
            advice = kit.advice(device.vendor);
        }
        if let Some(command) = device.share_command.as_ref().filter(|_| shares > 1) {
            advice.push(format!(
                "{device} refuses a second container; run `{command}` and answer Y, then \
                 `npu-smi set -t device-share-cfg-recover -d 1` to keep that over a reboot"
            ));
        }
        if device.mig.is_some() {
            advice.push(format!("{device} is not offered, because MIG is on"));
        }
        advice
    }

    /// Why no new pod may have it.
    pub(crate) fn fault(&self) -> Option<&str> {
        let undeliverable = self.delivery.as_ref().err().filter(|_| self.rule.mode != Mode::Hidden);
        self.device.fault.as_ref().or(undeliverable).map(String::as_str)
    }
}

fn rule_for(config: &Config, device: &Device, node: &NodeFacts) -> Rule {
    let Device { vendor, index, uuid, model, .. } = device;
    let candidate =
        Candidate { vendor: *vendor, index: *index, uuid, model, node_labels: &node.labels };
    let rule = config.rule_for(&candidate).cloned().unwrap_or_default();
    if device.mig.is_some() { Rule { mode: Mode::Hidden, ..rule } } else { rule }
}

fn check(
    config: &Config,
    device: &Device,
    rule: &Rule,
    route: Route,
    delivery: &Result<Delivery, Lack>,
) -> Result<(), String> {
    let (vendor, handover) = (device.vendor, route.handover());
    if let Some(name) = rule.resource.as_ref().filter(|it| Vendor::of_resource(it) != Some(vendor))
    {
        return Err(format!(
            "{device} cannot be offered as {name}; add a `vendor` to the rule's `match`"
        ));
    }
    let nothing = format!("`allocation: {handover}` would give a container nothing of {device}");
    match delivery {
        Err(lack @ Lack::Knowledge(_)) => Err(format!("{nothing}: {lack}; use `allocation: env`")),
        Err(lack @ Lack::Number { .. }) if device.fault.is_none() => {
            Err(format!("{nothing}: {lack}; add it to the inventory, or use `allocation: env`"))
        }
        _ if route == Route::OwnSpec && !config.node.generate_cdi => Err(format!(
            "{nothing}: no CDI spec of kind {} names the devices, and `node.generateCdi` is false; \
             write such a spec, or allow ours",
            vendor.profile().base
        )),
        _ => Ok(()),
    }
}

/// The kubelet picks any IDs of a resource, so they must all be the same kind of thing.
fn check_agreement(cards: &[Card]) -> Result<(), FileError> {
    let terms = |card: &Card| {
        let (mode, placement) = (card.rule.mode.name(), card.rule.policy.placement.as_str());
        [
            ("mode", mode),
            ("allocation", card.choice.route.handover().as_str()),
            ("placement", placement),
        ]
    };
    let mut first: BTreeMap<String, &Card> = BTreeMap::new();
    for card in cards {
        for resource in card.resources().into_keys() {
            let other = *first.entry(resource.clone()).or_insert(card);
            let mut pairs = terms(other).into_iter().zip(terms(card));
            if let Some(((key, theirs), (_, ours))) = pairs.find(|(theirs, ours)| theirs != ours) {
                let cause = format!(
                    "{resource} would have `{key}: {theirs}` for {} but `{key}: {ours}` for {}; \
                     make their rules agree, or give one another `resource`",
                    other.device, card.device
                );
                return Err(FileError::at(card.rule.line.max(other.rule.line), cause));
            }
        }
    }
    Ok(())
}
