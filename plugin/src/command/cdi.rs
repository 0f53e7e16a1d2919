//! `shardgate-plugin cdi`: our specs, for use without the plugin.

use std::collections::BTreeSet;

use anyhow::ensure;
use shardgate_core::config::Config;
use shardgate_core::problem::Problem;
use shardgate_daemon::file;

use super::args::{NodeArgs, print, warn};
use crate::observe::host::find_device_files;
use crate::plan::inject::spec::OwnSpec;

#[derive(Debug, clap::Args)]
pub struct CdiArgs {
    #[command(flatten)]
    node: NodeArgs,

    /// Write the specs to --cdi-dir, and print their paths
    #[arg(long)]
    write: bool,
}

pub(super) async fn run(args: CdiArgs) -> anyhow::Result<()> {
    let source = args.node.settled_source(&Config::default()).await?;
    warn(source.problems());
    let devices = find_device_files(&args.node.host.host()?, source.devices());
    let warnings = devices.iter().flat_map(|(device, files)| match files {
        Ok(files) => {
            files.advice(device.vendor).into_iter().map(|it| it.context(device.vendor)).collect()
        }
        Err(missing) => {
            vec![Problem::from(missing.clone()).context(format!("{device} is left out"))]
        }
    });
    warn(BTreeSet::from_iter(warnings));

    let specs = OwnSpec::per_vendor(devices.iter().map(|(device, files)| (device, files)));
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
