//! `top` shows what pods or devices really use, the busiest first.

use std::time::Duration;

use anyhow::ensure;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;
use serde::Serialize;
use shardgate_core::status::{ContainerUsage, DeviceStatus, PluginStatus};

use crate::cluster::{ClusterTarget, Selection, api_in};
use crate::device::qualified_name;
use crate::exit::Exit;
use crate::install::{Install, ServerPod};
use crate::output::{self, BAD, OutputFormat, PLAIN, Page, bar, percent, plain};

#[derive(Debug, clap::Args)]
pub(crate) struct TopArgs {
    #[arg(default_value = "pods")]
    subject: TopView,

    #[command(flatten)]
    selection: Selection,

    /// Show only the holders that have done nothing for this long, such as 1h
    #[arg(long, value_name = "DURATION")]
    idle: Option<humantime::Duration>,

    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: OutputFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum TopView {
    #[value(aliases = ["pod", "po"])]
    Pods,
    #[value(alias = "device")]
    Devices,
}

#[derive(Serialize)]
struct PodRow {
    node: String,
    device: String,
    #[serde(flatten)]
    usage: ContainerUsage,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct DeviceRow {
    node: String,
    device: String,
    model: String,
    memory_total_bytes: Option<u64>,
    /// The part of it that containers hold, from 0 to 1.
    fraction: Option<f64>,
    memory_used_bytes: Option<u64>,
    unattributed_bytes: Option<u64>,
    utilization: Option<f64>,
}

pub(crate) async fn run(args: TopArgs, target: &ClusterTarget) -> anyhow::Result<Exit> {
    ensure!(
        args.idle.is_none() || args.subject == TopView::Pods,
        "--idle lists pods; leave out `devices`"
    );
    let client = target.connect().await?;
    let install = Install::require(&client, target).await?;
    let nodes = match args.subject {
        TopView::Devices => args.selection.keys::<Node>(Api::all(client.clone())).await?,
        TopView::Pods => None,
    };
    let mut plugins = install.pods_among::<PluginStatus>("plugin", None, nodes.as_ref()).await?;
    // During a rollout, the older plugin serves the node.
    plugins.reverse();
    plugins.dedup_by(|a, b| a.node == b.node);
    let mut devices = Vec::new();
    let mut has_errors = false;
    for ServerPod { node, status, .. } in plugins {
        match status {
            Ok(status) => devices.extend(status.devices.into_iter().map(|it| (node.clone(), it))),
            Err(error) => {
                output::complain("warning", &format!("{node}: {}", error.cause));
                has_errors = true;
            }
        }
    }
    ensure!(
        !devices.is_empty(),
        "no plugin has reported a device; `kubectl shardgate doctor` says why"
    );
    let is_on = devices.iter().any(|(_, device)| device.usage.is_some());
    ensure!(is_on, "no plugin samples usage; set the chart's `plugin.usage: true`");
    if args.subject == TopView::Devices {
        args.output.print(&device_rows(devices), |rows, page| describe_devices(rows, page))?;
    } else {
        let namespace = target.own_or_all(&client);
        let mut rows = pod_rows(devices, namespace, args.idle.map(Into::into));
        if let Some(pods) = args.selection.keys::<Pod>(api_in(&client, namespace)).await? {
            rows.retain(|row| pods.contains(&format!("{}/{}", row.usage.namespace, row.usage.pod)));
        }
        args.output.print(&rows, |rows, page| describe_pods(rows, namespace, page))?;
    }
    Ok(Exit::finding_if(has_errors))
}

/// Idle holders come in the order of what they hold, and others in the order of what they use.
fn pod_rows(
    devices: Vec<(String, DeviceStatus)>,
    namespace: Option<&str>,
    idle: Option<Duration>,
) -> Vec<PodRow> {
    let mut rows = Vec::new();
    for (node, device) in devices {
        let name = qualified_name(&device);
        let row = |usage| PodRow { node: node.clone(), device: name.clone(), usage };
        rows.extend(device.usage.into_iter().flat_map(|usage| usage.containers).map(row));
    }
    rows.retain(|PodRow { usage, .. }| {
        let is_idle = |least: Duration| {
            !usage.ids.is_empty()
                && usage.idle_seconds.is_some_and(|it| it >= least.as_secs().max(1))
        };
        namespace.is_none_or(|it| it == usage.namespace) && idle.is_none_or(is_idle)
    });
    let weight = |PodRow { usage, .. }: &PodRow| {
        let share = if idle.is_some() { usage.fraction } else { usage.utilization };
        (permille(share), usage.memory_used_bytes)
    };
    rows.sort_by(|a, b| weight(b).cmp(&weight(a)).then_with(|| a.usage.pod.cmp(&b.usage.pod)));
    rows
}

fn device_rows(devices: Vec<(String, DeviceStatus)>) -> Vec<DeviceRow> {
    let row = |(node, device): (String, DeviceStatus)| {
        let usage = device.usage.clone().unwrap_or_default();
        let held =
            usage.containers.iter().filter_map(|it| it.fraction).fold(0.0, |sum, part| sum + part);
        DeviceRow {
            node,
            device: qualified_name(&device),
            memory_total_bytes: device.memory_mib.map(|mib| mib << 20),
            fraction: device.usage.is_some().then_some(held),
            memory_used_bytes: usage.memory_used_bytes,
            unattributed_bytes: usage.unattributed_bytes,
            utilization: usage.utilization,
            model: device.model,
        }
    };
    let mut rows = Vec::from_iter(devices.into_iter().map(row));
    let weight = |row: &DeviceRow| (permille(row.utilization), row.memory_used_bytes);
    rows.sort_by(|a, b| weight(b).cmp(&weight(a)).then_with(|| a.node.cmp(&b.node)));
    rows
}

fn describe_pods(rows: &[PodRow], namespace: Option<&str>, page: &mut Page) {
    if rows.is_empty() {
        let place =
            namespace.map_or(String::new(), |it| format!(" in the namespace {it}; -A shows all"));
        return page.line([(PLAIN, "No such pod has a device"), (PLAIN, &*place), (PLAIN, ".")]);
    }
    let mut table =
        vec![plain(["POD", "CONTAINER", "NODE", "DEVICE", "ASKED", "USED", "BUSY", "IDLE"])];
    for PodRow { node, device, usage } in rows {
        let pod = if namespace.is_some() {
            usage.pod.clone()
        } else {
            format!("{}/{}", usage.namespace, usage.pod)
        };
        let asked = usage
            .memory_limit_bytes
            .map_or_else(|| percent(usage.fraction), |bytes| mib(Some(bytes)));
        let idle = usage.idle_seconds.filter(|seconds| *seconds > 0).map(span).unwrap_or_default();
        let used = memory(usage.memory_used_bytes, usage.memory_limit_bytes);
        let busy = busy(usage.utilization);
        let mut row = plain([&pod, &usage.container, node, device, &asked, &used, &busy, &idle]);
        if usage.overrun == Some(true) {
            row[5] = (BAD, format!("{} overrun", row[5].1));
        }
        table.push(row);
    }
    page.table(&table);
}

fn describe_devices(rows: &[DeviceRow], page: &mut Page) {
    let mut table = vec![plain(["NODE", "DEVICE", "MODEL", "MEMORY", "ASKED", "USED", "BUSY"])];
    table.extend(rows.iter().map(|row| {
        let total = mib(row.memory_total_bytes);
        let used = memory(row.memory_used_bytes, row.memory_total_bytes);
        let (asked, busy) = (percent(row.fraction), busy(row.utilization));
        plain([&row.node, &row.device, &row.model, &total, &asked, &used, &busy])
    }));
    page.table(&table);
}

fn memory(used: Option<u64>, all: Option<u64>) -> String {
    used.zip(all)
        .map_or_else(|| mib(used), |(part, all)| format!("{} {}", bar(part, all), mib(used)))
}

fn busy(ratio: Option<f64>) -> String {
    permille(ratio)
        .map_or_else(|| percent(None), |part| format!("{} {}", bar(part, 1000), percent(ratio)))
}

/// A figure that is unknown is a dash.
fn mib(bytes: Option<u64>) -> String {
    bytes.map_or("-".to_owned(), |bytes| format!("{} MiB", bytes.div_ceil(1 << 20)))
}

fn permille(ratio: Option<f64>) -> Option<u64> {
    ratio.map(|ratio| (ratio * 1000.0) as u64)
}

fn span(seconds: u64) -> String {
    let rounded = if seconds < 60 { seconds } else { seconds - seconds % 60 };
    humantime::format_duration(Duration::from_secs(rounded)).to_string()
}
