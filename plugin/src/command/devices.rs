//! `shardgate-plugin devices`: what `serve` would offer.

use std::collections::BTreeSet;

use comfy_table::{Table, presets};
use serde_json::{Value, json};
use shardgate_core::config::{Handover, Mode};
use shardgate_daemon::config;

use super::args::{NodeArgs, print};
use crate::discovery::{Health, inventory};
use crate::model::{Layout, Stage};
use crate::plan::{History, NodeState, PlannedDevice, plan};
use crate::relayout::Ledger;
use crate::status::describe;
use crate::store::Memory;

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
    state.load::<Health>().judge_all(&mut devices, config.node.quiet_period.0);
    let node = state.load::<Memory>().node.unwrap_or_default();
    let host = args.node.observer()?.observe(node.runtime.as_deref(), &[config]);
    let node_state = NodeState::idle(config, &node, &host, &devices);

    // Where two rules clash, the serving instance's ledger decides which one is reported.
    let serving: Ledger = state.load();
    let history = History { ledger: serving.clone(), ..History::default() };
    if let Some(mistake) = plan(&node_state, history).mistake() {
        anyhow::bail!(loaded.locate(&mistake));
    }
    for (device, _) in &devices {
        if serving.listed(device).iter().any(|it| it.stage != Stage::Active) {
            eprintln!(
                "warning: {device} still lists IDs of an earlier layout, until their pods have ended"
            );
        }
    }
    let planned = plan(&node_state, History::default()).devices;
    for warning in BTreeSet::from_iter(planned.iter().flat_map(PlannedDevice::warnings)) {
        eprintln!("warning: {warning}");
    }
    match args.output {
        Format::Json => {
            print(&serde_json::to_string_pretty(&Vec::from_iter(planned.iter().map(entry)))?)
        }
        Format::Table if planned.is_empty() => print("No devices found."),
        Format::Table => print(&(table(&planned) + &reasons(&planned))),
    }
}

fn entry(planned: &PlannedDevice) -> Value {
    let mut entry = inventory::entry(&planned.layout.device);
    entry["shardgate"] = json!(describe(planned));
    entry
}

fn table(planned: &[PlannedDevice]) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["DEVICE", "ID", "MODEL", "MEMORY", "MODE", "RESOURCE", "POLICY", "HEALTH"]);
    for entry in planned {
        let (Layout { device, rule, .. }, choice) = (&entry.layout, &entry.choice);
        let resources =
            entry.resources().into_iter().map(|(name, count)| format!("{name} x{count}"));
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
            match (entry.fault(), entry.layout.withheld()) {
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

/// An empty line, and then one line for each way in which a vendor's devices are injected.
fn reasons(planned: &[PlannedDevice]) -> String {
    let described = planned.iter().map(describe);
    let lines = BTreeSet::from_iter(described.filter_map(|device| device.injection()));
    let text = String::from_iter(lines.iter().map(|line| format!("\n{line}")));
    if text.is_empty() { text } else { format!("\n{text}") }
}
