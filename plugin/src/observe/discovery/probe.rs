//! The probe: a child process that asks one vendor's driver, round after round.
//!
//! It writes one [`Message`] per line, and reads one [`ProbeSettings`] per line. A crash in the
//! vendor's library ends only the probe, and a new probe makes the library search for devices again.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, Write as _};
use std::str::FromStr;
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::shard::is_device_name;
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;
use tokio::sync::watch;

use super::call::{Call, DEADLINE, TURN};
use super::driver::{self, Driver, Xid};
use super::sampler::Sampler;
use super::sysfs;
use crate::model::{Device, DriverLimit, UsageSample};
use crate::observe::host::Host;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// If the probe dies before its next message, this is the likely cause.
    Asking(Question),
    Round(Snapshot),
    /// Why the driver cannot be used. The probe exits after this message.
    Failed(String),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct ProbeSettings {
    /// The pause between two rounds.
    pub(super) period: Duration,
    /// The memory limits to keep.
    pub(super) limits: Vec<DriverLimit>,
}

/// The parts of a round that can be left out if they crash the library.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Question {
    Slot(u32),
    Usage(u32),
    Links,
    Events,
}

/// On a probe's command line, a question is written as JSON.
impl FromStr for Question {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(text)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Snapshot {
    pub(super) slots: BTreeMap<u32, Reading>,
    /// Whether it comes from a fallback, which cannot see faults, MIG or memory.
    pub(super) partial: bool,
    /// What is wrong with the driver as a whole.
    pub(super) problems: Vec<Problem>,
    /// Those announced since the last round.
    pub(super) xids: Vec<Xid>,
    pub(super) driver_version: Option<String>,
    /// By the device's key. Most rounds have none.
    pub(super) samples: BTreeMap<String, UsageSample>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Reading {
    Devices(Vec<Device>),
    Failed(String),
    /// The call has not returned, but has not reached its deadline either.
    Slow,
}

/// Runs until the driver fails, or until the parent exits and so closes standard input.
///
/// The `crashing` questions have crashed earlier probes, so they are not asked. `after_crash` makes
/// the first round wait for each call, so that a second crash is blamed on the call that caused it.
pub(crate) fn run(
    host: &Host,
    vendor: Vendor,
    period: Duration,
    crashing: &[Question],
    after_crash: bool,
    samples_usage: bool,
) -> anyhow::Result<()> {
    let (sender, settings) = watch::channel(ProbeSettings { period, limits: Vec::new() });
    thread::spawn(move || {
        let lines = io::stdin().lines().map_while(Result::ok);
        for new in lines.filter_map(|line| serde_json::from_str(&line).ok()) {
            sender.send_replace(new);
        }
        // A normal exit runs the library's handlers, which could wait for a call that has hung.
        kill_process(getpid(), Signal::KILL)
    });
    let rounds = || -> anyhow::Result<Infallible> {
        // A call that hangs keeps borrowing both, so they live as long as the process.
        let driver = Box::leak(driver::open(host, vendor)?);
        let host = Box::leak(host.clone().into());
        let turn = if after_crash { DEADLINE } else { TURN };
        let slots = driver.slots()?;
        let sampler = samples_usage.then(Sampler::default);
        let mut probe =
            Probe { slots, crashing: crashing.to_vec(), turn, sampler, ..Probe::default() };
        let driver_version = driver.version();
        loop {
            if let Some(sampler) = &mut probe.sampler {
                sampler.limits.clone_from(&settings.borrow().limits);
            }
            let driver_version = driver_version.clone();
            send(&Message::Round(Snapshot { driver_version, ..probe.round(driver, host)? }))?;
            probe.turn = TURN;
            let period = settings.borrow().period;
            thread::sleep(period);
        }
    };
    let Err(error) = rounds();
    Ok(send(&Message::Failed(format!("{error:#}")))?)
}

fn send(message: &Message) -> io::Result<()> {
    // The library may have printed half a line of its own.
    writeln!(io::stdout(), "\n{}", serde_json::to_string(message)?)
}

#[derive(Default)]
struct Probe {
    crashing: Vec<Question>,
    turn: Duration,
    count: Call<anyhow::Result<Vec<u32>>>,
    slots: Vec<u32>,
    reads: BTreeMap<u32, Call<anyhow::Result<Vec<Device>>>>,
    events: Call<anyhow::Result<Vec<Xid>>>,
    survey: Call<anyhow::Result<Vec<(u32, u32)>>>,
    links: Vec<(u32, u32)>,
    /// The UUIDs of the devices among which `links` were surveyed.
    surveyed: Vec<String>,
    sampler: Option<Sampler>,
}

impl Probe {
    fn round(
        &mut self,
        driver: &'static dyn Driver,
        host: &'static Host,
    ) -> anyhow::Result<Snapshot> {
        let mut snapshot = Snapshot { partial: driver.is_fallback(), ..Snapshot::default() };
        match self.count.poll(self.turn, || driver.slots()) {
            Ok(slots) => self.slots = slots?,
            Err(waited) if waited < DEADLINE => {}
            Err(_) => snapshot.problems.push(unreadable("listing the devices hangs")),
        }
        snapshot.problems.extend(driver.shortcoming());
        for slot in self.slots.clone() {
            let read =
                move || driver.read(slot)?.into_iter().map(|it| complete(host, it)).collect();
            let answer = self.announce(Question::Slot(slot));
            let reading = match answer
                .and_then(|()| self.reads.entry(slot).or_default().ask(self.turn, read))
            {
                Ok(Some(devices)) => Reading::Devices(devices),
                Ok(None) => Reading::Slow,
                Err(error) => Reading::Failed(format!("{error:#}")),
            };
            snapshot.slots.insert(slot, reading);
        }
        if let Err(error) = self.add_links(driver, &mut snapshot.slots) {
            snapshot.problems.push(unreadable(format!("placement may miss links: {error:#}")));
        }
        self.add_samples(driver, host, &mut snapshot);
        // Events come last, so that no later crash can lose one.
        match self
            .announce(Question::Events)
            .and_then(|()| self.events.ask(self.turn, || driver.events()))
        {
            Ok(xids) => snapshot.xids = xids.unwrap_or_default(),
            Err(error) => {
                snapshot.problems.push(unreadable(format!("Xids can go unseen: {error:#}")))
            }
        }
        Ok(snapshot)
    }

