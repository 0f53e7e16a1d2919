//! The variables, device nodes and mounts that a container needs in order to use a device.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::{Number, Vendor};

use super::device::Device;

/// Changes to a container. The keys are what the container sees, so nothing can appear twice.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Edits {
    pub(crate) env: BTreeMap<String, String>,
    /// Container path to host path.
    pub(crate) nodes: BTreeMap<String, String>,
    pub(crate) mounts: BTreeMap<String, Mount>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Mount {
    pub(crate) host_path: String,
    pub(crate) read_only: bool,
}

/// The edits for one device.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DeviceFiles {
    /// The same for every device of its model.
    pub(crate) common: Edits,
    pub(crate) own: Edits,
    /// What replaces `own` for each MIG instance whose capability nodes exist.
    pub(crate) instances: BTreeMap<String, Edits>,
    /// Patterns for files that the model needs and the host lacks.
    pub(crate) unmatched: Vec<&'static str>,
}

/// Why a device has no [`DeviceFiles`].
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Missing {
    #[error("only {0}'s container runtime knows its device nodes")]
    Knowledge(Vendor),
    #[error("its `{}` is unknown, which names {prefix}<N>", inventory_field(*.number))]
    Number { number: Number, prefix: &'static str },
    /// Unlike the others, this can pass by itself, because drivers make their nodes late.
    #[error("the host has no {0}")]
    Node(String),
}

/// A file that containers need, and that could not be written.
pub(crate) struct WriteFailure {
    /// The names in the spec, if it was one. Otherwise it was a file that slices mount.
    pub(crate) cdi_devices: Option<BTreeSet<String>>,
    pub(crate) problem: Problem,
}

pub(crate) type DeviceWithFiles = (Device, Result<DeviceFiles, Missing>);

impl Edits {
    pub(crate) fn merge(&mut self, other: &Self) {
        self.env.extend(other.env.clone());
        self.nodes.extend(other.nodes.clone());
        self.mounts.extend(other.mounts.clone());
    }
}

impl Mount {
    pub(crate) fn read_only(host_path: impl Into<String>) -> Self {
        Self { host_path: host_path.into(), read_only: true }
    }
}

impl DeviceFiles {
    /// The edits for the whole device, or for one of its MIG instances.
    pub(crate) fn merged(&self, instance: Option<&str>) -> Result<Edits, Missing> {
        let missing = |uuid| Missing::Node(format!("/dev/nvidia-caps nodes for {uuid}"));
        let own = instance
            .map_or(Ok(&self.own), |uuid| self.instances.get(uuid).ok_or_else(|| missing(uuid)))?;
        let mut edits = self.common.clone();
        edits.merge(own);
        Ok(edits)
    }

    /// Warnings about what a container will lack if it gets only these files.
    pub(crate) fn advice(&self, vendor: Vendor) -> Vec<Problem> {
        let mut advice = Vec::new();
        for pattern in &self.unmatched {
            let cause = format!("nothing on the host matches {pattern}");
            advice.push(Problem::advice(cause, "install it, if containers need it"));
        }
        if vendor.profile().needs_toolkit && self.common.mounts.is_empty() {
            advice.push(Problem::advice(
                "containers get device nodes only, so their image must bring the driver's libraries",
                "`nvidia-ctk cdi generate` writes a spec that has them",
            ));
        }
        advice
    }
}

impl From<Missing> for Problem {
    fn from(missing: Missing) -> Self {
        let remedy = match missing {
            Missing::Knowledge(_) => "use `allocation: env`",
            Missing::Number { .. } => "add it to the inventory, or use `allocation: env`",
            Missing::Node(_) => Code::NodeMissing.usual_remedy(),
        };
        Self::new(Code::NodeMissing, missing.to_string(), remedy)
    }
}

/// The field in which an inventory gives this number.
fn inventory_field(number: Number) -> &'static str {
    match number {
        Number::Index => "index",
        Number::Minor => "appendix.minor_number",
        Number::DrmCard => "appendix.card_id",
        Number::DrmRender => "appendix.renderd_id",
    }
}
