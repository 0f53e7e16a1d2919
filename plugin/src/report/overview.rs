//! The node at one moment, and what the log says when that changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shardgate_core::config::Handover;
use shardgate_daemon::config::Reloads;

use crate::announce::metadata::NodeEdits;
use crate::card::Card;
use crate::relayout::Usage;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Overview {
    pub(crate) cards: Vec<Arc<Card>>,
    /// What an administrator should put right.
    pub(crate) warnings: BTreeSet<String>,
    /// Why the latest configuration is not in use.
    pub(crate) rejected: Option<String>,
    pub(crate) reloads: Reloads,
    /// Why the latest inventory is not in use.
    pub(crate) inventory_error: Option<String>,
    pub(crate) usage: Usage,
    pub(crate) node_edits: NodeEdits,
    /// Whether the first look at the node is complete.
    pub(crate) settled: bool,
}

impl Overview {
    pub(crate) fn log_changes_since(&self, earlier: &Self) {
        let mut old: BTreeMap<_, _> =
            earlier.cards.iter().map(|it| (it.layout.device.key(), &**it)).collect();
        for card in &self.cards {
            log_card(card, old.remove(&card.layout.device.key()));
        }
        for card in old.values() {
            tracing::warn!(device = %card.layout.device, "a device is gone");
        }
        for warning in self.warnings.difference(&earlier.warnings) {
            tracing::warn!("{warning}");
        }
        if let Some(error) = self.rejected.as_ref().filter(|_| self.rejected != earlier.rejected) {
            tracing::error!(%error, "the edit is not in use on this node");
        }
        if self.is_idle() && !earlier.is_idle() {
            tracing::info!("no devices; idling until some appear");
        }
    }

    fn is_idle(&self) -> bool {
        self.settled && self.cards.is_empty()
    }
}

fn log_card(card: &Card, before: Option<&Card>) {
    let (device, resources) = (&card.layout.device, card.resources());
    if before.is_none_or(|before| before.resources() != resources || before.choice != card.choice) {
        let (mode, why) = (card.layout.rule.mode.name(), &card.choice.why);
        let allocation = card.choice.allocation().map_or("none", Handover::as_str);
        if resources.is_empty() {
            tracing::info!(%device, %mode, "not offering a device");
        } else {
            tracing::info!(%device, %mode, ?resources, %allocation, why, "offering a device");
        }
    }
    match (before.map_or(0, Card::retiring), card.retiring()) {
        (0, ids @ 1..) => {
            tracing::info!(%device, ids, "retiring IDs; any new layout follows once they are free")
        }
        (1.., 0) => tracing::info!(%device, "no retired IDs are left"),
        _ => {}
    }
    match (before.and_then(Card::fault), card.fault()) {
        (was, Some(reason)) if was.as_ref() != Some(&reason) => {
            tracing::warn!(%device, reason, "a device is unhealthy");
        }
        (Some(_), None) => tracing::info!(%device, "a device is healthy again"),
        _ => {}
    }
}
