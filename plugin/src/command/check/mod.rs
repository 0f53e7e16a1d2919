//! `shardgate-plugin check`: whether this node could serve pods. It needs no cluster, and changes
//! nothing.

mod problems;
mod text;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use serde::Serialize;
use serde_json::Value;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::text::FileError;
use shardgate_core::vendor::Vendor;
use shardgate_daemon::config;

use self::problems::{CheckFinding, Level};
use super::args::{NodeArgs, print};
use super::devices;
use super::preview::Preview;
use crate::model::Platform;
use crate::observe::discovery::{find_library, sysfs};
use crate::observe::host::Host;
use crate::observe::host::cdi::SpecFile;

#[derive(Debug, clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    node: NodeArgs,

    /// As the Node reports it, such as containerd://1.7.27 [default: what the plugin last saw]
    #[arg(long, env = "SHARDGATE_CONTAINER_RUNTIME", value_name = "NAME://VERSION")]
    container_runtime: Option<String>,

    /// Attach the `json` to a bug report
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: CheckOutput,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum CheckOutput {
    Text,
    Json,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CheckReport {
    version: &'static str,
    kernel: Option<String>,
    platform: Platform,
    container_runtime: Option<String>,
    /// Why the container runtime would drop a CDI request.
    cdi_off: Option<String>,
    vendors: BTreeMap<Vendor, Software>,
    /// As `devices -o json` prints them, so they also serve as an inventory.
    devices: Vec<Value>,
    nvidia_toolkit: Option<String>,
    cdi_specs: BTreeMap<String, SpecFile>,
    injection: BTreeSet<String>,
    problems: BTreeSet<CheckFinding>,
}

#[derive(Serialize)]
struct Software {
    driver: Option<String>,
    /// The host path of the management library. AMD's devices need none.
    library: Option<String>,
}

pub(super) async fn run(args: CheckArgs) -> anyhow::Result<()> {
    let host = args.node.host.host()?;
    // A report is worth most when something is broken, so we go on with the defaults.
    let (loaded, unloadable) = match config::load(args.node.config.as_deref()) {
        Ok(loaded) => (loaded, None),
        Err(error) => {
            let cause = format!("{error:#}");
            (config::load(None)?, Some(Problem::new(Code::InvalidRule, cause, "correct the file")))
        }
    };
    let preview = Preview::new(&args.node, &loaded.config, args.container_runtime).await?;
    let mistake = preview.mistake.clone().map(|(line, problem)| Problem {
        cause: loaded.locate(&FileError::at(line, problem.cause)),
        ..problem
    });
    let config_error = unloadable.or(mistake);
    let with_software = |vendor: &Vendor| Some((*vendor, software(&host, &preview, *vendor)?));
    let report = CheckReport {
        version: env!("CARGO_PKG_VERSION"),
        kernel: host.read("/proc/sys/kernel/osrelease"),
        platform: preview.host.platform,
        container_runtime: preview.node.runtime.clone(),
        cdi_off: preview.host.cdi_off.clone(),
        vendors: Vendor::ALL.iter().filter_map(with_software).collect(),
        devices: preview.devices.iter().map(|it| devices::entry(it)).collect(),
        nvidia_toolkit: preview.host.toolkit(),
        cdi_specs: preview.host.specs.files(),
        injection: devices::injections(&preview.devices),
        problems: problems::find(&preview, config_error),
    };
    print(&match args.output {
        CheckOutput::Text => text::describe(&report, &preview.devices),
        CheckOutput::Json => serde_json::to_string_pretty(&report)?,
    })?;
    let is_ready = report.problems.iter().all(|problem| problem.level == Level::Note);
    ensure!(is_ready, "this node is not ready; the report says why");
    Ok(())
}

/// Absent if the host shows no sign of the vendor.
fn software(host: &Host, preview: &Preview, vendor: Vendor) -> Option<Software> {
    let addresses = sysfs::accelerators(host, vendor);
    let in_kernel = || addresses.iter().find_map(|address| sysfs::kernel_driver(host, address));
    let library =
        vendor.profile().libraries.iter().find_map(|name| find_library(host, vendor, name));
    let has_devices = preview.devices.iter().any(|it| it.layout.device.vendor == vendor);
    let has_problems = preview.source.problems_of(vendor).next().is_some();
    (has_devices || has_problems).then(|| Software {
        driver: preview.source.driver_version(vendor).or_else(in_kernel),
        library: library.map(|path| host.host_path(&path)),
    })
}
