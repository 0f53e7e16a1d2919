//! One pass from what the node has to what the kubelet is told.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use shardgate_core::node::{CORDON, InjectionReport};
use shardgate_core::text::quoted;
use shardgate_daemon::config::Loaded;
use shardgate_daemon::last_error::LastError;
use tokio::sync::watch;

use crate::announce::labels;
use crate::announce::metadata::NodeEdits;
use crate::artefacts::Artefacts;
use crate::card::Card;
use crate::device::Device;
use crate::edits::{self, Equipped};
use crate::health::Health;
use crate::kubelet::Endpoints;
use crate::layout::Layout;
use crate::node::{NodeFacts, OwnNode};
use crate::offer;
use crate::planner::Planner;
use crate::relayout::{Gate, Holders, Ledger, Stage, Wish, World};
use crate::report::{Board, Overview};
use crate::source::Source;
use crate::state::{Memory, StateDir};

pub(crate) struct Steward {
    pub(crate) edits: watch::Receiver<Loaded>,
    /// The latest configuration that suited this node.
    pub(crate) config: Loaded,
    pub(crate) source: Source,
    pub(crate) node: Option<OwnNode>,
    pub(crate) planner: Planner,
    pub(crate) holders: Holders,
    pub(crate) gate: Gate,
    pub(crate) artefacts: Artefacts,
    pub(crate) endpoints: Endpoints,
    pub(crate) board: Arc<Board>,
    pub(crate) state: StateDir,
    pub(crate) kept: Kept,
    pub(crate) gfd_labels: bool,
}

/// What is written to the state directory.
pub(crate) struct Kept {
    pub(crate) memory: Memory,
    health: Health,
    ledger: Ledger,
    unsaved: LastError,
}

impl Kept {
    /// Whether an earlier run has offered anything on this node.
    pub(crate) fn has_served(&self) -> bool {
        self.ledger.all().next().is_some()
    }

    pub(crate) fn load(state: &StateDir) -> Self {
        let health = state.load::<Health>().after_restart();
        Self { memory: state.load(), health, ledger: state.load(), unsaved: LastError::default() }
    }
}

impl Steward {
    /// Resolves when another pass is due.
    pub(crate) async fn tick(&mut self) {
        tokio::select! {
            () = self.source.tick() => {}
            () = self.gate.changed() => {}
            Ok(()) = self.edits.changed() => {}
        }
    }

    /// Unless `strict`, a mistake only freezes its own device's layout.
    pub(crate) async fn pass(&mut self, strict: bool) -> anyhow::Result<()> {
        if let Some(facts) = self.node.as_ref().and_then(OwnNode::facts) {
            self.kept.memory.node = Some(facts);
        }
        let node = self.kept.memory.node.clone().unwrap_or_default();
        self.planner.observe(&node);
        let mut devices = edits::equip(&self.planner.host, self.source.devices());
        for (device, kit) in &mut devices {
            self.kept.health.judge(
                device,
                kit,
                self.config.config.node.quiet_period.0,
                Instant::now(),
            );
        }
        let (mut layouts, rejected) = self.lay_out(&node, &devices);
        let mistake = layouts.iter().find_map(Layout::mistake).map(|it| self.config.locate(&it));
        if let Some(mistake) = mistake.clone().filter(|_| strict) {
            anyhow::bail!(mistake);
        }

        let (config, complete) = (self.config.config.clone(), self.source.is_settled());
        let settle = config.node.settle_period.0;
        self.holders.refresh(&self.kept.ledger, &layouts, settle);
        let is_held = &|share: &_| self.holders.is_held(share);
        let world = World {
            complete,
            gate_closed: self.gate.is_closed(),
            is_held,
            settle,
            now: Instant::now(),
        };
        self.kept.ledger.advance(&layouts, &world);

        let warnings = self.warnings(&node, &layouts);
        let is_absent = |device: &&Device| !devices.iter().any(|(it, _)| it.key() == device.key());
        let gone = self.kept.ledger.devices().filter(|_| complete).filter(is_absent);
        layouts.extend(gone.cloned().map(Layout::gone));
        let (mut cards, needs) = self.planner.cards(&config, layouts, &self.kept.ledger);
        for card in &mut cards {
            card.foreign = self.holders.foreign(&card.layout.device).map(str::to_owned);
        }
        self.artefacts.provide(&mut cards, &needs, &mut self.kept.memory, config.node.generate_cdi);
        if complete && self.holders.is_accounted_for() {
            self.artefacts.sweep(&needs);
        }
        let overview = Overview {
            warnings: cards.iter().flat_map(Card::advice).chain(warnings).collect(),
            cards: cards.into_iter().map(Arc::new).collect(),
            rejected: rejected.or(mistake),
            reloads: self.edits.borrow().reloads,
            inventory_error: self.source.rejected(),
            usage: self.holders.usage(&self.kept.ledger),
            node_edits: self.node_edits(&devices, &needs.report).unwrap_or_default(),
            settled: complete,
        };
        self.save(overview.cards != self.board.overview().cards);
        self.publish(overview).await;
        self.endpoints.revive(&node.none_allocatable).await;
        Ok(())
    }

