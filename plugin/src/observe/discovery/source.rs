//! Where the devices come from: an inventory file, or the vendors' drivers. Each vendor has its
//! own supervisor, so a driver that fails does not keep the others from being served.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use shardgate_core::config::Config;
use shardgate_core::problem::Problem;
use shardgate_core::vendor::Vendor;
use shardgate_daemon::file::Reloading;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::sync::watch;

use super::health::Evidence;
use super::inventory;
use super::known_devices::{KnownDevices, Slots};
use super::sampler::Sampling;
use super::supervisor::{Supervisor, VendorReport};
use crate::model::{Device, NodeFacts};
use crate::observe::host::Host;
use crate::store::Stored;

const TICK: Duration = Duration::from_secs(1);

/// Detected devices are stored, so that one which is lost during a restart stays listed.
pub(crate) type StoredDevices = BTreeMap<Vendor, Slots>;

impl Stored for StoredDevices {
    const FILE: &str = "devices.json";
}

pub(crate) struct Source {
    input: Input,
    /// What the drivers have reported. It stays empty with an inventory.
    vendors: BTreeMap<Vendor, KnownDevices>,
}

enum Input {
    Inventory { file: Reloading<Vec<Device>>, devices: Vec<Device>, rejected: Option<String> },
    Drivers { reports: UnboundedReceiver<(Vendor, VendorReport)>, period: watch::Sender<Duration> },
}

impl Source {
    pub(crate) fn inventory(path: &Path) -> anyhow::Result<Self> {
        let (file, devices) = Reloading::open(path, inventory::parse)?;
        let input = Input::Inventory { file, devices, rejected: None };
        Ok(Self { input, vendors: BTreeMap::new() })
    }

    /// Starts a supervisor for each vendor.
    pub(crate) fn detect(
        host: &Host,
        config: &Config,
        mut stored: StoredDevices,
        sampling: Option<Sampling>,
    ) -> Self {
        let (sender, reports) = mpsc::unbounded_channel();
        let period = watch::Sender::new(probe_period(config));
        let mut vendors = BTreeMap::new();
        for vendor in Vendor::ALL.iter().copied() {
            let slots = stored.remove(&vendor).unwrap_or_default();
            vendors.insert(vendor, KnownDevices::remembering(slots));
            let supervisor = Supervisor {
                host: host.clone(),
                vendor,
                period: period.subscribe(),
                sampling: sampling.clone(),
                reports: sender.clone(),
            };
            std::thread::spawn(|| supervisor.run());
        }
        Self { input: Input::Drivers { reports, period }, vendors }
    }

    /// Makes the probes keep up with this configuration's quiet period.
    pub(crate) fn set_pace(&self, config: &Config) {
        if let Input::Drivers { period, .. } = &self.input {
            period.send_replace(probe_period(config));
        }
    }

    /// Resolves after one tick, or as soon as a driver reports a change.
    pub(crate) async fn tick(&mut self) {
        match &mut self.input {
            Input::Drivers { reports, .. } => {
                drop(tokio::time::timeout(TICK, next_change(reports, &mut self.vendors)).await);
            }
            Input::Inventory { file, devices, rejected } => {
                tokio::time::sleep(TICK).await;
                match file.poll() {
                    Some(Ok(edited)) => (*devices, *rejected) = (edited, None),
                    Some(Err(error)) => {
                        tracing::error!(%error, "keeping the last good inventory");
                        *rejected = Some(error);
                    }
                    None => {}
                }
            }
        }
    }

    /// A tick while another process serves the node. That one judges the Xids.
    pub(crate) async fn idle(&mut self) {
        self.vendors.values_mut().for_each(|known| known.xids.clear());
        self.tick().await;
    }

    pub(crate) fn devices(&self) -> Vec<Device> {
        let mut devices = match &self.input {
            Input::Inventory { devices, .. } => devices.clone(),
            Input::Drivers { .. } => {
                self.vendors.values().flat_map(|it| it.devices()).cloned().collect()
            }
        };
        devices.sort_by_key(|device| (device.vendor, device.index));
        devices
    }

    /// What health is judged by now. Each Xid is handed over once.
    pub(crate) fn evidence<'a>(
        &mut self,
        host: &Host,
        config: &'a Config,
        node: &'a NodeFacts,
    ) -> Evidence<'a> {
        let xids = self.vendors.values_mut().flat_map(|known| std::mem::take(&mut known.xids));
        Evidence {
            config,
            xids: xids.collect(),
            cleared: &node.cleared_faults,
            boot_id: host.boot_id(),
            now: Instant::now(),
            date: SystemTime::now(),
        }
    }

    pub(crate) fn driver_version(&self, vendor: Vendor) -> Option<String> {
        self.vendors.get(&vendor)?.driver_version.clone()
    }

    /// Whether the first search for devices is complete.
    pub(crate) fn is_settled(&self) -> bool {
        self.vendors.values().all(|known| known.settled)
    }

    pub(crate) fn problems(&self) -> Vec<Problem> {
        self.vendors.keys().flat_map(|vendor| self.problems_of(*vendor)).collect()
    }

    pub(crate) fn problems_of(&self, vendor: Vendor) -> impl Iterator<Item = Problem> {
        let problems = self.vendors.get(&vendor).into_iter().flat_map(|known| &known.problems);
        problems.map(move |problem| problem.clone().context(vendor))
    }

    /// A vendor of which another instance, by what it has stored, has a working device and we have
    /// none. An inventory lacks a vendor only on purpose.
    pub(crate) fn lacks_vendor_of(&self, stored: &StoredDevices) -> Option<Vendor> {
        let works = |device: &Device| device.fault.is_none();
        let ours = |vendor| self.vendors.get(vendor).is_none_or(|known| known.devices().any(works));
        let mut theirs = stored.iter().filter(|(_, slots)| slots.values().flatten().any(works));
        theirs.find(|(vendor, _)| !ours(*vendor)).map(|(vendor, _)| *vendor)
    }

    /// Why the latest edit of the inventory was rejected.
    pub(crate) fn rejected(&self) -> Option<String> {
        if let Input::Inventory { rejected, .. } = &self.input { rejected.clone() } else { None }
    }

    pub(crate) fn known(&self) -> StoredDevices {
        let vendors = self.vendors.iter().filter(|(_, known)| !known.slots.is_empty());
        vendors.map(|(vendor, known)| (*vendor, known.slots.clone())).collect()
    }
}

/// The pause between two probes of a device. Even a short quiet period should span several.
fn probe_period(config: &Config) -> Duration {
    (config.node.quiet_period.0 / 4).clamp(Duration::from_millis(200), Duration::from_secs(2))
}

/// Stops at the first report that changes anything, since the next one could hide a brief fault.
async fn next_change(
    reports: &mut UnboundedReceiver<(Vendor, VendorReport)>,
    vendors: &mut BTreeMap<Vendor, KnownDevices>,
) {
    let view = |known: &KnownDevices| {
        (Vec::from_iter(known.devices().cloned()), known.problems.clone(), known.settled)
    };
    while let Some((vendor, report)) = reports.recv().await {
        let known = vendors.entry(vendor).or_default();
        let before = view(known);
        known.update(report);
        if view(known) != before || !known.xids.is_empty() {
            return;
        }
    }
    std::future::pending().await
}
