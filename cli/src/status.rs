//! `status`: who holds which card.

use std::collections::{BTreeMap, BTreeSet};

use anstyle::Style;
use anyhow::ensure;
use serde::Serialize;
use shardgate_core::status::{Device, Holder, Plugin};

use crate::Verdict;
use crate::cluster::Target;
use crate::install::{Install, Replica};
use crate::output::{BAD, Format, GOOD, ODD, PLAIN, Page, some_of};

const BAR: usize = 10;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Show only this node
    node: Option<String>,

    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

#[derive(Serialize)]
struct Node {
    node: String,
    /// Why nothing is known of it.
    error: Option<String>,
    devices: Vec<Card>,
    unplaced: Vec<Holder>,
}

#[derive(Serialize)]
struct Card {
    #[serde(flatten)]
    device: Device,
    shards: usize,
    /// By the pods of every namespace.
    held: usize,
}

type Row = [(Style, String); 7];

pub(crate) async fn run(args: Args, target: &Target) -> anyhow::Result<Verdict> {
    let install = Install::require(&target.connect().await?, target).await?;
    let replicas = install.replicas("plugin", args.node.as_deref()).await?;
    let place = args.node.as_deref().unwrap_or("any node");
    ensure!(!replicas.is_empty(), "no plugin runs on {place}; `kubectl shardgate doctor` says why");
    let nodes =
        Vec::from_iter(replicas.into_iter().map(|it| node(it, target.namespace.as_deref())));
    args.output.print(&nodes, |nodes, page| describe(nodes, page))?;
    let is_sound = |it: &Node| it.error.is_none() && it.devices.iter().all(|it| it.device.healthy);
    Ok(Verdict::finding_if(!nodes.iter().all(is_sound)))
}

fn node(Replica { node, status, .. }: Replica<Plugin>, namespace: Option<&str>) -> Node {
    let error = status.as_ref().err().map(|silence| format!("the plugin {silence}"));
    let Plugin { devices, mut unplaced, .. } = status.unwrap_or_default();
    let is_shown = |holder: &Holder| namespace.is_none_or(|it| it == holder.namespace);
    let card = |mut device: Device| {
        let held = BTreeSet::from_iter(device.holders.iter().flat_map(|it| &it.ids)).len();
        device.holders.retain(is_shown);
        Card { shards: device.shards(), held, device }
    };
    unplaced.retain(is_shown);
    Node { node, error, devices: devices.into_iter().map(card).collect(), unplaced }
}

fn describe(nodes: &[Node], page: &mut Page) {
    let plain = |cells: [&str; 7]| cells.map(|text| (PLAIN, text.to_owned()));
    let mut rows = vec![plain(["NODE", "DEVICE", "MODEL", "MODE", "HEALTH", "IN USE", "PODS"])];
    let mut notes = Vec::new();
    for Node { node, error, devices, unplaced } in nodes {
        notes.extend(error.as_ref().map(|error| (BAD, format!("{node}: {error}"))));
        for card in devices {
            let Device { vendor, index, model, mode, holders, .. } = &card.device;
            let (name, (style, health, reason)) =
                (format!("{vendor} {index}"), health(&card.device));
            let mut row = plain([node, &name, model, mode, "", &bar(card), ""]);
            row[4] = (style, health.to_owned());
            rows.extend(with_holders(row, holders));
            notes.extend(reason.map(|it| (style, format!("{node}, {name}: {it}"))));
        }
        if !unplaced.is_empty() {
            rows.extend(with_holders(plain([node, "any", "", "scheduled", "", "", ""]), unplaced));
        }
    }
    notes.extend(injections(nodes).into_iter().map(|line| (PLAIN, line)));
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

/// One line for each way in which devices are injected, with the nodes that use it.
fn injections(nodes: &[Node]) -> Vec<String> {
    let mut users: BTreeMap<String, BTreeSet<&str>> = BTreeMap::new();
    for Node { node, devices, .. } in nodes {
        for injection in devices.iter().filter_map(|card| card.device.injection()) {
            users.entry(injection).or_default().insert(node);
        }
    }
    let line = |(injection, nodes): (String, BTreeSet<&str>)| {
        format!("{}: {injection}", some_of(&Vec::from_iter(nodes)))
    };
    users.into_iter().map(line).collect()
}

/// One pod to a row.
fn with_holders(first: Row, holders: &[Holder]) -> Vec<Row> {
    let mut names = Vec::from_iter(holders.iter().map(name));
    names.sort();
    let mut rows = vec![first];
    rows.resize_with(names.len().max(1), Row::default);
    rows.iter_mut().zip(names).for_each(|(row, name)| row[6].1 = name);
    rows
}

fn name(Holder { uid, namespace, pod, resource, ids }: &Holder) -> String {
    let mut name = if pod.is_empty() { format!("uid {uid}") } else { format!("{namespace}/{pod}") };
    if let Some((_, cut)) =
        [".sliced.", ".partitioned."].iter().find_map(|it| resource.split_once(it))
    {
        name += &format!(" ({cut})");
    }
    if ids.len() > 1 { format!("{name} x{}", ids.len()) } else { name }
}

/// A word, and the reason for it.
fn health(device: &Device) -> (Style, &'static str, Option<String>) {
    let retiring = || format!("{} IDs of an earlier layout wait for their pods", device.retiring);
    match device {
        Device { fault: Some(fault), .. } => (BAD, "unhealthy", Some(fault.clone())),
        Device { cordoned: true, .. } => (ODD, "cordoned", None),
        Device { withheld: Some(why), .. } => (ODD, "withheld", Some(why.clone())),
        Device { retiring: 1.., .. } => (ODD, "changing", Some(retiring())),
        Device { .. } => (GOOD, "healthy", None),
    }
}

/// It is empty only when no ID is held, and full only when all are.
fn bar(Card { device, shards, held }: &Card) -> String {
    if *shards == 0 || device.mode == "scheduled" {
        return "-".to_owned();
    }
    let filled = (held * BAR / shards).clamp((*held).min(1), BAR);
    format!("{}{} {held}/{shards}", "█".repeat(filled), "░".repeat(BAR - filled))
}
