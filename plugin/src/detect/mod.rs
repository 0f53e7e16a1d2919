//! Finds the node's devices, and keeps looking. Each vendor is on its own: whatever its driver
//! does, the others are served.

pub(crate) mod probe;
mod roster;
mod supervisor;

use std::collections::BTreeMap;
use std::time::Duration;

use shardgate_core::vendor::Vendor;
use tokio::sync::mpsc;

use self::roster::{Roster, Slots};
use self::supervisor::{Report, Supervisor};
use crate::device::Device;
use crate::host::Host;

/// What is kept across restarts, so that a card which is lost by then stays listed.
pub(crate) type Known = BTreeMap<Vendor, Slots>;

pub(crate) struct Detector {
    rosters: BTreeMap<Vendor, Roster>,
    reports: mpsc::UnboundedReceiver<(Vendor, Report)>,
}

impl Detector {
    /// `period` is the pause between two probes of a device.
    pub(crate) fn start(host: &Host, period: Duration, mut known: Known) -> Self {
        let (sender, reports) = mpsc::unbounded_channel();
        let mut rosters = BTreeMap::new();
        for vendor in Vendor::ALL.iter().copied() {
            rosters.insert(vendor, Roster::remembering(known.remove(&vendor).unwrap_or_default()));
            let supervisor =
                Supervisor { host: host.clone(), vendor, period, reports: sender.clone() };
            std::thread::spawn(|| supervisor.run());
        }
        Self { rosters, reports }
    }

    /// Resolves when there is news. Reports are taken one by one, so that no Xid goes unseen.
    pub(crate) async fn changed(&mut self) {
        while let Some((vendor, report)) = self.reports.recv().await {
            let roster = self.rosters.entry(vendor).or_default();
            let view = |it: &Roster| {
                (Vec::from_iter(it.devices().cloned()), it.problems.clone(), it.settled)
            };
            let before = view(roster);
            roster.update(report);
            if view(roster) != before {
                return;
            }
        }
        std::future::pending().await
    }

    pub(crate) fn devices(&self) -> Vec<Device> {
        let mut devices = Vec::from_iter(self.rosters.values().flat_map(Roster::devices).cloned());
        devices.sort_by_key(|device| (device.vendor, device.index));
        devices
    }

    /// Whether every vendor has been looked for.
    pub(crate) fn is_settled(&self) -> bool {
        self.rosters.values().all(|roster| roster.settled)
    }

    pub(crate) fn problems(&self) -> Vec<String> {
        let rosters = self.rosters.iter();
        rosters
            .flat_map(|(vendor, it)| it.problems.iter().map(move |it| format!("{vendor}: {it}")))
            .collect()
    }

    pub(crate) fn known(&self) -> Known {
        let rosters = self.rosters.iter().filter(|(_, roster)| !roster.slots.is_empty());
        rosters.map(|(vendor, roster)| (*vendor, roster.slots.clone())).collect()
    }
}
