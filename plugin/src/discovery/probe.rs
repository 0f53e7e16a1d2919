//! The probe: a child process that asks one vendor's driver, round after round.
//!
//! It writes one [`Message`] per line. A crash in the vendor's library ends only the probe, and a
//! new probe makes the library search for devices again.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, Write as _};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use shardgate_core::reason::{Code, Reason};
use shardgate_core::shard::is_device_name;
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use super::driver::{self, Driver};
use crate::discovery::sysfs;
use crate::host::Host;
use crate::model::Device;

/// Calls run one at a time, as not every library is thread-safe. After this long, the next one
/// starts anyway.
const TURN: Duration = Duration::from_secs(2);
/// A call that takes this long has hung.
const DEADLINE: Duration = Duration::from_secs(8);

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// If the probe dies before its next message, this slot killed it.
    Asking(u32),
    Round(Snapshot),
    /// Why the driver cannot be used. The probe exits after this message.
    Failed(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Snapshot {
    pub(super) slots: BTreeMap<u32, Reading>,
    /// Whether it comes from a fallback, which cannot see faults, MIG or memory.
    pub(super) partial: bool,
    /// What is wrong with the driver as a whole.
    pub(super) problems: Vec<String>,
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
/// The `crashing` slots crashed an earlier probe, so they are not read.
pub(crate) fn run(
    host: &Host,
    vendor: Vendor,
    period: Duration,
    crashing: &[u32],
) -> anyhow::Result<()> {
    thread::spawn(|| {
        drop(io::copy(&mut io::stdin(), &mut io::sink()));
        // A normal exit runs the library's handlers, which could wait for a call that has hung.
        kill_process(getpid(), Signal::KILL)
    });
    let rounds = || -> anyhow::Result<Infallible> {
        // A call that hangs keeps borrowing both, so they live as long as the process.
        let (driver, host) =
            (Box::leak(driver::open(host, vendor)?), Box::leak(host.clone().into()));
        let mut probe = Probe { slots: driver.slots()?, ..Probe::default() };
        loop {
            send(&Message::Round(probe.round(driver, host, crashing)?))?;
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
    count: Call<anyhow::Result<Vec<u32>>>,
    slots: Vec<u32>,
    reads: BTreeMap<u32, Call<anyhow::Result<Vec<Device>>>>,
    events: Call<anyhow::Result<Vec<(String, Reason)>>>,
    /// Announced faults by UUID, until they have been passed on.
    announced: BTreeMap<String, Reason>,
    survey: Call<Vec<(u32, u32)>>,
    /// The links, and the devices that they were surveyed among.
    links: (Vec<(u32, u32)>, Vec<String>),
}

impl Probe {
    fn round(
        &mut self,
        driver: &'static dyn Driver,
        host: &'static Host,
        crashing: &[u32],
    ) -> anyhow::Result<Snapshot> {
        let mut problems = Vec::from_iter(driver.shortcoming());
        let (partial, mut slots) = (!problems.is_empty(), BTreeMap::new());
        match self.count.poll(|| driver.slots()) {
            Ok(slots) => self.slots = slots?,
            Err(waited) if waited < DEADLINE => {}
            Err(_) => problems.push("listing the devices hangs".to_owned()),
        }
        for slot in self.slots.clone() {
            let reading = if crashing.contains(&slot) {
                Reading::Failed("asking about it crashes the vendor's library".to_owned())
            } else {
                send(&Message::Asking(slot))?;
                self.read(driver, host, slot)
            };
            slots.insert(slot, reading);
        }
        match self.events.poll(|| driver.events()) {
            Ok(Ok(faults)) => self.announced.extend(faults),
            Ok(Err(error)) => problems.push(format!("Xids can go unseen: {error:#}")),
            Err(waited) if waited < DEADLINE => {}
            Err(_) => problems.push("Xids can go unseen: waiting for them hangs".to_owned()),
        }
        self.annotate(driver, &mut slots);
        Ok(Snapshot { slots, partial, problems })
    }

    /// Adds the announced faults and the links, which no read of a single slot shows.
    fn annotate(&mut self, driver: &'static dyn Driver, slots: &mut BTreeMap<u32, Reading>) {
        let mut devices = Vec::new();
        for reading in slots.values_mut() {
            if let Reading::Devices(found) = reading {
                devices.extend(found);
            }
        }
        let uuids = Vec::from_iter(devices.iter().map(|it| it.uuid.clone()));
        if uuids != self.links.1
            && let Ok(links) = self.survey.poll(|| driver.links())
        {
            self.links = (links, uuids);
        }
        for device in devices {
            device.fault = device.fault.take().or(self.announced.remove(&device.uuid));
            let links = self.links.0.iter().filter(|(from, _)| *from == device.index);
            device.peers = links.map(|(_, to)| *to).collect();
            device.peers.sort_unstable();
        }
    }

    fn read(&mut self, driver: &'static dyn Driver, host: &'static Host, slot: u32) -> Reading {
        let read = move || driver.read(slot)?.into_iter().map(|it| complete(host, it)).collect();
        match self.reads.entry(slot).or_default().poll(read) {
            Ok(Ok(devices)) => Reading::Devices(devices),
            Ok(Err(error)) => Reading::Failed(format!("{error:#}")),
            Err(waited) if waited < DEADLINE => Reading::Slow,
            Err(_) => Reading::Failed("a driver call hangs".to_owned()),
        }
    }
}

fn complete(host: &Host, mut device: Device) -> anyhow::Result<Device> {
    ensure!(is_device_name(&device.name()), "the driver gave {} as the UUID", quoted(&device.uuid));
    if let Some(address) = &device.pci_address {
        let is_valid = address.len() < 20
            && address.chars().all(|c| c.is_ascii_hexdigit() || ":.".contains(c));
        ensure!(is_valid, "the driver gave {} as the PCI address", quoted(address));
    }
    sysfs::complete(host, &mut device);
    // A guessed number could give a container another device's node, so this is a fault.
    let mut needed = device.vendor.profile().device_nodes.iter().filter(|node| node.required);
    let unknown = needed.find(|node| device.number(node.number).is_none());
    let unknown =
        unknown.map(|node| format!("the driver does not say which {}<N> is its", node.prefix));
    device.fault = device.fault.or(unknown.map(|text| Code::NodeMissing.with(text)));
    Ok(device)
}

/// A driver call on its own thread, so that we can stop waiting for it. At most one is running.
struct Call<T>(Option<(mpsc::Receiver<T>, Instant)>);

impl<T> Default for Call<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Send + 'static> Call<T> {
    /// Starts `call` unless the previous one is still running. The error is the time it has run.
    fn poll(&mut self, call: impl FnOnce() -> T + Send + 'static) -> Result<T, Duration> {
        let (answer, started) = self.0.take().unwrap_or_else(|| {
            let (sender, answer) = mpsc::channel();
            thread::spawn(move || drop(sender.send(call())));
            (answer, Instant::now())
        });
        let value = answer.recv_timeout(TURN.saturating_sub(started.elapsed()));
        value.map_err(|_| self.0.insert((answer, started)).1.elapsed())
    }
}
