//! Planning a node: one pure function from what is known to what is served.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use shardgate_core::config::Config;
use shardgate_core::node::InjectionReport;
use shardgate_core::text::FileError;

use super::device::PlannedDevice;
use super::inject::{Injector, RequiredFiles};
use super::ledger::{Conditions, ForeignHolds, Ledger, adopt_claimed_devices, adopt_held_ids};
use super::mistakes::mark_mistakes;
use super::offer::lay_out;
use super::shards::ShardPlanner;
use crate::model::{Assignment, Device, DeviceWithFiles, Layout, NamedSpecs, NodeFacts, Shard};
use crate::observe::host::HostFacts;

/// All that is known of the node at one moment.
#[derive(Clone, Copy)]
pub(crate) struct NodeState<'a> {
    /// The configuration in use.
    pub(crate) config: &'a Config,
    /// A newer configuration, which is used unless it would break a device.
    pub(crate) edit: Option<&'a Config>,
    pub(crate) node: &'a NodeFacts,
    pub(crate) host: &'a HostFacts,
    pub(crate) devices: &'a [DeviceWithFiles],
    /// These five are as in [`Conditions`].
    pub(crate) is_complete: bool,
    pub(crate) is_tainted: bool,
    pub(crate) assignments: Option<&'a [Assignment]>,
    pub(crate) claimed: &'a BTreeSet<String>,
    pub(crate) now: Duration,
    /// The healthy IDs that the kubelet last saw in each resource.
    pub(crate) registered: &'a BTreeMap<String, Vec<String>>,
    /// Whether a restarted kubelet may be admitting its pods again.
    pub(crate) is_readmitting: bool,
}

/// What each plan hands on to the next. It is stored, so that it outlasts a restart.
#[derive(Default)]
pub(crate) struct History {
    pub(crate) ledger: Ledger,
    pub(crate) foreign: ForeignHolds,
    pub(crate) specs: NamedSpecs,
}

pub(crate) struct Plan {
    pub(crate) devices: Vec<PlannedDevice>,
    pub(crate) history: History,
    /// What must exist on the host before the devices are served.
    pub(crate) files: RequiredFiles,
    pub(crate) injection: InjectionReport,
    /// Why the edit is not used.
    pub(crate) rejected_edit: Option<FileError>,
    /// The UIDs of the pods that must end before some device can take its layout.
    pub(crate) awaited_pods: BTreeSet<String>,
}

impl<'a> NodeState<'a> {
    /// A node on which discovery has finished and no pod holds anything.
    pub(crate) fn idle(
        config: &'a Config,
        node: &'a NodeFacts,
        host: &'a HostFacts,
        devices: &'a [DeviceWithFiles],
    ) -> Self {
        static NONE: BTreeMap<String, Vec<String>> = BTreeMap::new();
        static NO_CLAIMS: BTreeSet<String> = BTreeSet::new();
        let (assignments, now) = (Some(&[][..]), Duration::ZERO);
        Self {
            config,
            edit: None,
            node,
            host,
            devices,
            is_complete: true,
            is_tainted: false,
            assignments,
            claimed: &NO_CLAIMS,
            now,
            registered: &NONE,
            is_readmitting: false,
        }
    }
}

pub(crate) fn plan(state: &NodeState<'_>, mut history: History) -> Plan {
    let History { ledger, foreign, specs } = &mut history;
    let (config, mut layouts, rejected_edit) = choose_config(state, ledger);
    let NodeState { is_complete, is_tainted, assignments, claimed, now, .. } = *state;
    let settle_period = config.node.settle_period.0;
    let conditions =
        Conditions { is_complete, is_tainted, assignments, claimed, settle_period, now };
    let held = assignments.unwrap_or_default();
    adopt_held_ids(ledger, &layouts, held, state.registered);
    adopt_claimed_devices(ledger, &layouts, claimed);
    let awaited_pods = foreign.update(ledger, &layouts, &conditions);
    ledger.advance(&layouts, &conditions);

    let is_gone =
        |device: &&Device| is_complete && state.devices.iter().all(|it| it.0.key() != device.key());
    layouts.extend(ledger.devices().filter(is_gone).cloned().map(Layout::gone));
    let mut planner = ShardPlanner::new(state.host, &layouts, config.node.generate_cdi, specs);
    if state.is_readmitting {
        planner.readmitted.extend(held.iter().map(|it| (&*it.resource, &*it.id)));
    }
    let plan_device = |layout: Layout| {
        let first = layout.wanted().and_then(<[Shard]>::first);
        let policy = first.map_or(layout.rule.policy, |shard| shard.terms.policy);
        PlannedDevice {
            choice: planner.injector.choose(policy.allocation, layout.device.vendor),
            shards: planner.shards(&layout, ledger.listed(&layout.device)),
            foreign: foreign.of(&layout.device),
            unpublished: None,
            layout,
        }
    };
    let devices = Vec::from_iter(layouts.into_iter().map(plan_device));
    let (files, injection) = planner.finish(devices.iter().map(|it| &it.layout), ledger);
    Plan { devices, history, files, injection, rejected_edit, awaited_pods }
}

impl Plan {
    /// The first rule of the configuration in use that cannot work on its device.
    pub(crate) fn mistake(&self) -> Option<FileError> {
        self.devices.iter().find_map(|device| device.layout.mistake())
    }
}

/// Applies the edit, unless it would leave a working device with an invalid layout. In that case
/// it keeps the old configuration and also returns the reason.
fn choose_config<'a>(
    state: &NodeState<'a>,
    ledger: &Ledger,
) -> (&'a Config, Vec<Layout>, Option<FileError>) {
    let current = layouts(state, state.config, ledger);
    let Some(edit) = state.edit else { return (state.config, current, None) };
    let proposed = layouts(state, edit, ledger);
    let mut working = proposed.iter().zip(&current).filter(|(_, old)| old.mistake().is_none());
    match working.find_map(|(new, _)| new.mistake()) {
        Some(mistake) => (state.config, current, Some(mistake)),
        None => (edit, proposed, None),
    }
}

fn layouts(state: &NodeState<'_>, config: &Config, ledger: &Ledger) -> Vec<Layout> {
    let discrete = state.devices.iter().filter(|(device, _)| !device.integrated);
    let discrete = BTreeSet::from_iter(discrete.map(|(device, _)| device.vendor));
    let lay_out = |device: &DeviceWithFiles| {
        lay_out(config, &state.host.enforcers.files, state.node, &discrete, device.clone())
    };
    let mut layouts = Vec::from_iter(state.devices.iter().map(lay_out));
    let injector = Injector::new(state.host, &layouts, config.node.generate_cdi);
    mark_mistakes(config, &injector, ledger, &mut layouts);
    layouts
}
