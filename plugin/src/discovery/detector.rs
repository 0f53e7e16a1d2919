//! Finds the node's devices, and keeps looking. Each vendor is on its own: whatever its driver
//! does, the others are served.

use std::collections::BTreeMap;
use std::time::Duration;

use shardgate_core::reason::Reason;
use shardgate_core::vendor::Vendor;
use tokio::sync::mpsc;

use super::known_devices::{KnownDevices, Slots};
use super::supervisor::{Report, Supervisor};
use crate::host::Host;
use crate::model::Device;
use crate::store::Stored;

/// What is kept across restarts, so that a card which is lost by then stays listed.
pub(crate) type StoredDevices = BTreeMap<Vendor, Slots>;

impl Stored for StoredDevices {
    const FILE: &str = "devices.json";
}

pub(crate) struct Detector {
    vendors: BTreeMap<Vendor, KnownDevices>,
    reports: mpsc::UnboundedReceiver<(Vendor, Report)>,
}

impl Detector {
    /// `period` is the pause between two probes of a device.
    pub(crate) fn start(host: &Host, period: Duration, mut stored: StoredDevices) -> Self {
        let (sender, reports) = mpsc::unbounded_channel();
        let mut vendors = BTreeMap::new();
        for vendor in Vendor::ALL.iter().copied() {
            vendors.insert(
                vendor,
                KnownDevices::remembering(stored.remove(&vendor).unwrap_or_default()),
            );
            let supervisor =
                Supervisor { host: host.clone(), vendor, period, reports: sender.clone() };
            std::thread::spawn(|| supervisor.run());
        }
        Self { vendors, reports }
    }

    /// Resolves when there is news. Reports are taken one by one, so that no Xid goes unseen.
    pub(crate) async fn changed(&mut self) {
        while let Some((vendor, report)) = self.reports.recv().await {
            let known = self.vendors.entry(vendor).or_default();
            let view = |it: &KnownDevices| {
                (Vec::from_iter(it.devices().cloned()), it.problems.clone(), it.settled)
            };
            let before = view(known);
            known.update(report);
            if view(known) != before {
                return;
            }
        }
        std::future::pending().await
    }

    pub(crate) fn devices(&self) -> Vec<Device> {
        let mut devices =
            Vec::from_iter(self.vendors.values().flat_map(KnownDevices::devices).cloned());
        devices.sort_by_key(|device| (device.vendor, device.index));
        devices
    }

    /// Whether every vendor has been looked for.
    pub(crate) fn is_settled(&self) -> bool {
        self.vendors.values().all(|known| known.settled)
    }

    pub(crate) fn problems(&self) -> Vec<Reason> {
        let vendors = self.vendors.iter();
        vendors
            .flat_map(|(vendor, it)| {
                it.problems.iter().map(move |it| it.code.with(format!("{vendor}: {it}")))
            })
            .collect()
    }

    pub(crate) fn known(&self) -> StoredDevices {
        let vendors = self.vendors.iter().filter(|(_, known)| !known.slots.is_empty());
        vendors.map(|(vendor, known)| (*vendor, known.slots.clone())).collect()
    }
}
