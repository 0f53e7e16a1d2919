//! Keeps a probe running for one vendor, while there is a sign of that vendor on the host.

use std::io::{self, BufRead as _, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use shardgate_core::reason::{Code, Reason};
use shardgate_core::vendor::Vendor;
use tokio::sync::mpsc::UnboundedSender;

use super::probe::{Message, Reading, Snapshot};
use super::{driver, sysfs};
use crate::host::Host;

/// Without its persistence daemon, NVIDIA's driver takes seconds to start each card.
const SILENCE: Duration = Duration::from_secs(60);
/// A probe with a lost card is replaced after this, as only a new one may see it healed.
const FIRST_RENEWAL: Duration = Duration::from_secs(30);
const MAX_DOUBLINGS: u32 = 4;
/// Between looks at the PCI bus, and between attempts at a driver that is not loaded.
const RESCAN: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Report {
    Snapshot(Snapshot),
    /// The vendor's devices or software are there, but cannot be used.
    Unavailable(Reason),
    Absent,
}

pub(super) struct Supervisor {
    pub(super) host: Host,
    pub(super) vendor: Vendor,
    pub(super) period: Duration,
    pub(super) reports: UnboundedSender<(Vendor, Report)>,
}

/// What one probe leaves to the next.
#[derive(Default)]
struct History {
    /// Since all was last well.
    renewals: u32,
    /// Slots that crash the library.
    deadly: Vec<u32>,
}

impl Supervisor {
    /// Runs until nobody listens.
    pub(super) fn run(self) {
        let mut history = History::default();
        // Our own loader may know of a library that we cannot see, so it gets one chance.
        let mut hopeful = true;
        while !self.reports.is_closed() {
            let cards = sysfs::accelerators(&self.host, self.vendor);
            let has_sign = !cards.is_empty() || driver::is_installed(&self.host, self.vendor);
            let outcome = (has_sign || hopeful).then(|| self.follow(&cards, &mut history));
            hopeful = matches!(outcome, Some(Ok(())));
            match outcome {
                Some(Ok(())) => {
                    thread::sleep(self.period);
                    continue;
                }
                Some(Err(cause)) if !cards.is_empty() => {
                    let cards = cards.join(", ");
                    self.report(Report::Unavailable(
                        Code::DriverMissing
                            .with(format!("waiting for the driver of {cards}: {cause}")),
                    ));
                }
                Some(Err(cause)) if has_sign => {
                    self.report(Report::Unavailable(Code::Unreadable.with(cause)))
                }
                Some(Err(_)) | None => self.report(Report::Absent),
            }
            thread::sleep(RESCAN);
        }
    }

    /// Passes on what one probe says. It is no error if a new probe should just take over.
    fn follow(&self, cards: &[String], history: &mut History) -> Result<(), String> {
        let spawned = Process::spawn(self, &history.deadly);
        let mut probe = spawned.map_err(|error| format!("cannot start a probe: {error}"))?;
        let (mut sound, mut scanned) = (Instant::now(), Instant::now());
        let (mut heard, mut asking) = (false, None);
        loop {
            let snapshot = match probe.messages.recv_timeout(SILENCE) {
                Ok(Message::Round(snapshot)) => snapshot,
                Ok(Message::Asking(slot)) => {
                    asking = Some(slot);
                    continue;
                }
                Ok(Message::Failed(cause)) => return Err(cause),
                Err(RecvTimeoutError::Timeout) => return Err("a driver call hangs".to_owned()),
                // One crash after good answers is not yet any card's fault.
                Err(RecvTimeoutError::Disconnected) if heard => return Ok(()),
                Err(RecvTimeoutError::Disconnected) => {
                    return asking
                        .map(|slot| history.deadly.push(slot))
                        .ok_or_else(|| probe.epitaph());
                }
            };
            heard = true;
            let answered = snapshot.slots.values().all(|it| matches!(it, Reading::Devices(_)));
            if answered && snapshot.problems.is_empty() {
                (sound, history.renewals) = (Instant::now(), 0);
            }
            self.report(Report::Snapshot(snapshot));
            if sound.elapsed() > FIRST_RENEWAL * 2u32.pow(history.renewals.min(MAX_DOUBLINGS)) {
                *history = History { renewals: history.renewals + 1, deadly: Vec::new() };
                return Ok(());
            }
            // Libraries list the devices once, when they start.
            if scanned.elapsed() > RESCAN {
                scanned = Instant::now();
                if sysfs::accelerators(&self.host, self.vendor) != cards {
                    history.deadly.clear();
                    return Ok(());
                }
            }
        }
    }

    fn report(&self, report: Report) {
        drop(self.reports.send((self.vendor, report)));
    }
}

/// Killed when dropped.
struct Process {
    child: Child,
    messages: Receiver<Message>,
}

impl Process {
    fn spawn(
        Supervisor { host, vendor, period, .. }: &Supervisor,
        deadly: &[u32],
    ) -> io::Result<Self> {
        // Unlike our path, this still leads to our own binary after an upgrade has replaced it.
        let mut child = Command::new("/proc/self/exe")
            .args(["probe", vendor.as_str(), &humantime::format_duration(*period).to_string()])
            .args(deadly.iter().map(u32::to_string))
            .args(host.flags())
            .env("LD_LIBRARY_PATH", driver::loader_path(host, *vendor))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let (sender, messages) = mpsc::channel();
        thread::spawn(move || {
            let lines = output.split(b'\n').map_while(Result::ok);
            lines
                .filter_map(|line| serde_json::from_slice(&line).ok())
                .try_for_each(|it| sender.send(it))
        });
        Ok(Self { child, messages })
    }

    fn epitaph(&mut self) -> String {
        let status = self.child.wait().map_or_else(|error| error.to_string(), |it| it.to_string());
        format!("the vendor's library crashed ({status})")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.kill());
        // A process that is stuck in the kernel outlives even that, so we must not wait for it.
        let pid = rustix::process::Pid::from_child(&self.child);
        thread::spawn(move || {
            rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::empty())
        });
    }
}
