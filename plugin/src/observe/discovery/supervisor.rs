//! Keeps a probe running for one vendor, while there is a sign of that vendor on the host.

use std::io::{self, BufRead as _, BufReader, Write as _};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, WaitOptions, waitpid};
use serde_json::json;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::Vendor;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;

use super::probe::{Message, ProbeSettings, Question, Reading, Snapshot};
use super::sampler::Sampling;
use super::{driver, sysfs};
use crate::observe::host::Host;

/// This is long because NVIDIA's driver, without its persistence daemon, takes seconds per device.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// A probe that has reported a problem for this long is restarted, since only a new one may see a
/// lost device return. Each further restart doubles the time.
const FIRST_RESTART: Duration = Duration::from_secs(30);
const MAX_DOUBLINGS: u32 = 4;
/// The pause between scans of the PCI bus, and between attempts at a driver that is not loaded.
const RESCAN: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum VendorReport {
    Snapshot(Snapshot),
    /// The vendor's devices or software are there, but cannot be used.
    Unavailable(Problem),
    Absent,
}

pub(super) struct Supervisor {
    pub(super) host: Host,
    pub(super) vendor: Vendor,
    pub(super) period: watch::Receiver<Duration>,
    pub(super) sampling: Option<Sampling>,
    pub(super) reports: UnboundedSender<(Vendor, VendorReport)>,
}

/// What carries over from one probe to the next.
#[derive(Default)]
struct ProbeHistory {
    /// Restarts since the last round without a problem.
    restarts: u32,
    /// What was being asked at each crash.
    crashes: Vec<Question>,
}

impl ProbeHistory {
    /// One crash proves nothing, since a thread of the library's own can cause it at any time.
    fn crashing(&self) -> impl Iterator<Item = &Question> {
        let repeats = |(position, question): &(usize, &Question)| {
            self.crashes[..*position].contains(question)
        };
        self.crashes.iter().enumerate().filter(repeats).map(|(_, question)| question)
    }
}

impl Supervisor {
    /// Runs until the receiver of the reports is dropped.
    pub(super) fn run(self) {
        let mut history = ProbeHistory::default();
        // Our loader may find a library that our search does not, so the first probe always runs.
        let mut try_anyway = true;
        while !self.reports.is_closed() {
            let addresses = sysfs::accelerators(&self.host, self.vendor);
            let is_present = !addresses.is_empty() || driver::is_installed(&self.host, self.vendor);
            let outcome = (is_present || try_anyway).then(|| self.follow(&addresses, &mut history));
            try_anyway = matches!(outcome, Some(Ok(())));
            let report = match outcome {
                Some(Ok(())) => {
                    thread::sleep(self.settings().period);
                    continue;
                }
                Some(Err(cause)) if !addresses.is_empty() => {
                    let text =
                        format!("waiting for the driver of {}: {cause}", addresses.join(", "));
                    VendorReport::Unavailable(Problem::usual(Code::DriverMissing, text))
                }
                Some(Err(cause)) if is_present => {
                    VendorReport::Unavailable(Problem::usual(Code::Unreadable, cause))
                }
                Some(Err(_)) | None => VendorReport::Absent,
            };
            self.report(report);
            thread::sleep(RESCAN);
        }
    }

