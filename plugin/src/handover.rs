//! How a device reaches a container: by a variable, by CDI, or as bare device nodes.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_core::config::{Allocation, Handover, Mode};
use shardgate_core::vendor::Vendor;

use crate::cdi::{self, Foreign};
use crate::edits::{Edits, Lack};
use crate::layout::{Cut, Layout};
use crate::node::NodeFacts;

/// What the kubelet is told about one device, or about all that a container holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Delivery {
    /// The variable that the vendor's runtime reads, and the devices in it.
    pub(crate) visible: Option<(&'static str, String)>,
    pub(crate) cdi_devices: BTreeSet<String>,
    pub(crate) edits: Edits,
}

/// A decided handover.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Choice {
    pub(crate) route: Route,
    pub(crate) why: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Route {
    Env,
    VendorSpec,
    OwnSpec,
    Opaque,
    /// Opaque, with the edits of the vendor's spec.
    Borrowed,
}

impl Delivery {
    pub(crate) fn merge(&mut self, other: &Self) {
        match (&mut self.visible, &other.visible) {
            (Some((_, list)), Some((_, more))) => list.extend([",", more]),
            (mine @ None, theirs) => mine.clone_from(theirs),
            (Some(_), None) => {}
        }
        self.cdi_devices.extend(other.cdi_devices.iter().cloned());
        self.edits.merge(&other.edits);
    }
}

/// Decides once for each vendor, so that one container never mixes two ways.
pub(crate) struct Router<'a> {
    foreign: &'a Foreign,
    runtime: Option<&'a str>,
    /// For each vendor whose own spec names all that is offered, that spec's file.
    covered: BTreeMap<Vendor, Option<String>>,
}

impl<'a> Router<'a> {
    pub(crate) fn new(foreign: &'a Foreign, node: &'a NodeFacts, layouts: &[Layout]) -> Self {
        let mut covered = BTreeMap::new();
        for Layout { device, rule, .. } in layouts.iter().filter(|it| it.rule.mode != Mode::Hidden)
        {
            // NVIDIA's spec has the instances of a MIG card, and not the card.
            let instances =
                device.mig.as_ref().filter(|_| matches!(rule.mode, Mode::Partitioned { .. }));
            let parts =
                instances.map_or(vec![None], |all| all.iter().map(|it| Some(&*it.uuid)).collect());
            for instance in
                parts.into_iter().filter(|_| device.mig.is_none() || instances.is_some())
            {
                let file =
                    foreign.name_of(device, instance).map(|(_, it)| it.file.display().to_string());
                let all = covered.entry(device.vendor).or_insert(file.clone());
                *all = all.take().filter(|_| file.is_some());
            }
        }
        Self { foreign, runtime: node.runtime.as_deref(), covered }
    }

    pub(crate) fn choose(&self, allocation: Allocation, vendor: Vendor) -> Choice {
        let (kind, fallback) = (vendor.profile().base, Route::from(vendor.profile().fallback));
        let file = self.covered.get(&vendor).and_then(Option::as_ref);
        let (route, why) = match (allocation.explicit(), file, self.runtime) {
            (Some(Handover::Cdi), Some(file), _) => {
                (Route::VendorSpec, format!("configured, and {file} names the devices"))
            }
            (Some(Handover::Cdi), None, _) => (
                Route::OwnSpec,
                format!("configured, and no spec of kind {kind} names the devices"),
            ),
            (Some(Handover::Opaque), Some(file), _) if vendor.profile().needs_toolkit => {
                (Route::Borrowed, format!("configured, with the nodes and mounts of {file}"))
            }
            (Some(other), ..) => (other.into(), "configured".to_owned()),
            (None, None, _) => (fallback, format!("no CDI spec of kind {kind} names the devices")),
            (None, Some(_), Some(runtime)) if ignores_cdi(runtime) => (
                fallback,
                format!("{runtime} ignores CDI by default; if it is on, set `allocation: cdi`"),
            ),
            (None, Some(file), Some(_)) => (Route::VendorSpec, format!("{file} names the devices")),
            (None, Some(file), None) => {
                (Route::VendorSpec, format!("{file} names the devices, and the runtime is unknown"))
            }
        };
        Choice { route, why }
    }

    /// Hands over a device, or the MIG instance that `cut` is.
    pub(crate) fn deliver(
        &self,
        route: Route,
        layout: &Layout,
        cut: &Cut,
    ) -> Result<Delivery, Lack> {
        let Layout { device, kit, .. } = layout;
        let instance = if let Cut::Mig(uuid) = cut { Some(uuid.as_str()) } else { None };
        let edits = || kit.as_ref().map_err(Lack::clone)?.merged(instance);
        let mut delivery = Delivery::default();
        match (route, self.foreign.name_of(device, instance)) {
            (Route::Env, _) => {
                let name = instance.map_or_else(|| device.runtime_name(), str::to_owned);
                delivery.visible = Some((device.vendor.profile().runtime_env, name));
            }
            (Route::VendorSpec, Some((name, _))) => delivery.cdi_devices = [name.clone()].into(),
            (Route::Borrowed, Some((_, spec))) => delivery.edits = spec.edits.clone(),
            (Route::VendorSpec | Route::Borrowed, None) => {
                return Err(Lack::Node("CDI spec for it".into()));
            }
            (Route::OwnSpec, _) => {
                let name = instance.map_or_else(|| device.name(), cdi::instance_name);
                delivery.cdi_devices =
                    edits().map(|_| [cdi::qualified(device.vendor, &name)].into())?;
            }
            (Route::Opaque, _) => delivery.edits = edits()?,
        }
        Ok(delivery)
    }
}

impl Route {
    pub(crate) fn handover(self) -> Handover {
        match self {
            Self::Env => Handover::Env,
            Self::VendorSpec | Self::OwnSpec => Handover::Cdi,
            Self::Opaque | Self::Borrowed => Handover::Opaque,
        }
    }
}

impl From<Handover> for Route {
    fn from(handover: Handover) -> Self {
        match handover {
            Handover::Env => Self::Env,
            Handover::Cdi => Self::OwnSpec,
            Handover::Opaque => Self::Opaque,
        }
    }
}

/// `runtime` is a Node's `containerRuntimeVersion`, such as `containerd://1.7.24`.
fn ignores_cdi(runtime: &str) -> bool {
    let version = runtime.strip_prefix("containerd://").map(|it| it.trim_start_matches('v'));
    version.is_some_and(|version| version.starts_with("1.") || version.starts_with("0."))
}
