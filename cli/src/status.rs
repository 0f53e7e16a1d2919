//! `status` shows which pods hold which device.

use std::collections::{BTreeMap, BTreeSet};

use anstyle::Style;
use anyhow::ensure;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use serde::Serialize;
use shardgate_core::config::ModeName;
use shardgate_core::status::{Claimed, DeviceStatus, EnforcedBy, Holder, PluginStatus};
use shardgate_core::text::some_of;

use crate::cluster::{ClusterTarget, Selection};
use crate::exit::Exit;
use crate::install::{Install, ServerPod};
use crate::output::{BAD, GOOD, ODD, OutputFormat, PLAIN, Page, layered_bar, percent, plain};
use crate::own;

#[derive(Debug, clap::Args)]
pub(crate) struct StatusArgs {
    /// Show only this node
    node: Option<String>,

    #[command(flatten)]
    selection: Selection,

    /// wide adds each device's size and UUID
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: OutputFormat,
}

#[derive(Serialize)]
struct NodeDevices {
    node: String,
    /// Why the plugin's status could not be read.
    error: Option<String>,
    devices: Vec<Occupancy>,
    unplaced: Vec<Holder>,
}

#[derive(Serialize)]
struct Occupancy {
    #[serde(flatten)]
    device: DeviceStatus,
    shards: usize,
    /// The shards that pods hold, including pods that `--namespace` hides.
    held: usize,
    /// The memory that claims have of a `dynamic` device, likewise.
    #[serde(rename = "claimedMib", skip_serializing_if = "Option::is_none")]
    claimed_mib: Option<u64>,
}

struct HealthCell {
    style: Style,
    word: &'static str,
    /// Printed below the table.
    reason: Option<String>,
}

type StatusRow = [(Style, String); 9];

pub(crate) async fn run(args: StatusArgs, target: &ClusterTarget) -> anyhow::Result<Exit> {
    own::if_forbidden(show(&args, target).await, &args.selection, args.output, target).await
}

async fn show(args: &StatusArgs, target: &ClusterTarget) -> anyhow::Result<Exit> {
    let install = Install::require(&target.connect().await?, target).await?;
    let selected = args.selection.keys::<Node>(Api::all(install.client.clone())).await?;
    let pods = install.pods_among("plugin", args.node.as_deref(), selected.as_ref()).await?;
    let any = if selected.is_some() { "any such node" } else { "any node" };
    let place = args.node.as_deref().unwrap_or(any);
    ensure!(!pods.is_empty(), "no plugin runs on {place}; `kubectl shardgate doctor` says why");
    let nodes = Vec::from_iter(pods.into_iter().map(|it| node(it, target.only_namespace())));
    args.output
        .print(&nodes, |nodes, page| describe(nodes, args.output == OutputFormat::Wide, page))?;
    let is_healthy = |node: &NodeDevices| {
        node.error.is_none() && node.devices.iter().all(|it| it.device.healthy)
    };
    Ok(Exit::finding_if(!nodes.iter().all(is_healthy)))
}

fn node(
    ServerPod { node, status, .. }: ServerPod<PluginStatus>,
    namespace: Option<&str>,
) -> NodeDevices {
    let error = status.as_ref().err().map(|error| error.cause.clone());
    let PluginStatus { devices, mut unplaced, .. } = status.unwrap_or_default();
    let is_shown = |holder: &Holder| namespace.is_none_or(|it| it == holder.namespace);
    let usage = |mut device: DeviceStatus| {
        let held = BTreeSet::from_iter(device.holders.iter().flat_map(|it| &it.ids)).len();
        let claimed_mib =
            device.claims.values().filter_map(|it| it.memory_mib).fold(0, u64::saturating_add);
        let claimed_mib =
            (device.mode == ModeName::Dynamic || !device.claims.is_empty()).then_some(claimed_mib);
        device.holders.retain(is_shown);
        let shown = BTreeSet::from_iter(device.holders.iter().flat_map(|it| it.ids.clone()));
        device.claims.retain(|id, _| shown.contains(id));
        device.enforcers.retain(|id, _| shown.contains(id));
        if let Some(usage) = &mut device.usage {
            usage.containers.retain(|row| namespace.is_none_or(|it| it == row.namespace));
        }
        Occupancy { shards: device.shards(), held, claimed_mib, device }
    };
    unplaced.retain(is_shown);
    NodeDevices { node, error, devices: devices.into_iter().map(usage).collect(), unplaced }
}

fn describe(nodes: &[NodeDevices], is_wide: bool, page: &mut Page) {
    let shares = ["MEMORY USED/RESERVED", "CORES USED/RESERVED"];
    let mut rows = vec![plain([
        "NODE", "DEVICE", "MODEL", "MODE", "HEALTH", shares[0], shares[1], "HELD", "PODS",
    ])];
    let mut notes = Vec::new();
    for NodeDevices { node, error, devices, unplaced } in nodes {
        notes.extend(error.as_ref().map(|error| (BAD, format!("{node}: {error}"))));
        for usage in devices {
            let DeviceStatus { vendor, index, mode, holders, .. } = &usage.device;
            let name = format!("{vendor} {index}");
            let HealthCell { style, word, reason } = health(&usage.device);
            let model = model(&usage.device, is_wide);
            let (memory, cores) = (memory(&usage.device), cores(&usage.device));
            let mut row = plain([
                node,
                &name,
                &model,
                &mode.to_string(),
                "",
                &memory,
                &cores,
                &held(usage),
                "",
            ]);
            row[4] = (style, word.to_owned());
            rows.extend(with_holders(row, holders, &usage.device));
            notes.extend(reason.map(|it| (style, format!("{node}, {name}: {it}"))));
        }
        if !unplaced.is_empty() {
            rows.extend(with_holders(
                plain([node, "any", "", ModeName::Scheduled.as_str(), "", "", "", "", ""]),
                unplaced,
                &DeviceStatus::default(),
            ));
        }
    }
    let no_slices = |it: &DeviceStatus| Some(format!("no slices: {}", it.claim_problem()?));
    notes.extend(by_node(nodes, no_slices).map(|line| (ODD, line)));
    notes.extend(by_node(nodes, DeviceStatus::injection).map(|line| (PLAIN, line)));
    if rows.len() > 1 {
        page.table(&rows);
    } else {
        page.line([(PLAIN, "No plugin has reported a device.")]);
    }
    if !notes.is_empty() {
        page.line([]);
    }
    notes.iter().for_each(|(style, note)| page.line([(*style, note.as_str())]));
}