    /// Starts a probe and forwards its snapshots. `Ok` means that a new probe should take over.
    fn follow(&self, addresses: &[String], history: &mut ProbeHistory) -> Result<(), String> {
        let spawned = ProbeProcess::spawn(self, history);
        let mut probe = spawned.map_err(|error| format!("cannot start a probe: {error}"))?;
        let mut last_healthy = Instant::now();
        let mut scanned = Instant::now();
        let mut has_reported = false;
        let mut asking = None;
        loop {
            let mut snapshot = match probe.messages.recv_timeout(MESSAGE_TIMEOUT) {
                Ok(Message::Round(snapshot)) => snapshot,
                Ok(Message::Asking(question)) => {
                    asking = Some(question);
                    continue;
                }
                Ok(Message::Failed(cause)) => return Err(cause),
                Err(RecvTimeoutError::Timeout) => return Err("a driver call hangs".to_owned()),
                // A crash after a complete round is not held against any device.
                Err(RecvTimeoutError::Disconnected) if has_reported => return Ok(()),
                Err(RecvTimeoutError::Disconnected) => {
                    // If it crashes even without that question, the cause lies elsewhere.
                    let suspect = asking.filter(|it| !history.crashing().any(|known| known == it));
                    history.crashes.push(suspect.ok_or_else(|| probe.crash_message())?);
                    return Ok(());
                }
            };
            has_reported = true;
            if let Some(sampling) = &self.sampling {
                sampling.record(std::mem::take(&mut snapshot.samples));
            }
            probe.instruct(self.settings());
            let answered = snapshot.slots.values().all(|it| matches!(it, Reading::Devices(_)));
            if answered && snapshot.problems.is_empty() {
                last_healthy = Instant::now();
                history.restarts = 0;
            }
            self.report(VendorReport::Snapshot(snapshot));
            if last_healthy.elapsed()
                > FIRST_RESTART * 2u32.pow(history.restarts.min(MAX_DOUBLINGS))
            {
                *history = ProbeHistory { restarts: history.restarts + 1, crashes: Vec::new() };
                return Ok(());
            }
            // Libraries list the devices only at start, so a change on the bus needs a new probe.
            if scanned.elapsed() > RESCAN {
                scanned = Instant::now();
                if sysfs::accelerators(&self.host, self.vendor) != addresses {
                    history.crashes.clear();
                    return Ok(());
                }
            }
        }
    }

    fn settings(&self) -> ProbeSettings {
        let limits = self.sampling.as_ref().map(|sampling| sampling.limits.borrow().clone());
        ProbeSettings { period: *self.period.borrow(), limits: limits.unwrap_or_default() }
    }

    fn report(&self, report: VendorReport) {
        drop(self.reports.send((self.vendor, report)));
    }
}

/// A probe process, which is killed when this is dropped.
struct ProbeProcess {
    child: Child,
    messages: Receiver<Message>,
    /// Those that it was last given.
    settings: ProbeSettings,
}

impl ProbeProcess {
    fn spawn(supervisor: &Supervisor, history: &ProbeHistory) -> io::Result<Self> {
        let Supervisor { host, vendor, .. } = supervisor;
        let period = supervisor.settings().period;
        // This link still leads to the running binary after an upgrade has replaced the file.
        let mut child = Command::new("/proc/self/exe")
            .args(["probe", vendor.as_str(), &humantime::format_duration(period).to_string()])
            .args(history.crashing().map(|question| json!(question).to_string()))
            .args((!history.crashes.is_empty()).then_some("--after-crash"))
            .args(supervisor.sampling.as_ref().map(|_| "--usage"))
            .args(host.flags())
            .env("LD_LIBRARY_PATH", driver::loader_path(host, *vendor))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let (sender, messages) = mpsc::channel();
        thread::spawn(move || {
            let lines = output.split(b'\n').map_while(Result::ok);
            let mut messages = lines.filter_map(|line| serde_json::from_slice(&line).ok());
            messages.try_for_each(|message| sender.send(message).ok())
        });
        Ok(Self { child, messages, settings: ProbeSettings { period, limits: Vec::new() } })
    }

    fn instruct(&mut self, settings: ProbeSettings) {
        if let Some(input) = &mut self.child.stdin
            && settings != self.settings
        {
            // If it has died, the next read says so.
            drop(input.write_all(format!("{}\n", json!(settings)).as_bytes()));
            self.settings = settings;
        }
    }

    fn crash_message(&mut self) -> String {
        let status = self.child.wait().map_or_else(|error| error.to_string(), |it| it.to_string());
        format!("the vendor's library crashed ({status})")
    }
}

impl Drop for ProbeProcess {
    fn drop(&mut self) {
        drop(self.child.kill());
        // A process that is stuck in the kernel survives SIGKILL, so another thread waits for it.
        let pid = Pid::from_child(&self.child);
        thread::spawn(move || waitpid(Some(pid), WaitOptions::empty()));
    }
}
