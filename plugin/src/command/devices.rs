//! `shardgate-plugin devices`: what `serve` would offer.

use std::collections::BTreeSet;
use std::sync::Arc;

use comfy_table::{Table, presets};
use serde_json::{Value, json};
use shardgate_core::config::Mode;
use shardgate_core::text::FileError;
use shardgate_core::vendor::InjectionMethod;
use shardgate_daemon::config;

use super::args::{NodeArgs, print, warn};
use super::preview::Preview;
use crate::model::{CapacityTerms, Layout};
use crate::observe::discovery::inventory;
use crate::plan::PlannedDevice;
use crate::report::describe;

#[derive(Debug, clap::Args)]
pub struct DevicesArgs {
    #[command(flatten)]
    node: NodeArgs,

    /// `json` is an inventory, with what was decided under the key `shardgate`
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    output: DevicesOutput,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum DevicesOutput {
    Table,
    Json,
}

pub(super) async fn run(args: DevicesArgs) -> anyhow::Result<()> {
    let loaded = config::load(args.node.config.as_deref())?;
    let Preview { source, devices: planned, mistake, warnings, .. } =
        Preview::new(&args.node, &loaded.config, None).await?;
    warn(source.problems());
    if let Some((line, problem)) = mistake {
        anyhow::bail!(loaded.locate(&FileError::at(line, problem.to_string())));
    }
    warn(warnings);
    match args.output {
        DevicesOutput::Json => print(&serde_json::to_string_pretty(&Vec::from_iter(
            planned.iter().map(|it| entry(it)),
        ))?),
        DevicesOutput::Table if planned.is_empty() => print("No devices found."),
        DevicesOutput::Table => {
            let lines = String::from_iter(injections(&planned).iter().map(|it| format!("\n{it}")));
            print(format!("{}\n{lines}", table(&planned)).trim_end())
        }
    }
}

pub(super) fn entry(planned: &PlannedDevice) -> Value {
    let mut entry = inventory::entry(&planned.layout.device);
    entry["shardgate"] = json!(describe(planned));
    entry
}

pub(super) fn table(planned: &[Arc<PlannedDevice>]) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["DEVICE", "ID", "MODEL", "MEMORY", "MODE", "RESOURCE", "POLICY", "HEALTH"]);
    for entry in planned {
        let Layout { device, rule, .. } = &entry.layout;
        let mut policy =
            entry.choice.allocation().map_or("none", InjectionMethod::as_str).to_owned();
        policy.extend(entry.layout.placement().map(|placement| format!(", {placement}")));
        let cells = [
            format!("{} {}", device.vendor, device.index),
            device.name(),
            device.model.clone(),
            device.memory_mib.map(|mib| format!("{mib} MiB")).unwrap_or_default(),
            rule.mode.name().to_string(),
            offer(entry),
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

fn offer(planned: &PlannedDevice) -> String {
    let counts = planned.resources().into_iter().map(|(name, count)| format!("{name} x{count}"));
    let mut lines = Vec::from_iter(counts);
    let terms = planned.offer.capacity.as_ref().map(|capacity| &capacity.terms);
    if let Some(CapacityTerms { whole: Some(_), holders, .. }) = terms {
        lines.push(format!("or up to {holders} slices"));
    }
    lines.join("\n")
}

/// One line for each way in which a vendor's devices are injected.
pub(super) fn injections(planned: &[Arc<PlannedDevice>]) -> BTreeSet<String> {
    planned.iter().filter_map(|device| describe(device).injection()).collect()
}
