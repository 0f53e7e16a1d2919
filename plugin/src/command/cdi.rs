//! `shardgate-plugin cdi`: our specs, for use without the plugin.

use std::collections::BTreeSet;

use anyhow::ensure;
use shardgate_core::config::Config;
use shardgate_daemon::file;

use super::args::{NodeArgs, print};
use crate::inject::cdi::Spec;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NodeArgs,

    /// Write the specs to --cdi-dir, and print their paths
    #[arg(long)]
    write: bool,
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    let devices = args.node.devices(&Config::default()).await?;
    let warnings = devices.iter().flat_map(|(device, files)| match files {
        Ok(files) => files.advice(device.vendor),
        Err(missing) => vec![format!("{device} is left out: {missing}")],
    });
    BTreeSet::from_iter(warnings).iter().for_each(|warning| eprintln!("warning: {warning}"));

    let specs = Spec::per_vendor(devices.iter().map(|(device, files)| (device, files)));
    ensure!(!specs.is_empty(), "there is no device to describe; see `shardgate-plugin devices`");
    for spec in specs.values() {
        if args.write {
            let path = spec.path_in(&args.node.cdi_dir);
            file::write_json(&path, spec)?;
            print(&path.display().to_string())?;
        } else {
            print(&serde_json::to_string_pretty(spec)?)?;
        }
    }
    Ok(())
}
