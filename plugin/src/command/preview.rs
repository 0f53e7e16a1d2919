//! What `serve` would offer on this node, worked out without writing anything.

use shardgate_core::config::Config;
use shardgate_core::problem::{Code, Problem};

use super::args::NodeArgs;
use crate::model::{NodeFacts, Obstacle, Stage};
use crate::observe::discovery::{Health, Source};
use crate::observe::host::{HostFacts, find_device_files};
use crate::plan::ledger::Ledger;
use crate::plan::{History, NodeState, PlannedDevice, plan};
use crate::store::Memory;

pub(super) struct Preview {
    pub(super) source: Source,
    pub(super) node: NodeFacts,
    pub(super) host: HostFacts,
    pub(super) devices: Vec<PlannedDevice>,
    /// The first rule that cannot work on its device, with its line.
    pub(super) mistake: Option<(u64, Problem)>,
    pub(super) warnings: Vec<Problem>,
}

impl Preview {
    /// `runtime` replaces the container runtime that a serving instance last saw on the Node.
    pub(super) async fn new(
        args: &NodeArgs,
        config: &Config,
        runtime: Option<String>,
    ) -> anyhow::Result<Self> {
        let (state, file_system) = (args.state(), args.host.host()?);
        let mut node = state.load::<Memory>().node.unwrap_or_default();
        node.runtime = runtime.or(node.runtime);
        let mut source = args.settled_source(config).await?;
        let mut found = find_device_files(&file_system, source.devices());
        // A serving instance may know of faults that no probe shows, such as an Xid.
        state.load::<Health>().judge_all(&mut found, &source.evidence(&file_system, config, &node));
        let host = args.observer()?.observe(node.runtime.as_deref(), &[config]);
        let node_state = NodeState::idle(config, &node, &host, &found);

        // Where two rules clash, the serving instance's ledger decides which one is reported.
        let serving: Ledger = state.load();
        let served = plan(&node_state, History { ledger: serving.clone(), ..History::default() });
        let mistake = served.devices.into_iter().find_map(|planned| match planned.layout.shards {
            Err(Obstacle::Mistake(problem)) => Some((planned.layout.rule.line, problem)),
            _ => None,
        });
        let devices = plan(&node_state, History::default()).devices;
        let mut warnings = Vec::from_iter(devices.iter().flat_map(PlannedDevice::warnings));
        for (device, _) in &found {
            if serving.listed(device).iter().any(|it| it.stage != Stage::Active) {
                let cause = format!("{device} still lists IDs of an earlier layout");
                warnings.push(Problem::new(
                    Code::Advice,
                    cause,
                    "wait until their pods have ended",
                ));
            }
        }
        warnings.sort();
        warnings.dedup();
        Ok(Self { source, node, host, devices, mistake, warnings })
    }
}
