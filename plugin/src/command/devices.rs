//! `shardgate-plugin devices`: what `serve` would offer.

use std::collections::BTreeSet;

use comfy_table::{Table, presets};
use serde_json::Value;
use shardgate_core::config::Mode;

use super::{NodeArgs, print};
use crate::plan::Card;
use crate::state::{Memory, StateDir};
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
    let mut planner = args.node.planner()?;
    // A serving instance may know of faults that no probe shows, such as an Xid.
    let state = StateDir::new(&args.node.state_dir);
    let source = args.node.settled_source(&planner, &state).await?;
    let node = state.load::<Memory>().node.unwrap_or_default();
    let cards = planner.plan(source.devices(), &mut state.load(), &node)?;
    for advice in BTreeSet::from_iter(cards.iter().flat_map(Card::advice)) {
        eprintln!("warning: {advice}");
    }
    match args.output {
        Format::Json => {
            print(&serde_json::to_string_pretty(&Vec::from_iter(cards.iter().map(entry)))?)
        }
        Format::Table if cards.is_empty() => print("No devices found."),
        Format::Table => print(&table(&cards)),
    }
}

fn entry(card: &Card) -> Value {
    let mut entry = inventory::entry(&card.device);
    entry["shardgate"] = report::describe(card);
    entry
}

fn table(cards: &[Card]) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["DEVICE", "ID", "MODEL", "MEMORY", "MODE", "RESOURCE", "POLICY", "HEALTH"]);
    for card in cards {
        let Card { device, rule, choice, .. } = card;
        let resources =
            card.resources().into_iter().map(|(name, count)| format!("{name} x{count}"));
        let policy = format!("{}, {}", choice.route.handover(), rule.policy.placement);
        let cells = [
            format!("{} {}", device.vendor, device.index),
            device.name(),
            device.model.clone(),
            device.memory_mib.map(|mib| format!("{mib} MiB")).unwrap_or_default(),
            rule.mode.name().to_owned(),
            Vec::from_iter(resources).join("\n"),
            if rule.mode == Mode::Hidden { String::new() } else { policy },
            card.fault().map_or("healthy".to_owned(), |fault| format!("unhealthy: {fault}")),
        ];
        table.add_row(cells.map(|cell| if cell.is_empty() { "-".to_owned() } else { cell }));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt()
}
