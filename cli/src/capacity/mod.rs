//! `capacity` shows how much room is left. It asks only the API server, and no plugin.

mod fit;

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use serde::Serialize;
use shardgate_core::text::{Interned, count, some_of};
use shardgate_k8s::watch::namespaced_key;
use shardgate_planner::fit::{Candidate, Fit};
use shardgate_planner::{Capacity, Pool, Snapshot};

use crate::cluster::{ClusterTarget, Selection, list};
use crate::exit::Exit;
use crate::output::{OutputFormat, PLAIN, Page, bar, plain};
use crate::snapshot::{self, UNSCHEDULED_PODS};
use crate::{own, scheduling};

#[derive(Debug, clap::Args)]
pub(crate) struct CapacityArgs {
    /// Say how many such pods would fit now: limits like nvidia.com/gpumem=8000,cpu=4, or a manifest
    #[arg(long, value_name = "REQUEST")]
    fit: Option<String>,

    #[command(flatten)]
    selection: Selection,

    /// wide shows each node
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: OutputFormat,
}

#[derive(Serialize)]
struct CapacityReport {
    pools: Vec<PoolRow>,
    waiting: Vec<WaitingGroup>,
}

#[derive(Serialize)]
struct PoolRow {
    model: String,
    resource: String,
    #[serde(flatten)]
    room: Room,
    /// How many waiting pods could use it.
    waiting: usize,
    nodes: BTreeMap<String, Room>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Room {
    total: u64,
    out_of_service: u64,
    free: u64,
    memory_mib: Option<u64>,
    free_memory_mib: Option<u64>,
    largest_gap_mib: Option<u64>,
    largest_gap_node: Option<String>,
}

/// The pods that wait with one request.
#[derive(Serialize)]
struct WaitingGroup {
    request: String,
    pods: BTreeSet<String>,
}

pub(crate) async fn run(args: CapacityArgs, target: &ClusterTarget) -> anyhow::Result<Exit> {
    match &args.fit {
        Some(request) => fit::run(request, &args.selection, args.output, target).await,
        None => {
            own::if_forbidden(show(&args, target).await, &args.selection, args.output, target).await
        }
    }
}

async fn show(args: &CapacityArgs, target: &ClusterTarget) -> anyhow::Result<Exit> {
    let client = target.connect().await?;
    let nodes = snapshot::nodes(&client, args.selection.params());
    let unscheduled = list(target.scoped(&client), ListParams::default().fields(UNSCHEDULED_PODS));
    let (nodes, claims, waiting) = tokio::try_join!(nodes, snapshot::claims(&client), unscheduled)?;
    let mut snapshot = Snapshot { nodes: snapshot::of_nodes(nodes), claims, ..Snapshot::default() };
    // Only the pods tell how many shards of other modes are taken, and they are the longest list.
    if snapshot.nodes.iter().any(|(_, node)| node.other_shards().next().is_some()) {
        let Snapshot { pods, reservations, .. } = snapshot::of_pods(&client).await?;
        snapshot = Snapshot { pods, reservations, ..snapshot };
    }
    let report = CapacityReport::new(&snapshot, &waiting);
    let is_wide = args.output == OutputFormat::Wide;
    args.output.print(&report, |report, page| report.describe(is_wide, page))?;
    Ok(Exit::Fine)
}

impl CapacityReport {
    fn new(snapshot: &Snapshot, unscheduled: &[Pod]) -> Self {
        let mut by_request = BTreeMap::<String, Vec<(Candidate, String)>>::new();
        for pod in unscheduled.iter().filter(|pod| scheduling::asks_for_devices(pod)) {
            let candidate = crate::admitted::candidate(pod.clone());
            by_request
                .entry(candidate.to_string())
                .or_default()
                .push((candidate, namespaced_key(pod)));
        }
        let fit = Fit::new(snapshot);
        let row = |(pool, nodes): (Pool, Vec<(Interned, Capacity)>)| {
            let mut sum = Capacity::default();
            nodes.iter().for_each(|(_, capacity)| sum.add(capacity));
            let candidates = by_request.values().flatten();
            PoolRow {
                waiting: candidates.filter(|(it, _)| fit.could_use(it, &pool, &nodes[0].0)).count(),
                room: sum.into(),
                nodes: nodes.into_iter().map(|(node, it)| (node.to_string(), it.into())).collect(),
                model: pool.model,
                resource: pool.resource,
            }
        };
        let pools = fit.capacity().into_iter().map(row).collect();
        let group = |(request, pods): (String, Vec<(Candidate, String)>)| WaitingGroup {
            request,
            pods: pods.into_iter().map(|(_, name)| name).collect(),
        };
        Self { pools, waiting: by_request.into_iter().map(group).collect() }
    }

    fn describe(&self, is_wide: bool, page: &mut Page) {
        let header = [
            "MODEL",
            "RESOURCE",
            "FREE",
            "FREE MEMORY",
            "LARGEST GAP",
            "OUT OF SERVICE",
            "WAITING",
        ];
        let mut rows = vec![plain(header)];
        for PoolRow { model, resource, room, waiting, nodes } in &self.pools {
            let model = if model.is_empty() { "unknown" } else { model };
            rows.push(room.row(model, resource, &waiting.to_string()));
            if is_wide {
                rows.extend(
                    nodes.iter().map(|(node, room)| room.row(&format!("  {node}"), "", "")),
                );
            }
        }
        if self.pools.is_empty() {
            page.line([(PLAIN, "No such node offers an accelerator.")]);
        } else {
            page.table(&rows);
        }
        if !self.waiting.is_empty() {
            page.line([]);
            page.line([(PLAIN, "These pods wait, and `kubectl shardgate explain -A` says why:")]);
        }
        for WaitingGroup { request, pods } in &self.waiting {
            let line = format!("  {} for {request}: {}", count(pods.len(), "pod"), some_of(pods));
            page.line([(PLAIN, &*line)]);
        }
    }
}

impl Room {
    fn row(&self, model: &str, resource: &str, waiting: &str) -> [(anstyle::Style, String); 7] {
        let memory = match (self.free_memory_mib, self.memory_mib) {
            (Some(free), Some(all)) => format!("{} {free} of {all} MiB", bar(free, all)),
            _ => "-".to_owned(),
        };
        let gap = match (self.largest_gap_mib, &self.largest_gap_node) {
            (Some(mib), Some(node)) => format!("{mib} MiB on {node}"),
            _ => "-".to_owned(),
        };
        let free = format!("{} of {}", self.free, self.total);
        plain([model, resource, &free, &memory, &gap, &self.out_of_service.to_string(), waiting])
    }
}

impl From<Capacity> for Room {
    fn from(capacity: Capacity) -> Self {
        let Capacity { total, out_of_service, free, memory_mib, free_memory_mib, largest_gap } =
            capacity;
        let (largest_gap_mib, node) = largest_gap.unzip();
        let largest_gap_node = node.map(|name| name.to_string());
        Self {
            total,
            out_of_service,
            free,
            memory_mib,
            free_memory_mib,
            largest_gap_mib,
            largest_gap_node,
        }
    }
}
