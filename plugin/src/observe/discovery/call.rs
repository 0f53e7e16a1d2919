//! A driver call on its own thread, so that we can stop waiting for it.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

/// Calls run one at a time, as not every library is thread-safe. After this long, the next one
/// starts anyway.
pub(super) const TURN: Duration = Duration::from_secs(2);
/// A call that takes this long has hung.
pub(super) const DEADLINE: Duration = Duration::from_secs(8);

/// At most one is running.
pub(super) struct Call<T>(Option<(Receiver<T>, Instant)>);

impl<T> Default for Call<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Send + 'static> Call<T> {
    /// Starts `call` unless the previous one is still running, and waits until it has had its
    /// `turn`. The error is the time it has run.
    pub(super) fn poll(
        &mut self,
        turn: Duration,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Duration> {
        let (answer, started) = self.0.take().unwrap_or_else(|| {
            let (sender, answer) = mpsc::channel();
            thread::spawn(move || drop(sender.send(call())));
            (answer, Instant::now())
        });
        let value = answer.recv_timeout(turn.saturating_sub(started.elapsed()));
        value.map_err(|_| self.0.insert((answer, started)).1.elapsed())
    }
}

impl<T: Send + 'static> Call<anyhow::Result<T>> {
    /// Like `poll`, but a hang is one more error. There is no answer while the call is only slow.
    pub(super) fn ask(
        &mut self,
        turn: Duration,
        call: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<Option<T>> {
        match self.poll(turn, call) {
            Ok(answer) => answer.map(Some),
            Err(waited) if waited < DEADLINE => Ok(None),
            Err(_) => anyhow::bail!("a driver call hangs"),
        }
    }
}
