//! Planning a node: one pure function from what is observed to what is served.

use std::collections::BTreeSet;
use std::sync::Arc;

use shardgate_core::config::{Config, OverrunPolicy};
use shardgate_core::node::{CORDON, InjectionReport};
use shardgate_core::problem::Problem;
use shardgate_core::reservation::DynamicDevice;
use shardgate_core::text::{FileError, quoted};

use super::device::PlannedDevice;
use super::dynamic;
use super::holdings::{Holding, contested, holdings};
use super::inject::{Injector, RequiredFiles};
use super::ledger::{
    Conditions, ForeignHolds, IdHolder, Ledger, adopt_claimed_devices, adopt_held_ids,
};
use super::mistakes::mark_mistakes;
use super::offer::{align_dynamic_shards, lay_out};
use super::planner::Planner;
use crate::model::{Device, Layout, NamedSpecs, NodeFacts};
use crate::observe::Observed;

/// What the node serves, and to whom. Every task that decides something reads the latest one.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Plan {
    pub(crate) devices: Vec<Arc<PlannedDevice>>,
    pub(crate) holdings: Vec<Holding>,
    /// The resources under which the kubelet has another plugin's IDs.
    pub(crate) contested: BTreeSet<String>,
    /// Whether discovery has looked for every vendor.
    pub(crate) is_complete: bool,
    pub(crate) overrun: OverrunPolicy,
}

/// What each plan hands on to the next. It is stored, so that it outlasts a restart.
#[derive(Clone, Default)]
pub(crate) struct History {
    pub(crate) ledger: Ledger,
    pub(crate) foreign: ForeignHolds,
    pub(crate) specs: NamedSpecs,
}

/// A plan, and what the reconciler needs in order to apply it.
pub(crate) struct Proposal {
    pub(crate) plan: Arc<Plan>,
    pub(crate) history: History,
    /// What must exist on the host before the devices are served.
    pub(crate) files: RequiredFiles,
    pub(crate) injection: InjectionReport,
    pub(crate) dynamic: Vec<DynamicDevice>,
    /// Why the edit is not used.
    pub(crate) rejected_edit: Option<FileError>,
    /// The UIDs of the pods that must end before some device can take its layout, or serve
    /// its claims.
    pub(crate) awaited_pods: BTreeSet<String>,
}

pub(crate) fn plan(observed: &Observed, earlier: &History) -> Proposal {
    let mut history = earlier.clone();
    let History { ledger, foreign, specs } = &mut history;
    let Chosen { config, mut layouts, rejected_edit } = choose_config(observed, ledger);
    let conditions = Conditions { observed, settle_period: config.node.settle_period.0 };
    if let Some(checkpoint) = &observed.checkpoint {
        adopt_held_ids(ledger, &layouts, &checkpoint.assignments, &checkpoint.registered);
    }
    adopt_claimed_devices(ledger, &layouts, &observed.dra);
    let mut awaited_pods = foreign.update(ledger, &layouts, &conditions);
    ledger.advance(&layouts, &conditions);
    if observed.is_complete {
        let present = BTreeSet::from_iter(layouts.iter().map(|layout| layout.device.key()));
        let gone = ledger.devices().filter(|device| !present.contains(&device.key()));
        layouts.extend(gone.cloned().map(Layout::gone));
    }

    let holdings = holdings(observed, ledger, foreign);
    let mut planner = Planner::new(observed, &layouts, config.node.generate_cdi, specs);
    let mut devices = Vec::new();
    let mut dynamic = Vec::new();
    for layout in layouts {
        let listing = ledger.listing(&layout.device);
        let hold = foreign.of(&layout.device);
        let resource = config.dynamic_resource(layout.device.vendor);
        let planned = planner.device(layout, listing, hold);
        dynamic.extend(dynamic::describe(&planned, listing, resource, &holdings, observed));
        if let IdHolder::Pod { uid, .. } = listing.id_holder(observed)
            && planned.is_reserved()
        {
            awaited_pods.insert(uid.to_owned());
        }
        devices.push(Arc::new(planned));
    }
    let (files, injection) = planner.finish(&devices);
    let plan = Arc::new(Plan {
        devices,
        holdings,
        contested: contested(observed, ledger),
        is_complete: observed.is_complete,
        overrun: config.node.overrun,
    });
    Proposal { plan, history, files, injection, dynamic, rejected_edit, awaited_pods }
}

impl Plan {
    /// The first rule of the configuration in use that cannot work on its device.
    pub(crate) fn mistake(&self) -> Option<FileError> {
        self.devices.iter().find_map(|device| device.layout.mistake())
    }

    pub(crate) fn holdings_of(&self, device: &Device) -> impl Iterator<Item = &Holding> {
        let key = Some(device.key());
        self.holdings.iter().filter(move |holding| holding.device == key)
    }

    /// What an administrator should know or put right.
    pub(crate) fn warnings(&self, node: &NodeFacts) -> BTreeSet<Problem> {
        let mut warnings = BTreeSet::from_iter(self.devices.iter().flat_map(|it| it.warnings()));
        for name in &node.cordon {
            if self.is_complete && !self.devices.iter().any(|it| it.layout.device.is_called(name)) {
                let cause = format!("{CORDON} names {}, which is no device here", quoted(name));
                warnings.insert(Problem::advice(cause, "remove it from the annotation"));
            }
        }
        warnings
    }
}

struct Chosen<'a> {
    config: &'a Config,
    layouts: Vec<Layout>,
    rejected_edit: Option<FileError>,
}

/// Takes the edit, unless it would leave a working device with an invalid layout.
fn choose_config<'a>(observed: &'a Observed, ledger: &Ledger) -> Chosen<'a> {
    let choose =
        |config| Chosen { config, layouts: layouts(observed, config, ledger), rejected_edit: None };
    let current = choose(&observed.config);
    let Some(edit) = &observed.edit else { return current };
    let edited = choose(edit);
    let pairs = edited.layouts.iter().zip(&current.layouts);
    let mut working = pairs.filter(|(_, old)| old.mistake().is_none());
    match working.find_map(|(new, _)| new.mistake()) {
        Some(mistake) => Chosen { rejected_edit: Some(mistake), ..current },
        None => edited,
    }
}

fn layouts(observed: &Observed, config: &Config, ledger: &Ledger) -> Vec<Layout> {
    let Observed { devices, host, node, .. } = observed;
    let discrete = devices.iter().filter(|(device, _)| !device.integrated);
    let discrete = BTreeSet::from_iter(discrete.map(|(device, _)| device.vendor));
    let lay_out = |found| lay_out(config, &host.enforcers.files, node, &discrete, found);
    let mut layouts = Vec::from_iter(devices.iter().map(lay_out));
    align_dynamic_shards(&mut layouts);
    let injector = Injector::new(host, &layouts, config.node.generate_cdi);
    mark_mistakes(config, &injector, ledger, &mut layouts);
    layouts
}
