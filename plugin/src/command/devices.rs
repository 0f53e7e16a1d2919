//! `shardgate-plugin devices`: what `serve` would offer.

use std::collections::BTreeSet;
use std::time::Instant;

use comfy_table::{Table, presets};
use serde_json::{Value, json};
use shardgate_core::config::{Handover, Mode};
use shardgate_daemon::config;

use super::{NodeArgs, print};
use crate::card::Card;
use crate::health::Health;
use crate::layout::Layout;
use crate::relayout::{Ledger, Stage};
use crate::state::Memory;
use crate::{inventory, report};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NodeArgs,

    /// `json` is an inventory, with what was decided under the key `shardgate`
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    let loaded = config::load(args.node.config.as_deref())?;
    let (config, state) = (&loaded.config, args.node.state());
    let mut devices = args.node.devices(config).await?;
    // A serving instance may know of faults that no probe shows, such as an Xid.
    let mut health: Health = state.load();
    for (device, kit) in &mut devices {
        health.judge(device, kit, config.node.quiet_period.0, Instant::now());
    }
    let (mut planner, node) =
        (args.node.planner()?, state.load::<Memory>().node.unwrap_or_default());
    planner.observe(&node);
    let serving: Ledger = state.load();
    let layouts = planner.lay_out(config, &node, &devices, &serving);
    if let Some(mistake) = layouts.iter().find_map(Layout::mistake) {
        anyhow::bail!(loaded.locate(&mistake));
    }

    for Layout { device, .. } in &layouts {
        if serving.listed(device).iter().any(|it| it.stage != Stage::Active) {
            eprintln!(
                "warning: {device} still lists IDs of an earlier layout, until their pods have ended"
            );
        }
    }
    let ledger = Ledger::fresh(&layouts);
    let (cards, _) = planner.cards(config, layouts, &ledger);
    for advice in BTreeSet::from_iter(cards.iter().flat_map(Card::advice)) {
        eprintln!("warning: {advice}");
    }
    match args.output {
        Format::Json => {
            print(&serde_json::to_string_pretty(&Vec::from_iter(cards.iter().map(entry)))?)
        }
        Format::Table if cards.is_empty() => print("No devices found."),
        Format::Table => print(&(table(&cards) + &reasons(&cards))),
    }
}

fn entry(card: &Card) -> Value {
    let mut entry = inventory::entry(&card.layout.device);
    entry["shardgate"] = json!(report::describe(card, &[]));
    entry
}

fn table(cards: &[Card]) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["DEVICE", "ID", "MODEL", "MEMORY", "MODE", "RESOURCE", "POLICY", "HEALTH"]);
    for card in cards {
        let (Layout { device, rule, .. }, choice) = (&card.layout, &card.choice);
        let resources =
            card.resources().into_iter().map(|(name, count)| format!("{name} x{count}"));
        let allocation = choice.allocation().map_or("none", Handover::as_str);
        let policy = format!("{allocation}, {}", rule.policy.placement);
        let cells = [
            format!("{} {}", device.vendor, device.index),
            device.name(),
            device.model.clone(),
            device.memory_mib.map(|mib| format!("{mib} MiB")).unwrap_or_default(),
            rule.mode.name().to_owned(),
            Vec::from_iter(resources).join("\n"),
            if rule.mode == Mode::Hidden { String::new() } else { policy },
            match (card.fault(), card.obstacle()) {
                (Some(fault), _) => format!("unhealthy: {fault}"),
                (None, Some(why)) => format!("not offered: {why}"),
                (None, None) => "healthy".to_owned(),
            },
        ];
        table.add_row(cells.map(|cell| if cell.is_empty() { "-".to_owned() } else { cell }));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt()
}

/// One line for each way in which a vendor's devices are injected, after an empty one.
fn reasons(cards: &[Card]) -> String {
    let described = cards.iter().map(|card| report::describe(card, &[]));
    let lines = BTreeSet::from_iter(described.filter_map(|device| device.injection()));
    let text = String::from_iter(lines.iter().map(|line| format!("\n{line}")));
    if text.is_empty() { text } else { format!("\n{text}") }
}
