//! A device as it is served right now: each listed share, and what its holder would be given.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::inject::{Choice, Injection, Method};
use crate::layout::{Cut, Layout, Obstacle, Share};
use crate::relayout::Stage;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Card {
    pub(crate) layout: Layout,
    /// How the wanted layout is handed over.
    pub(crate) choice: Choice,
    pub(crate) shares: Vec<Served>,
    /// The resource under which pods still hold it from another plugin.
    pub(crate) foreign: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Served {
    pub(crate) share: Share,
    pub(crate) stage: Stage,
    /// The error says why it cannot be handed over at present.
    pub(crate) delivery: Arc<Result<Injection, String>>,
}

impl Card {
    pub(crate) fn is_healthy(&self, share: &Served) -> bool {
        let is_sound = self.layout.device.fault.is_none() && self.foreign.is_none();
        is_sound && share.stage != Stage::Retired && share.delivery.is_ok()
    }

    /// Why new pods cannot have it, or some part of it.
    pub(crate) fn fault(&self) -> Option<String> {
        let foreign =
            self.foreign.as_ref().map(|it| format!("pods hold it as {it}, from another plugin"));
        let undeliverable =
            || self.shares.iter().find_map(|it| (*it.delivery).as_ref().err().cloned());
        self.layout.device.fault.clone().or(foreign).or_else(undeliverable)
    }

    /// Why it does not offer what its rule says.
    pub(crate) fn obstacle(&self) -> Option<&str> {
        if self.layout.cordoned {
            return Some("it is cordoned");
        }
        let (Obstacle::Withheld(why) | Obstacle::Mistake(why)) =
            self.layout.shares.as_ref().err()?;
        Some(why)
    }

    /// How many IDs it offers in each resource.
    pub(crate) fn resources(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for served in self.shares.iter().filter(|it| it.stage == Stage::Active) {
            *counts.entry(served.share.terms.resource.as_str()).or_default() += 1;
        }
        counts
    }

    /// How many IDs of an earlier layout it still lists.
    pub(crate) fn retiring(&self) -> usize {
        self.shares.iter().filter(|it| it.stage != Stage::Active).count()
    }

    /// What an administrator should know or put right.
    pub(crate) fn advice(&self) -> BTreeSet<String> {
        let Layout { device, kit, .. } = &self.layout;
        let mut advice = BTreeSet::new();
        match (self.choice.method, kit) {
            _ if self.shares.is_empty() => {}
            (Method::OwnSpec | Method::Opaque, Ok(kit)) => advice.extend(kit.advice(device.vendor)),
            (Method::Borrowed, _) => advice.extend([format!(
                "{}: `opaque` cannot run the spec's hooks, so images must search the host's library \
                 directory or run ldconfig; `allocation: cdi` needs neither",
                device.vendor
            )]),
            _ => {}
        }
        let warnings = self.choice.warnings.iter().filter(|_| !self.shares.is_empty());
        advice.extend(warnings.map(|warning| format!("{}: {warning}", device.vendor)));
        let shares_chip = |it: &&Served| {
            matches!(it.share.terms.cut, Cut::Ticket | Cut::Slice(_) | Cut::Scheduled(_))
        };
        if let Some(command) = device
            .share_command
            .as_ref()
            .filter(|_| self.shares.iter().filter(shares_chip).count() > 1)
        {
            advice.insert(format!(
                "{device} refuses a second container; run `{command}` and answer Y, then \
                 `npu-smi set -t device-share-cfg-recover -d 1` to keep that over a reboot"
            ));
        }
        for served in &self.shares {
            if let Cut::Slice(quota) = &served.share.terms.cut {
                advice.extend(quota.caveat().map(|caveat| format!("{}: {caveat}", device.vendor)));
            }
        }
        if let Some(index) = device.driver_index {
            advice.insert(format!(
                "{device} keeps its index, though its driver now calls it {index}"
            ));
        }
        advice.extend(
            self.obstacle().map(|why| format!("{device} is not offered as its rule says: {why}")),
        );
        advice
    }
}
