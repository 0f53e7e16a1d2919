//! Which devices one vendor has, given that a lost card can no longer say who it is.
//!
//! Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_core::reason::{Code, Reason};

use super::probe::{Reading, Snapshot};
use super::supervisor::Report;
use crate::model::Device;

/// What each slot last held.
pub(crate) type Slots = BTreeMap<u32, Vec<Device>>;

#[derive(Debug, Default)]
pub(super) struct KnownDevices {
    pub(super) slots: Slots,
    /// Until the driver has answered, `slots` is only what an earlier run remembered.
    confirmed: bool,
    /// Whether there has been a verdict on every slot, or on the driver.
    pub(super) settled: bool,
    /// What is wrong, apart from any known device.
    pub(super) problems: Vec<Reason>,
}

impl KnownDevices {
    pub(super) fn remembering(slots: Slots) -> Self {
        Self { slots, ..Self::default() }
    }

    pub(super) fn devices(&self) -> impl Iterator<Item = &Device> {
        self.slots.values().flatten().filter(|_| self.confirmed)
    }

    pub(super) fn update(&mut self, report: Report) {
        match report {
            Report::Snapshot(snapshot) => self.merge(snapshot),
            Report::Unavailable(cause) => {
                mark_unreadable(self.slots.values_mut().flatten(), &cause.text);
                (self.problems, self.settled) = (vec![cause], true);
            }
            Report::Absent => *self = Self { settled: true, ..Self::default() },
        }
    }

    fn merge(&mut self, Snapshot { slots: readings, partial, mut problems }: Snapshot) {
        let mut before = std::mem::take(&mut self.slots);
        let known: BTreeMap<_, _> =
            before.values().flatten().map(|it| (it.name(), it.clone())).collect();
        self.settled |= !readings.values().any(|reading| *reading == Reading::Slow);
        self.confirmed = true;
        // Answers go first: after a renumbering, a silent slot may remember a card that has moved.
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
                    problems.push(format!("cannot read the card in slot {slot}: {cause}"));
                }
                Reading::Failed(cause) => mark_unreadable(&mut devices, &cause),
                Reading::Devices(_) if devices.len() < listed => problems.push(format!(
                    "the card in slot {slot} has the identity of another, and is left out"
                )),
                Reading::Devices(_) | Reading::Slow => {}
            }
            self.slots.insert(slot, devices);
        }
        self.problems = problems.into_iter().map(|text| Code::Unreadable.with(text)).collect();
        let mut devices = Vec::from_iter(self.slots.values_mut().flatten());
        keep_indexes(&mut devices, &known);
        // A fallback sees too little to overrule what the library said.
        for device in devices.into_iter().filter(|_| partial) {
            if let Some(earlier) = known.get(&device.name()).filter(|it| it.memory_mib.is_some()) {
                (device.memory_mib, device.mig) = (earlier.memory_mib, earlier.mig.clone());
                device.fault = device.fault.take().or(earlier.fault.clone());
            }
        }
    }
}

/// A driver renumbers its cards when one goes. Rules by index would then hit the wrong ones.
fn keep_indexes(devices: &mut [&mut Device], known: &BTreeMap<String, Device>) {
    let kept = |device: &Device| known.get(&device.name()).map(|it| it.index);
    let mut taken = BTreeSet::from_iter(devices.iter().filter_map(|device| kept(device)));
    let mut renumbered = BTreeMap::new();
    // A device that did not answer this time has been through this before.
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
    devices.into_iter().for_each(|device| device.fault = Some(Code::Unreadable.with(cause)));
}
