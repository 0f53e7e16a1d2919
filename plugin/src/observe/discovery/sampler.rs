//! Samples the use of one vendor's devices, inside its probe, and keeps the driver's memory limits.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use tokio::sync::watch;

use super::call::{Call, TURN};
use super::cgroup;
use super::driver::Driver;
use crate::model::{DriverLimit, UsageSample};
use crate::observe::host::Host;

/// The latest sample of each device, by its key, with when it arrived.
pub(crate) type Samples = BTreeMap<String, (Instant, Arc<UsageSample>)>;

/// A sample is taken in the first round after this long.
const PERIOD: Duration = Duration::from_secs(5);

/// The server's ends of what passes between it and the probes.
#[derive(Clone, Default)]
pub(crate) struct Sampling {
    pub(crate) samples: watch::Sender<Samples>,
    pub(crate) limits: watch::Sender<Vec<DriverLimit>>,
}

impl Sampling {
    pub(super) fn record(&self, samples: BTreeMap<String, UsageSample>) {
        if !samples.is_empty() {
            let taken = samples.into_iter().map(|(key, it)| (key, (Instant::now(), it.into())));
            self.samples.send_modify(|all| all.extend(taken));
        }
    }
}

#[derive(Default)]
pub(super) struct Sampler {
    pub(super) limits: Vec<DriverLimit>,
    calls: BTreeMap<u32, Call<anyhow::Result<Vec<UsageSample>>>>,
    last: Option<Instant>,
    /// The slot after the last one that was asked.
    next_slot: u32,
    cgroups: Arc<Mutex<BTreeMap<String, PathBuf>>>,
    /// Why a slot had no sample in the last round that took any.
    pub(super) problems: Vec<String>,
}

impl Sampler {
    /// `slots` has the keys of each slot's devices. `announce` fails for a slot that must be skipped.
    pub(super) fn sample_if_due(
        &mut self,
        driver: &'static dyn Driver,
        host: &'static Host,
        mut slots: BTreeMap<u32, Vec<String>>,
        announce: impl Fn(u32) -> anyhow::Result<()>,
    ) -> BTreeMap<String, UsageSample> {
        let mut samples = BTreeMap::new();
        let began = Instant::now();
        if self.last.is_some_and(|last| last.elapsed() < PERIOD) {
            return samples;
        }
        self.last = Some(began);
        self.problems.clear();
        // Health waits for this, so a slow library gets one turn for all of its devices. The next
        // round starts with those that this one leaves out.
        let in_turn = slots.split_off(&self.next_slot).into_iter().chain(slots);
        for (slot, keys) in in_turn.take_while(|_| began.elapsed() < TURN) {
            self.next_slot = slot.saturating_add(1);
            let mut limits = self.limits.clone();
            limits.retain(|limit| keys.contains(&limit.device));
            let cgroups = self.cgroups.clone();
            let call = move || sample(driver, host, slot, &limits, &cgroups);
            match announce(slot).and_then(|()| self.calls.entry(slot).or_default().ask(TURN, call))
            {
                Ok(found) => samples.extend(keys.into_iter().zip(found.unwrap_or_default())),
                Err(error) => {
                    self.problems.push(format!("the use of slot {slot} is unknown: {error:#}"))
                }
            }
        }
        samples
    }
}

fn sample(
    driver: &dyn Driver,
    host: &Host,
    slot: u32,
    limits: &[DriverLimit],
    cgroups: &Mutex<BTreeMap<String, PathBuf>>,
) -> anyhow::Result<Vec<UsageSample>> {
    let mut samples = driver.usage(slot)?;
    // A driver leaves out the processes that we cannot see, so their pods would seem idle.
    let sees_all = cgroup::sees_host_processes(host);
    for sample in &mut samples {
        sample.processes.take_if(|_| !sees_all);
        for process in sample.processes.iter_mut().flatten() {
            process.container = cgroup::container_of(host, process.pid);
        }
    }
    let directories = {
        let mut known = cgroups.lock().unwrap_or_else(PoisonError::into_inner);
        if limits.iter().any(|limit| !known.contains_key(&limit.container)) {
            *known = cgroup::directories(host);
        }
        Vec::from_iter(limits.iter().map(|limit| known.get(&limit.container).cloned()))
    };
    for (DriverLimit { container, bytes, .. }, directory) in limits.iter().zip(directories) {
        let held = directory
            .context("its cgroup was not found")
            .and_then(|it| driver.hold(slot, &it, *bytes));
        if let Some(sample) = samples.first_mut() {
            sample.limits.insert(container.clone(), held.map_err(|error| format!("{error:#}")));
        }
    }
    Ok(samples)
}