/// Returns one line for each thing that is said of some device, with the nodes that have one.
fn by_node(
    nodes: &[NodeDevices],
    say: impl Fn(&DeviceStatus) -> Option<String>,
) -> impl Iterator<Item = String> {
    let mut subjects: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for NodeDevices { node, devices, .. } in nodes {
        for text in devices.iter().filter_map(|usage| say(&usage.device)) {
            subjects.entry(text).or_default().insert(node.clone());
        }
    }
    subjects.into_iter().map(|(text, nodes)| format!("{}: {text}", some_of(&nodes)))
}

/// Puts the first holder in the device's row, and each further holder in a row of its own.
fn with_holders(first: StatusRow, holders: &[Holder], device: &DeviceStatus) -> Vec<StatusRow> {
    let mut names = Vec::from_iter(holders.iter().map(|holder| name(holder, device)));
    names.sort();
    let mut rows = vec![first];
    rows.resize_with(names.len().max(1), StatusRow::default);
    for (row, name) in rows.iter_mut().zip(names) {
        row[8].1 = name;
    }
    rows
}

fn name(Holder { uid, namespace, pod, resource, ids }: &Holder, device: &DeviceStatus) -> String {
    let mut name = if pod.is_empty() { format!("uid {uid}") } else { format!("{namespace}/{pod}") };
    if let Some((_, profile)) =
        resource.split_once(".sliced.").or(resource.split_once(".partitioned."))
    {
        name += &format!(" ({profile})");
    }
    for Claimed { memory_mib, cores } in ids.iter().filter_map(|id| device.claims.get(id)) {
        let cores = (*cores > 0).then(|| format!("{cores}% cores"));
        let amounts =
            Vec::from_iter(memory_mib.map(|mib| format!("{mib} MiB")).into_iter().chain(cores));
        if !amounts.is_empty() {
            name += &format!(" ({})", amounts.join(", "));
        }
    }
    if ids.len() > 1 {
        name += &format!(" x{}", ids.len());
    }
    name + match ids.iter().find_map(|id| device.enforcers.get(id)) {
        Some(EnforcedBy::Driver) => ", enforced by the driver",
        Some(EnforcedBy::Library) => ", enforced by a library",
        Some(EnforcedBy::Nobody) => ", enforced by nobody",
        None => "",
    }
}

fn health(device: &DeviceStatus) -> HealthCell {
    let health = |style, word, reason| HealthCell { style, word, reason };
    if let Some(fault) = device.fault() {
        health(BAD, "unhealthy", Some(fault.to_string()))
    } else if device.cordoned {
        health(ODD, "cordoned", None)
    } else if let Some(why) = device.withheld() {
        health(ODD, "withheld", Some(why.to_string()))
    } else if device.retiring > 0 {
        health(ODD, "changing", Some("it waits for the pods of its earlier layout".to_owned()))
    } else if device.reserved {
        health(GOOD, "reserved", None)
    } else {
        health(GOOD, "healthy", None)
    }
}

fn model(device: &DeviceStatus, is_wide: bool) -> String {
    let DeviceStatus { model, uuid, memory_mib, .. } = device;
    let size = memory_mib.map(|mib| format!("{mib} MiB, ")).unwrap_or_default();
    if is_wide { format!("{model} ({size}{uuid})") } else { model.clone() }
}

fn held(Occupancy { device, shards, held, .. }: &Occupancy) -> String {
    if *shards == 0 || device.mode == ModeName::Scheduled {
        return "-".to_owned();
    }
    format!("{held}/{shards}")
}

fn memory(device: &DeviceStatus) -> String {
    let part = |mib: Option<u64>| Some(mib? as f64 / device.memory_mib?.max(1) as f64);
    let used = device.usage.as_ref().and_then(|usage| usage.memory_used_bytes);
    share(part(used.map(|bytes| bytes >> 20)), part(device.memory_reserved_mib))
}

fn cores(device: &DeviceStatus) -> String {
    share(device.usage.as_ref().and_then(|usage| usage.utilization), device.cores_reserved)
}

/// Each part is from 0 to 1, and is a dash if it is unknown.
fn share(used: Option<f64>, reserved: Option<f64>) -> String {
    if used.or(reserved).is_none() {
        return "-".to_owned();
    }
    let of_bar = |part: Option<f64>| (part.unwrap_or(0.0) * 100.0).round() as u64;
    let bar = layered_bar(of_bar(used), of_bar(reserved), 100);
    format!("{bar} {}/{}", percent(used), percent(reserved))
}
