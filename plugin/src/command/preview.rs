//! What `serve` would offer on this node, worked out without writing anything.

use std::collections::BTreeSet;
use std::sync::Arc;

use shardgate_core::config::Config;
use shardgate_core::problem::Problem;

use super::args::NodeArgs;
use crate::model::{NodeFacts, Obstacle};
use crate::observe::Observed;
use crate::observe::discovery::{Health, Source};
use crate::observe::host::{HostFacts, HostReader, find_device_files};
use crate::plan::{History, PlannedDevice, plan};
use crate::store::StoredNode;

pub(super) struct Preview {
    pub(super) source: Source,
    pub(super) node: NodeFacts,
    pub(super) host: HostFacts,
    pub(super) devices: Vec<Arc<PlannedDevice>>,
    /// The first rule that cannot work on its device, with its line.
    pub(super) mistake: Option<(u64, Problem)>,
    pub(super) warnings: BTreeSet<Problem>,
}

impl Preview {
    /// `runtime` replaces the container runtime that a serving instance last saw on the Node.
    pub(super) async fn new(
        args: &NodeArgs,
        config: &Arc<Config>,
        runtime: Option<String>,
    ) -> anyhow::Result<Self> {
        let state = args.state();
        let file_system = args.host.host()?;
        let mut node = state.load::<StoredNode>().node.unwrap_or_default();
        node.runtime = runtime.or(node.runtime);
        let mut source = args.settled_source(config).await?;
        let mut found = find_device_files(&file_system, source.devices());
        // A serving instance may know of faults that no probe shows, such as an Xid.
        state.load::<Health>().judge_all(&mut found, &source.evidence(&file_system, config, &node));
        let mut reader = HostReader::new(file_system, args.cdi_dir.clone(), &state.slices());
        let host = reader.read(node.runtime.as_deref(), &[config]);
        let observed = Observed { node, host, ..Observed::idle(config.clone(), found) };

        // Where two rules clash, the serving instance's ledger decides which one is reported.
        let serving = History { ledger: state.load(), ..History::default() };
        let served = plan(&observed, &serving).plan;
        let mistake = served.devices.iter().find_map(|planned| match &planned.layout.offer {
            Err(Obstacle::Mistake(problem)) => Some((planned.layout.rule.line, problem.clone())),
            _ => None,
        });
        let fresh = plan(&observed, &History::default()).plan;
        let devices = fresh.devices.clone();
        let mut warnings = fresh.warnings(&observed.node);
        for (device, _) in &observed.devices {
            if serving.ledger.listing(device).is_draining() {
                let cause = format!("{device} still drains an earlier layout");
                warnings.insert(Problem::advice(cause, "wait until its pods have ended"));
            }
        }
        Ok(Self { source, node: observed.node, host: observed.host, devices, mistake, warnings })
    }
}
