//! `shardgate-plugin supervise` keeps a second `serve` ready, for the moment that the first crashes.
//!
//! The kubelet takes over a second to restart a container, and fails every pod that arrives
//! meanwhile. A spare has its watches and devices already, so it only has to register.

use std::io::{self, Read as _, Write as _};
use std::os::unix::process::CommandExt as _;
use std::process::{ChildStdin, Command, Stdio};
use std::time::Duration;
use std::{env, iter, thread};

use anyhow::{Context as _, ensure};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, wait};
use shardgate_daemon::process::shutdown_token;
use shardgate_k8s::retry::Backoff;
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use crate::observe::discovery::Source;

/// Rust's exit code for a panic.
const PANIC: i32 = 101;
/// A crash sooner than this after a start counts towards [`MAX_QUICK_CRASHES`].
const STEADY: Duration = Duration::from_secs(5);
/// After this many in a row, the container ends, so that the kubelet backs off and shows that.
const MAX_QUICK_CRASHES: u32 = 3;

/// One `serve`, which waits for a byte on its standard input.
struct Server {
    pid: Pid,
    input: ChildStdin,
}

/// Returns only on an error. Otherwise the process exits as the last `serve` did.
pub(super) async fn run() -> anyhow::Result<()> {
    let shutdown = shutdown_token()?;
    let mut exits = unix::signal(SignalKind::child()).context("cannot handle SIGCHLD")?;
    let mut serving = Server::start()?.promoted();
    let mut since = Instant::now();
    let mut quick_crashes = 0;
    let mut spare: Option<Server> = None;
    // The first pause leaves the processors to the process that is starting to serve.
    let mut backoff = Backoff::default();
    let mut spare_due = since + backoff.next_pause();
    let mut is_stopping = false;
    loop {
        tokio::select! {
            _ = exits.recv() => {}
            () = shutdown.cancelled(), if !is_stopping => {
                is_stopping = true;
                spare = None;
                serving.terminate();
            }
            () = sleep_until(spare_due), if spare.is_none() && !is_stopping => {
                spare = Some(Server::start()?);
            }
        }
        // As a container's first process, we also inherit the probes of a server that has crashed.
        for (pid, status) in iter::from_fn(|| wait(WaitOptions::NOHANG).ok().flatten()) {
            if spare.take_if(|spare| spare.pid == pid).is_some() {
                spare_due = Instant::now() + backoff.next_pause();
            } else if pid == serving.pid {
                // It has stopped, or has reported an error that a spare would have too.
                if let Some(code) = status.exit_status().filter(|code| *code != PANIC) {
                    std::process::exit(code);
                }
                quick_crashes = if since.elapsed() < STEADY { quick_crashes + 1 } else { 0 };
                let cause = describe(status);
                ensure!(!is_stopping && quick_crashes < MAX_QUICK_CRASHES, "the plugin {cause}");
                serving = spare.take().map_or_else(Server::start, Ok)?.promoted();
                tracing::warn!("the plugin {cause}; its spare takes over");
                since = Instant::now();
                backoff.reset();
                spare_due = since + backoff.next_pause();
            }
        }
    }
}

/// Keeps the devices current meanwhile. Returns `false` if the spare is no longer needed.
pub(super) async fn await_promotion(source: &mut Source) -> bool {
    let (sender, mut word) = oneshot::channel();
    thread::spawn(|| sender.send(io::stdin().read_exact(&mut [0]).is_ok()));
    loop {
        tokio::select! {
            word = &mut word => return word == Ok(true),
            () = source.idle() => {}
        }
    }
}

impl Server {
    /// It gets our own flags.
    fn start() -> anyhow::Result<Self> {
        let mut args = env::args_os();
        let mut command = Command::new("/proc/self/exe");
        command.arg0(args.next().unwrap_or_default());
        command.args(args.by_ref().take_while(|arg| arg != "supervise"));
        command.args(["serve", "--spare"]).args(args).stdin(Stdio::piped());
        // A slow write moves the worker to another thread, and glibc would give each its own heap.
        command.env("MALLOC_ARENA_MAX", "1");
        let mut child = command.spawn().context("cannot start the plugin")?;
        let input = child.stdin.take().context("the plugin has no input")?;
        Ok(Self { pid: Pid::from_child(&child), input })
    }

    /// If it has died, we hear of that as of any other crash.
    fn promoted(mut self) -> Self {
        drop(self.input.write_all(b"\n"));
        self
    }

    fn terminate(&self) {
        _ = kill_process(self.pid, Signal::TERM);
    }
}

fn describe(status: WaitStatus) -> String {
    match status.terminating_signal() {
        Some(signal) => format!("was killed by signal {signal}"),
        None => "has panicked".to_owned(),
    }
}
