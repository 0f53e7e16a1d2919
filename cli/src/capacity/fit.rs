//! `capacity --fit`: how many pods like one would fit now, and where.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context as _, bail, ensure};
use serde::Serialize;
use serde_json::{Map, Value, json};
use shardgate_core::problem::Problem;
use shardgate_core::quantity;
use shardgate_core::text::{count, quoted};
use shardgate_planner::Snapshot;
use shardgate_planner::fit::{Candidate, Fit, Headroom, Verdict};

use crate::cluster::{ClusterTarget, Selection, is_forbidden};
use crate::exit::Exit;
use crate::explain::{self, Object, Setting};
use crate::output::{BAD, BOLD, GOOD, ODD, OutputFormat, PLAIN, Page, plain};
use crate::{admitted, scheduling, snapshot};

/// The text form lists only this many nodes, unless it is wide.
const MAX_NODES: usize = 10;
const FOR_TENANTS: &str = "--fit reads the whole cluster (`kubectl apply --dry-run=server` of a pod \
    warns if it would fit no node)";

#[derive(Default, Serialize)]
struct FitReport {
    /// What the pod asks of devices once it is admitted.
    request: String,
    count: usize,
    nodes: BTreeMap<String, usize>,
    /// Why none would fit.
    cause: Option<String>,
    remedy: Option<String>,
    /// What only the scheduler can judge, so that it may take fewer.
    doubt: Option<&'static str>,
}

pub(super) async fn run(
    request: &str,
    selection: &Selection,
    format: OutputFormat,
    target: &ClusterTarget,
) -> anyhow::Result<Exit> {
    let objects = if request.contains('=') && !Path::new(request).exists() {
        vec![Object::of_pod(pod_with(request)?)?]
    } else {
        let form = "--fit takes limits like nvidia.com/gpu=1, or a file";
        explain::read(Path::new(request)).context(form)?
    };
    let client = target.connect().await?;
    let of_nodes = async {
        let nodes = snapshot::nodes(&client, selection.params()).await?;
        let setting = Setting::of_nodes(client.clone(), &nodes, None, target).await?;
        Ok((setting, snapshot::of_nodes(nodes)))
    };
    let ((setting, nodes), rest) =
        match tokio::try_join!(of_nodes, snapshot::without_nodes(&client)) {
            Err(error) if is_forbidden(&error) => return Err(error.context(FOR_TENANTS)),
            other => other?,
        };
    let snapshot = Snapshot { nodes, ..rest };
    let report = match setting.admit_only_pod(&objects).await? {
        Ok(pod) if !scheduling::asks_for_devices(&pod) => {
            bail!("the pod asks for no accelerator; add one like nvidia.com/gpu=1")
        }
        Ok(pod) => FitReport::new(&snapshot, &admitted::candidate(pod))?,
        Err(denial) => FitReport {
            cause: Some(format!("it would be refused: {}", denial.cause)),
            remedy: Some(denial.remedy),
            ..FitReport::default()
        },
    };
    format.print(&report, |report, page| report.describe(format == OutputFormat::Wide, page))?;
    Ok(Exit::finding_if(report.count == 0))
}

/// Reads limits in the form that `kubectl set resources` takes.
fn pod_with(limits: &str) -> anyhow::Result<Value> {
    let mut all = Map::new();
    for entry in limits.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        let parts = entry.split_once('=').map(|(name, amount)| (name.trim(), amount.trim()));
        let parts = parts.filter(|(_, amount)| quantity::parse(amount).is_some_and(|it| it >= 0.0));
        let (name, amount) = parts.with_context(|| {
            format!("{} is no limit; write it like nvidia.com/gpumem=8000", quoted(entry))
        })?;
        ensure!(
            all.insert(name.into(), amount.into()).is_none(),
            "{} is there twice",
            quoted(name)
        );
    }
    let container = json!({"name": "main", "resources": {"limits": all}});
    Ok(json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [container]}}))
}

impl FitReport {
    fn new(snapshot: &Snapshot, candidate: &Candidate) -> anyhow::Result<Self> {
        let request = candidate.to_string();
        let fit = Fit::new(snapshot);
        match fit.verdict(candidate) {
            Verdict::Fits(_) => {}
            Verdict::Misfit(misfit) => {
                let Problem { cause, remedy, .. } = misfit.problem;
                return Ok(Self {
                    request,
                    cause: Some(cause),
                    remedy: Some(remedy),
                    ..Self::default()
                });
            }
            Verdict::Unknown => bail!(
                "the pod names a PersistentVolumeClaim that is missing, or has too many constraints"
            ),
        }
        let Headroom { by_node, doubt } = fit.headroom(candidate);
        Ok(Self {
            request,
            count: by_node.iter().map(|(_, count)| count).sum(),
            nodes: by_node.into_iter().map(|(node, count)| (node.to_string(), count)).collect(),
            doubt: doubt.map(|doubt| doubt.describe().0),
            ..Self::default()
        })
    }

    fn describe(&self, is_wide: bool, page: &mut Page) {
        let (style, pods) = if self.count == 0 {
            (BAD, "No pod".to_owned())
        } else {
            (GOOD, count(self.count, "pod"))
        };
        let request = if self.request.is_empty() { "this request" } else { &self.request };
        page.line([(style, &*pods), (PLAIN, " with "), (BOLD, request), (PLAIN, " would fit now")]);
        if let (Some(cause), Some(remedy)) = (&self.cause, &self.remedy) {
            page.line([(BAD, "  because  "), (PLAIN, cause)]);
            return page.line([(PLAIN, "  ->       "), (PLAIN, remedy)]);
        }
        let mut nodes = Vec::from_iter(&self.nodes);
        nodes.sort_by_key(|(_, count)| Reverse(**count));
        let rest = if is_wide { Vec::new() } else { nodes.split_off(nodes.len().min(MAX_NODES)) };
        let rows = nodes.iter().map(|(node, count)| plain([node, &count.to_string()]));
        page.table(&Vec::from_iter([plain(["NODE", "PODS"])].into_iter().chain(rows)));
        if !rest.is_empty() {
            let line = format!("and {}, which -o wide shows", count(rest.len(), "more node"));
            page.line([(PLAIN, &*line)]);
        }
        if let Some(doubt) = self.doubt {
            page.line([(ODD, "Fewer may fit, since only the scheduler can judge "), (ODD, doubt)]);
        }
    }
}
