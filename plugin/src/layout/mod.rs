//! Applies the rules to the devices: which shares each should offer.
//!
//! This is what the configuration wants. When the kubelet may hear of it is up to the ledger.

mod check;
mod partitions;
mod slices;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardgate_core::config::{Candidate, Config, Mode, Naming, Policy, Rule};
use shardgate_core::text::FileError;
use shardgate_core::{resource, shard};

pub(crate) use self::check::check;
use crate::device::Device;
use crate::edits::{Equipped, Kit, Lack};
use crate::enforcer::Quota;
use crate::host::Host;
use crate::node::NodeFacts;
use crate::scheduled::Vnpu;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layout {
    pub(crate) device: Device,
    pub(crate) kit: Result<Kit, Lack>,
    pub(crate) rule: Rule,
    pub(crate) shares: Result<Vec<Share>, Obstacle>,
    /// Apart from the shares, so that a cordon neither hides a mistake nor yields to one.
    pub(crate) cordoned: bool,
}

/// One ID of one resource. It is stored in the ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Share {
    pub(crate) id: String,
    #[serde(flatten)]
    pub(crate) terms: Arc<Terms>,
}

/// What an ID stands for. The tickets to one device have theirs in common.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) resource: String,
    pub(crate) cut: Cut,
    pub(crate) policy: Policy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Cut {
    Whole,
    Ticket,
    Slice(Quota),
    /// An Ascend template, by name.
    Template(String),
    /// A MIG instance, by UUID.
    Mig(String),
    /// A ticket to whichever chip the scheduler assigns.
    Scheduled(Vnpu),
}

/// Why a device does not offer what its rule says.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Obstacle {
    /// The state of the node, which can change.
    Withheld(String),
    /// The rule cannot work on this device.
    Mistake(String),
}

pub(crate) fn lay_out(
    config: &Config,
    host: &Host,
    node: &NodeFacts,
    (device, kit): Equipped,
) -> Layout {
    let Device { vendor, index, uuid, model, .. } = &device;
    let candidate =
        Candidate { vendor: *vendor, index: *index, uuid, model, node_labels: &node.labels };
    let rule_for = if device.mig.is_some() { Config::rule_for_mig } else { Config::rule_for };
    let mut rule = rule_for(config, &candidate).cloned().unwrap_or_default();
    if device.mig.is_some() && !rule.names_mode {
        rule.mode = Mode::Partitioned { templates: Vec::new(), naming: Naming::Pooled };
    }
    let shares = match &rule.mode {
        Mode::Hidden => Ok(Vec::new()),
        Mode::Partitioned { templates, naming } => {
            partitions::cut(&device, &rule, templates, *naming)
        }
        _ if device.mig.is_some() => {
            Err(Obstacle::Withheld("MIG is on; use `mode: partitioned`".into()))
        }
        Mode::Sliced { slices, enforcer } => slices::cut(host, &device, &rule, slices, enforcer),
        Mode::Shared { shards, naming } => Ok(tickets(&device, &rule, shards.get(), *naming)),
        Mode::Scheduled { shards, scheduler, enforcer } => {
            slices::scheduled(host, &device, &rule, shards.get(), scheduler.slicing, enforcer)
        }
        Mode::Whole => {
            let resource = rule.resource.as_deref().unwrap_or(vendor.profile().base).to_owned();
            Ok(vec![Share::new(shard::id(&device.name(), 1), resource, Cut::Whole, rule.policy)])
        }
    };
    let cordoned = node.cordon.iter().any(|it| device.is_called(it));
    Layout { device, kit, rule, shares, cordoned }
}

impl Layout {
    /// For a device that only the ledger still knows.
    pub(crate) fn gone(mut device: Device) -> Self {
        device.fault = Some("the device is gone".to_owned());
        let rule = Rule { mode: Mode::Hidden, ..Rule::default() };
        Self {
            kit: Err(Lack::Node(device.to_string())),
            device,
            rule,
            shares: Ok(Vec::new()),
            cordoned: false,
        }
    }

    /// What the ledger should work towards. After a mistake it keeps what it has.
    pub(crate) fn wanted(&self) -> Option<&[Share]> {
        match &self.shares {
            _ if self.cordoned => Some(&[]),
            Ok(shares) => Some(shares),
            Err(Obstacle::Withheld(_)) => Some(&[]),
            Err(Obstacle::Mistake(_)) => None,
        }
    }

    pub(crate) fn mistake(&self) -> Option<FileError> {
        let Err(Obstacle::Mistake(cause)) = &self.shares else { return None };
        Some(FileError::at(self.rule.line, cause))
    }
}

impl Share {
    fn new(id: String, resource: String, cut: Cut, policy: Policy) -> Self {
        Self { id, terms: Arc::new(Terms { resource, cut, policy }) }
    }

    /// What the kubelet knows it by.
    pub(crate) fn key(&self) -> (&str, &str) {
        (&self.terms.resource, &self.id)
    }
}

fn tickets(device: &Device, rule: &Rule, count: u16, naming: Naming) -> Vec<Share> {
    let (base, name) = (device.vendor.profile().base, device.name());
    let terms = |resource| Arc::new(Terms { resource, cut: Cut::Ticket, policy: rule.policy });
    let pool = terms(rule.resource.clone().unwrap_or(resource::pooled(base)));
    let own = terms(resource::per_device(base, device.index));
    let share = |number: u16| {
        // By parity, so that no ID changes its resource when `shards` does.
        let is_own =
            naming == Naming::PerDevice || naming == Naming::Both && number.is_multiple_of(2);
        Share { id: shard::id(&name, number), terms: if is_own { &own } else { &pool }.clone() }
    };
    (1..=count).map(share).collect()
}