    /// Takes an edit on, unless it makes a mistake of a device that had none. That is the error.
    fn lay_out(&mut self, node: &NodeFacts, devices: &[Equipped]) -> (Vec<Layout>, Option<String>) {
        let edited = self.edits.borrow().clone();
        let layouts = self.planner.lay_out(&self.config.config, node, devices, &self.kept.ledger);
        if edited.config == self.config.config {
            return (layouts, edited.rejected);
        }
        let proposed = self.planner.lay_out(&edited.config, node, devices, &self.kept.ledger);
        let is_new = |(_, old): &(&Layout, &Layout)| old.mistake().is_none();
        if let Some(mistake) =
            proposed.iter().zip(&layouts).filter(is_new).find_map(|it| it.0.mistake())
        {
            return (layouts, Some(edited.locate(&mistake)));
        }
        self.config = edited;
        (proposed, self.config.rejected.clone())
    }

    fn warnings(&self, node: &NodeFacts, layouts: &[Layout]) -> Vec<String> {
        let mut warnings = self.source.problems();
        warnings.extend(self.holders.problems());
        if self.kept.memory.node.is_none() && self.config.config.matches_node_labels() {
            warnings.push(
                "the node's labels are unknown, so no `nodeLabels` match; see --node-name".into(),
            );
        }
        let is_unknown = |name: &&String| {
            self.source.is_settled() && !layouts.iter().any(|it| it.device.is_called(name))
        };
        let unknown = node.cordon.iter().filter(is_unknown);
        warnings.extend(
            unknown.map(|name| format!("{CORDON} names {}, which is no device here", quoted(name))),
        );
        warnings
    }

    /// Absent until both the Node and its devices are known.
    fn node_edits(&self, devices: &[Equipped], report: &InjectionReport) -> Option<NodeEdits> {
        let node = self.node.as_ref()?.facts().filter(|_| self.source.is_settled())?;
        let devices = Vec::from_iter(devices.iter().map(|it| &it.0));
        let mut wanted = labels::ours(if self.config.config.node.labels { &devices } else { &[] });
        if self.gfd_labels {
            wanted.extend(labels::of_feature_discovery(&devices, &node.labels));
        }
        Some(NodeEdits::new(&node, wanted, (!devices.is_empty()).then_some(report)))
    }

    /// The ledger can be large, and changes only when a card does.
    fn save(&mut self, cards_changed: bool) {
        let Kept { memory, health, ledger, unsaved } = &mut self.kept;
        let state = &self.state;
        let is_due = cards_changed || unsaved.current().is_some() || !state.has::<Ledger>();
        let saved = [
            if is_due { state.save(ledger) } else { Ok(()) },
            state.save(memory),
            state.save(health),
            state.save(&self.holders.findings),
            state.save(&self.source.known()),
        ];
        if let Some(error) = unsaved.news(&saved.into_iter().collect::<anyhow::Result<()>>()) {
            tracing::warn!(%error, "a restart will forget what we know of this node");
        }
    }

    async fn publish(&mut self, overview: Overview) {
        let before = self.board.overview();
        if overview == *before {
            return;
        }
        overview.log_changes_since(&before);
        let offers = offer::offers(&overview.cards);
        let healthy: BTreeMap<_, _> =
            offers.iter().map(|(name, offer)| (name.clone(), offer.healthy())).collect();
        self.endpoints.publish(offers, &overview.usage.contested).await;
        let close = overview
            .cards
            .iter()
            .flat_map(|card| &card.shares)
            .any(|it| it.stage == Stage::Leaving);
        self.gate.wish(Wish { close, healthy: overview.settled.then_some(healthy) });
        self.board.show(overview);
    }
}
