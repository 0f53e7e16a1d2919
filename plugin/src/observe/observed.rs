//! All that a plan is made from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use shardgate_core::config::Config;
use shardgate_core::hold::{HoldAttributes, NodeHolds};
use shardgate_core::problem::Problem;
use shardgate_core::view::View;

use super::assignments::Checkpoint;
use super::cluster::LivePod;
use super::host::HostFacts;
use crate::model::{Assignment, Device, DeviceWithFiles, NodeFacts, PreparedClaims, WriteFailure};

/// The node at one moment.
#[derive(Default)]
pub(crate) struct Observed {
    /// The configuration in use.
    pub(crate) config: Arc<Config>,
    /// A newer configuration, which is used unless it would break a device.
    pub(crate) edit: Option<Arc<Config>>,
    /// The Node as the watch shows it. Absent while it is unknown.
    pub(crate) seen_node: Option<NodeFacts>,
    /// The Node as it was last seen, with any cordons that it has lost by being made again.
    pub(crate) node: NodeFacts,
    pub(crate) host: HostFacts,
    pub(crate) devices: Vec<DeviceWithFiles>,
    /// Whether discovery has looked for every vendor.
    pub(crate) is_complete: bool,
    /// Absent while it cannot be read. It leaves out the pods that are known to be dead.
    pub(crate) checkpoint: Option<Checkpoint>,
    /// By UID.
    pub(crate) pods: View<LivePod>,
    /// For how long each idle pod has been so, by UID.
    pub(crate) idle: BTreeMap<String, Duration>,
    /// Those that have not expired.
    pub(crate) holds: NodeHolds,
    pub(crate) dra: DraFacts,
    /// Whether the taint has taken effect.
    pub(crate) is_tainted: bool,
    /// Whether a restarted kubelet may be admitting its pods again.
    pub(crate) is_readmitting: bool,
    pub(crate) unwritten: Vec<WriteFailure>,
    /// The time since the plugin started.
    pub(crate) now: Duration,
}

/// The devices in the stored ResourceSlices, by name, each with the hold that it shows.
pub(crate) type PublishedDevices = BTreeMap<String, Option<HoldAttributes>>;

/// What the DRA driver knows.
#[derive(Default)]
pub(crate) struct DraFacts {
    pub(crate) claims: PreparedClaims,
    /// The keys of the devices that a claim has, or that a bound pod's claim waits for.
    pub(crate) claimed: BTreeSet<String>,
    /// Whether there are claims whose devices we have yet to find out.
    pub(crate) is_recovering: bool,
    /// Absent while the stored ResourceSlices are unknown.
    pub(crate) published: Option<PublishedDevices>,
    /// Why the scheduler cannot learn of any capacity.
    pub(crate) problem: Option<Problem>,
}

impl DraFacts {
    pub(crate) fn is_claimed(&self, device: &Device) -> bool {
        self.is_recovering || self.claimed.contains(&device.key())
    }

    pub(crate) fn is_published(&self, device: &Device) -> Option<bool> {
        self.published.as_ref().map(|names| names.contains_key(&device.published_name()))
    }

    /// Whether a claim has it, or the scheduler could still give it to one.
    pub(crate) fn is_in_use(&self, device: &Device) -> bool {
        self.is_claimed(device) || self.is_published(device) == Some(true)
    }
}

impl Observed {
    /// A node on which discovery has finished and no pod holds anything.
    pub(crate) fn idle(config: impl Into<Arc<Config>>, devices: Vec<DeviceWithFiles>) -> Self {
        let checkpoint = Some(Checkpoint::default());
        Self { config: config.into(), devices, is_complete: true, checkpoint, ..Self::default() }
    }

    pub(crate) fn hold_on(&self, device: &Device) -> Option<HoldAttributes> {
        self.holds.attributes_of(&device.published_name().into())
    }

    pub(crate) fn assignments(&self) -> &[Assignment] {
        self.checkpoint.as_ref().map_or(&[], |checkpoint| &checkpoint.assignments)
    }
}
