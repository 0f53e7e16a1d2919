//! How a device reaches a container: by a variable, by CDI, or as bare device nodes.

use std::collections::BTreeSet;

use shardgate_core::config::{Allocation, Handover};
use shardgate_core::vendor::Vendor;

use crate::cdi::{self, Foreign};
use crate::device::Device;
use crate::edits::{Edits, Kit, Lack};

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

/// Decides for all offered `devices` of a vendor, so that one container never mixes two ways.
pub(crate) fn choose(
    allocation: Allocation,
    vendor: Vendor,
    devices: &[&Device],
    foreign: &Foreign,
    runtime: Option<&str>,
) -> Choice {
    let kind = vendor.profile().base;
    let names: Option<Vec<_>> = devices.iter().map(|device| foreign.name_of(device)).collect();
    let file = names.and_then(|names| Some(names.first()?.1.file.display().to_string()));
    let fallback = Route::from(vendor.profile().fallback);
    let (route, why) = match (allocation.explicit(), file, runtime) {
        (Some(Handover::Cdi), Some(file), _) => {
            (Route::VendorSpec, format!("configured, and {file} names the devices"))
        }
        (Some(Handover::Cdi), None, _) => {
            (Route::OwnSpec, format!("configured, and no spec of kind {kind} names the devices"))
        }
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

impl Route {
    pub(crate) fn deliver(
        self,
        device: &Device,
        kit: &Result<Kit, Lack>,
        foreign: &Foreign,
    ) -> Result<Delivery, Lack> {
        let profile = device.vendor.profile();
        let kit = kit.as_ref().map_err(Lack::clone);
        let mut delivery = Delivery::default();
        match (self, foreign.name_of(device)) {
            (Self::Env, _) => {
                delivery.visible = Some((profile.runtime_env, device.runtime_name()));
            }
            (Self::VendorSpec, Some((name, _))) => delivery.cdi_devices = [name.to_owned()].into(),
            (Self::VendorSpec | Self::OwnSpec, _) => {
                delivery.cdi_devices = kit.map(|_| [cdi::qualified_name(device)].into())?;
            }
            (Self::Borrowed, Some((_, spec))) => delivery.edits = spec.edits.clone(),
            (Self::Opaque | Self::Borrowed, _) => delivery.edits = kit?.merged(),
        }
        Ok(delivery)
    }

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
