//! Keeps Allocate and the preparing of a claim from giving out the same device.
//!
//! The plan keeps them apart too, but it can be a second old when a reservation is force-deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use shardgate_core::problem::{Code, Problem};

use crate::model::Device;

/// The kubelet writes its checkpoint as soon as Allocate has answered.
const CHECKPOINT_TIME: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub(crate) struct Interlock(Arc<Mutex<Uses>>);

/// By [`Device::key`].
#[derive(Default)]
struct Uses {
    claimed: BTreeSet<String>,
    allocated_at: BTreeMap<String, Instant>,
}

impl Interlock {
    pub(super) fn is_claimed(&self, device: &Device) -> bool {
        self.uses().claimed.contains(&device.key())
    }

    pub(super) fn allocate(&self, devices: &[&Device]) -> Result<(), Problem> {
        let mut uses = self.uses();
        if let Some(device) = devices.iter().find(|it| uses.claimed.contains(&it.key())) {
            let cause = format!("slices are using {device}, and its reservation has just ended");
            return Err(Problem::new(Code::Reserved, cause, "create the pod again"));
        }
        uses.allocated_at.extend(devices.iter().map(|device| (device.key(), Instant::now())));
        Ok(())
    }

    /// Returns `false` if Allocate has given out one of the devices too lately for the plan to know.
    pub(super) fn claim(&self, devices: BTreeSet<String>, planned_at: Instant) -> bool {
        let mut uses = self.uses();
        let mut allocations = devices.iter().filter_map(|key| uses.allocated_at.get(key));
        let is_planned = allocations.all(|at| *at + CHECKPOINT_TIME <= planned_at);
        if is_planned {
            uses.claimed.extend(devices);
        }
        is_planned
    }

    pub(super) fn set_claimed(&self, devices: BTreeSet<String>) {
        self.uses().claimed = devices;
    }

    fn uses(&self) -> MutexGuard<'_, Uses> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