    /// Tells the supervisor what to blame for a crash. It is an error if `question` must be skipped.
    fn announce(&self, question: Question) -> anyhow::Result<()> {
        ensure!(!self.crashing.contains(&question), "asking about it crashes the vendor's library");
        Ok(send(&Message::Asking(question))?)
    }

    fn add_samples(
        &mut self,
        driver: &'static dyn Driver,
        host: &'static Host,
        snapshot: &mut Snapshot,
    ) {
        let mut slots = BTreeMap::new();
        for (slot, reading) in &mut snapshot.slots {
            if let Reading::Devices(devices) = reading {
                // A limit that nobody reads back is not one to rely on.
                devices
                    .iter_mut()
                    .for_each(|device| device.limits_memory &= self.sampler.is_some());
                slots.extend(
                    (!devices.is_empty())
                        .then(|| (*slot, devices.iter().map(Device::key).collect())),
                );
            }
        }
        if let Some(mut sampler) = self.sampler.take() {
            snapshot.samples = sampler
                .sample_if_due(driver, host, slots, |slot| self.announce(Question::Usage(slot)));
            snapshot.problems.extend(sampler.problems.iter().map(unreadable));
            self.sampler = Some(sampler);
        }
    }

    /// Surveys the links when the set of devices changes. After an error, the earlier ones stay.
    fn add_links(
        &mut self,
        driver: &'static dyn Driver,
        slots: &mut BTreeMap<u32, Reading>,
    ) -> anyhow::Result<()> {
        let mut devices: Vec<&mut Device> = Vec::new();
        for reading in slots.values_mut() {
            if let Reading::Devices(found) = reading {
                devices.extend(found);
            }
        }
        let (uuids, indexes): (Vec<_>, Vec<_>) =
            devices.iter().map(|device| (device.uuid.clone(), device.index)).unzip();
        let mut survey = || {
            if uuids != self.surveyed {
                self.announce(Question::Links)?;
                let among = indexes.clone();
                if let Some(links) = self.survey.ask(self.turn, move || driver.links(&among))? {
                    self.links = links;
                    self.surveyed = uuids.clone();
                }
            }
            Ok(())
        };
        let outcome = survey();
        for device in devices {
            let links = self.links.iter().filter(|(from, _)| *from == device.index);
            device.peers = links.map(|(_, to)| *to).collect();
            device.peers.sort_unstable();
        }
        outcome
    }
}

fn complete(host: &Host, mut device: Device) -> anyhow::Result<Device> {
    ensure!(is_device_name(&device.name()), "the driver gave {} as the UUID", quoted(&device.uuid));
    if let Some(address) = &device.pci_address {
        let is_valid = address.len() < 20
            && address.chars().all(|c| c.is_ascii_hexdigit() || ":.".contains(c));
        ensure!(is_valid, "the driver gave {} as the PCI address", quoted(address));
    }
    sysfs::complete(host, &mut device)?;
    if host.platform().hides_nodes_of(device.vendor) {
        return Ok(device);
    }
    // A guessed number could give a container another device's node, so this is a fault.
    let mut needed = device.vendor.profile().device_nodes.iter().filter(|node| node.required);
    let unknown = needed.find(|node| device.number(node.number).is_none());
    let unknown =
        unknown.map(|node| format!("the driver does not say which {}<N> is its", node.prefix));
    device.fault = device.fault.or(unknown.map(|text| Problem::usual(Code::NodeMissing, text)));
    Ok(device)
}

pub(super) fn unreadable(cause: impl Into<String>) -> Problem {
    Problem::new(Code::Unreadable, cause, "look for the driver's errors in `dmesg`")
}
