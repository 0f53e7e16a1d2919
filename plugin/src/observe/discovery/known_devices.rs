//! Tracks one vendor's devices. A lost device cannot report its identity, so we remember what each
//! slot held.
//!
//! Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_core::problem::{Code, Problem};

use super::driver::Xid;
use super::probe::{Reading, Snapshot, unreadable};
use super::supervisor::VendorReport;
use crate::model::Device;

/// What each slot last held.
pub(crate) type Slots = BTreeMap<u32, Vec<Device>>;

#[derive(Debug, Default)]
pub(super) struct KnownDevices {
    pub(super) slots: Slots,
    /// Until the driver has answered, `slots` is only what an earlier run remembered.
    confirmed: bool,
    /// Whether every slot has answered or failed, or the driver as a whole has failed.
    pub(super) settled: bool,
    /// Problems that belong to no known device.
    pub(super) problems: Vec<Problem>,
    /// Announced, and not judged yet.
    pub(super) xids: Vec<Xid>,
    pub(super) driver_version: Option<String>,
}

impl KnownDevices {
    pub(super) fn remembering(slots: Slots) -> Self {
        Self { slots, ..Self::default() }
    }

    pub(super) fn devices(&self) -> impl Iterator<Item = &Device> {
        self.slots.values().flatten().filter(|_| self.confirmed)
    }

    pub(super) fn update(&mut self, report: VendorReport) {
        match report {
            VendorReport::Snapshot(snapshot) => self.merge(snapshot),
            VendorReport::Unavailable(problem) => {
                mark_unreadable(self.slots.values_mut().flatten(), &problem.cause);
                self.problems = vec![problem];
                self.settled = true;
            }
            VendorReport::Absent => *self = Self { settled: true, ..Self::default() },
        }
    }

    fn merge(&mut self, snapshot: Snapshot) {
        let Snapshot { slots: readings, partial, mut problems, xids, driver_version, .. } =
            snapshot;
        self.xids.extend(xids);
        self.driver_version = driver_version;
        let mut before = std::mem::take(&mut self.slots);
        let known: BTreeMap<_, _> =
            before.values().flatten().map(|it| (it.name(), it.clone())).collect();
        self.settled |= !readings.values().any(|reading| *reading == Reading::Slow);
        self.confirmed = true;
        // Slots that answered go first. After a renumbering, a silent slot may remember a device
        // that is now in another slot.
        let mut readings = Vec::from_iter(readings);
        readings.sort_by_key(|(_, reading)| !matches!(reading, Reading::Devices(_)));
        let mut names = BTreeSet::new();
        for (slot, reading) in readings {
            let mut devices = match &reading {
                Reading::Devices(devices) => devices.clone(),
                Reading::Failed(_) | Reading::Slow => before.remove(&slot).unwrap_or_default(),
            };
            let listed = devices.len();
            devices.retain(|device| names.insert(device.name()));
            match reading {
                Reading::Failed(cause) if devices.is_empty() => {
                    problems.push(unreadable(format!(
                        "cannot read the device in slot {slot}: {cause}"
                    )));
                }
                Reading::Failed(cause) => mark_unreadable(&mut devices, &cause),
                Reading::Devices(_) if devices.len() < listed => {
                    problems.push(unreadable(format!(
                        "the device in slot {slot} has the identity of another, and is left out"
                    )))
                }
                Reading::Devices(_) | Reading::Slow => {}
            }
            self.slots.insert(slot, devices);
        }
        self.problems = problems;
        let mut devices = Vec::from_iter(self.slots.values_mut().flatten());
        keep_indexes(&mut devices, &known);
        // A fallback cannot see memory, MIG or faults, so we keep what the library last reported.
        for device in devices.into_iter().filter(|_| partial) {
            if let Some(earlier) = known.get(&device.name()).filter(|it| it.memory_mib.is_some()) {
                device.memory_mib = earlier.memory_mib;
                device.mig = earlier.mig.clone();
                device.integrated = earlier.integrated;
                device.fault = device.fault.take().or(earlier.fault.clone());
            }
        }
    }
}

/// Keeps each known device's index. A driver renumbers its devices when one is lost, and rules that
/// match by index would then apply to the wrong ones.
fn keep_indexes(devices: &mut [&mut Device], known: &BTreeMap<String, Device>) {
    let kept = |device: &Device| known.get(&device.name()).map(|it| it.index);
    let mut taken = BTreeSet::from_iter(devices.iter().filter_map(|device| kept(device)));
    let mut renumbered = BTreeMap::new();
    // A device that already has a `driver_index` is from an earlier round, and needs no mapping.
    let mut answered = Vec::from_iter(devices.iter_mut().filter(|it| it.driver_index.is_none()));
    for device in &mut answered {
        let theirs = device.index;
        let mut free = [theirs].into_iter().chain(0..);
        device.index = kept(device).or_else(|| free.find(|it| taken.insert(*it))).unwrap_or(theirs);
        device.driver_index = (device.index != theirs).then_some(theirs);
        renumbered.insert(theirs, device.index);
    }
    for peer in answered.into_iter().flat_map(|device| &mut device.peers) {
        *peer = renumbered.get(peer).copied().unwrap_or(*peer);
    }
}

fn mark_unreadable<'a>(devices: impl IntoIterator<Item = &'a mut Device>, cause: &str) {
    devices
        .into_iter()
        .for_each(|device| device.fault = Some(Problem::usual(Code::Unreadable, cause)));
}
