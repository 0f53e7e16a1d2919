//! Which devices one vendor has, given that a lost card can no longer say who it is.
//!
//! Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::probe::{Reading, Snapshot};
use super::supervisor::Report;
use crate::device::Device;

/// What each slot last held.
pub(crate) type Slots = BTreeMap<u32, Vec<Device>>;

#[derive(Debug, Default)]
pub(super) struct Roster {
    pub(super) slots: Slots,
    /// Until the driver has answered, `slots` is only what an earlier run remembered.
    confirmed: bool,
    /// Whether there has been a verdict on every slot, or on the driver.
    pub(super) settled: bool,
    /// What is wrong, apart from any known device.
    pub(super) problems: Vec<String>,
}

impl Roster {
    pub(super) fn remembering(mut slots: Slots) -> Self {
        blame(slots.values_mut().flatten(), "it has not answered yet");
        Self { slots, ..Self::default() }
    }

    pub(super) fn devices(&self) -> impl Iterator<Item = &Device> {
        self.slots.values().flatten().filter(|_| self.confirmed)
    }

    pub(super) fn update(&mut self, report: Report) {
        match report {
            Report::Snapshot(snapshot) => self.merge(snapshot),
            Report::Unavailable(cause) => {
                blame(self.slots.values_mut().flatten(), &cause);
                (self.problems, self.settled) = (vec![cause], true);
            }
            Report::Absent => *self = Self { settled: true, ..Self::default() },
        }
    }

    fn merge(&mut self, Snapshot { slots: readings, shortcoming }: Snapshot) {
        let mut before = std::mem::take(&mut self.slots);
        self.problems = Vec::from_iter(shortcoming);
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
                    self.problems.push(format!("cannot read card {slot}: {cause}"));
                }
                Reading::Failed(cause) => blame(&mut devices, &cause),
                Reading::Devices(_) if devices.len() < listed => {
                    self.problems
                        .push(format!("card {slot} has the identity of another, and is left out"));
                }
                Reading::Devices(_) | Reading::Slow => {}
            }
            self.slots.insert(slot, devices);
        }
    }
}

fn blame<'a>(devices: impl IntoIterator<Item = &'a mut Device>, cause: &str) {
    devices.into_iter().for_each(|device| device.fault = Some(cause.to_owned()));
}
