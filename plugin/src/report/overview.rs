//! The node at one moment, and what the log says when that changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shardgate_core::config::Mode;

use crate::plan::Card;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Overview {
    pub(crate) cards: Vec<Arc<Card>>,
    /// What an administrator should put right.
    pub(super) warnings: BTreeSet<String>,
    /// Whether the first look at the node is complete.
    pub(super) settled: bool,
}

impl Overview {
    pub(crate) fn new(cards: Vec<Card>, warnings: Vec<String>, settled: bool) -> Self {
        let warnings = cards.iter().flat_map(Card::advice).chain(warnings).collect();
        Self { cards: cards.into_iter().map(Arc::new).collect(), warnings, settled }
    }

    pub(crate) fn log_changes_since(&self, earlier: &Self) {
        let mut old: BTreeMap<_, _> =
            earlier.cards.iter().map(|it| (it.device.key(), &**it)).collect();
        for card in &self.cards {
            log_card(card, old.remove(&card.device.key()));
        }
        for card in old.values() {
            tracing::warn!(device = %card.device, "a device is gone");
        }
        for warning in self.warnings.difference(&earlier.warnings) {
            tracing::warn!("{warning}");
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
    let device = &card.device;
    let terms = |card: &Card| (card.rule.mode.clone(), card.resources(), card.choice.clone());
    if before.is_none_or(|before| terms(before) != terms(card)) {
        let (mode, resources) = (card.rule.mode.name(), card.resources());
        let (allocation, why) = (card.choice.route.handover(), &card.choice.why);
        match card.rule.mode {
            Mode::Hidden => tracing::info!(%device, "not offering a device"),
            _ => tracing::info!(%device, %mode, ?resources, %allocation, why, "offering a device"),
        }
    }
    match (before.and_then(Card::fault), card.fault()) {
        (was, Some(reason)) if was != Some(reason) => {
            tracing::warn!(%device, reason, "a device is unhealthy");
        }
        (Some(_), None) => tracing::info!(%device, "a device is healthy again"),
        _ => {}
    }
}
