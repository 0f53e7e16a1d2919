//! Retries ever more slowly, and logs each new error once.

use std::fmt::Display;
use std::time::Duration;

use backon::{BackoffBuilder as _, ExponentialBackoff, ExponentialBuilder};
use futures_util::StreamExt as _;
use futures_util::stream::{self, BoxStream};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_stream::wrappers::WatchStream;

use crate::api::ApiError;

/// An attempt costs an absent API server nothing, and a longer pause would outlast its return.
pub(crate) const LONGEST_PAUSE_IN_OUTAGE: Duration = Duration::from_secs(5);

/// When [`keep`] makes its next attempt, after one that succeeded.
pub enum Next {
    OnChange,
    /// After this long, or sooner on a change.
    Within(Duration),
    /// After the next pause of the back-off. This suits a write that a watch has yet to show, and
    /// slows two writers that undo each other's work.
    AfterPause,
    Never,
}

/// Yields whenever something that an attempt reads has changed.
pub type Changes = BoxStream<'static, ()>;

/// Keeps something true: makes an attempt now, and again whenever one of `inputs` changes.
///
/// An attempt that fails is also repeated after a pause, and logged under the message `failure`.
pub async fn keep<F: Future<Output = anyhow::Result<Next>>>(
    failure: &str,
    mut backoff: Backoff,
    inputs: Vec<Changes>,
    mut attempt: impl FnMut() -> F,
) {
    let mut changes = stream::select_all(inputs).chain(stream::pending());
    let mut last_error = LastError::default();
    loop {
        let outcome = attempt().await;
        let has_recovered = last_error.current().is_some() && outcome.is_ok();
        if let Some(error) = last_error.news(&outcome) {
            tracing::warn!(%error, "{failure}; trying again");
        }
        if has_recovered || matches!(outcome, Ok(Next::OnChange | Next::Within(_))) {
            backoff.reset();
        }
        match outcome {
            Ok(Next::OnChange) => _ = changes.next().await,
            Ok(Next::Within(limit)) => _ = timeout(limit, changes.next()).await,
            Ok(Next::AfterPause) => backoff.pause().await,
            Ok(Next::Never) => return,
            Err(error) => {
                let longest =
                    if is_outage(&error) { LONGEST_PAUSE_IN_OUTAGE } else { Duration::MAX };
                drop(timeout(backoff.next_pause().min(longest), changes.next()).await);
            }
        }
    }
}

fn is_outage(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| cause.downcast_ref().is_some_and(ApiError::is_outage))
}

/// The changes of `value` from now on.
pub fn changes<T: Clone + Send + Sync + 'static>(value: &watch::Receiver<T>) -> Changes {
    let mut value = value.clone();
    value.mark_unchanged();
    WatchStream::from_changes(value).map(drop).boxed()
}

/// Each pause is twice the one before, up to a limit.
pub struct Backoff {
    builder: ExponentialBuilder,
    pauses: ExponentialBackoff,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        let builder = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest);
        let builder = builder.without_max_times();
        Self { builder, pauses: builder.build() }
    }

    pub fn next_pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or_default()
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }

    pub fn reset(&mut self) {
        self.pauses = self.builder.build();
    }
}

impl Default for Backoff {
    /// From a second to a minute, which suits a call to the API server.
    fn default() -> Self {
        Self::new(Duration::from_secs(1), Duration::from_secs(60))
    }
}

/// Lets a loop log an error once, and not on every attempt.
#[derive(Debug, Default)]
pub struct LastError(Option<String>);

impl LastError {
    /// Records an outcome, and returns its error unless the previous outcome had the same error.
    pub fn news<T>(&mut self, outcome: &Result<T, impl Display>) -> Option<&str> {
        let earlier = self.0.take();
        self.0 = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if self.0 == earlier { None } else { self.current() }
    }

    /// Returns the error of the latest outcome, if it failed.
    pub fn current(&self) -> Option<&str> {
        self.0.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use futures_util::FutureExt as _;

    use super::*;

    #[tokio::test]
    async fn a_change_ends_every_wait_but_the_one_after_a_write() {
        const HOUR: Duration = Duration::from_secs(3600);
        let (input, receiver) = watch::channel(());
        let outcomes = [
            Ok(Next::OnChange),
            Err(anyhow::anyhow!("no")),
            Ok(Next::Within(HOUR)),
            Ok(Next::AfterPause),
        ];
        let mut outcomes = outcomes.into_iter();
        let attempts = std::cell::Cell::new(0);
        let attempt = || {
            attempts.set(attempts.get() + 1);
            ready(outcomes.next().unwrap_or(Ok(Next::Never)))
        };
        let mut kept =
            Box::pin(keep("", Backoff::new(HOUR, HOUR), vec![changes(&receiver)], attempt));
        for expected in [1, 2, 3, 4, 4] {
            assert_eq!(kept.as_mut().now_or_never(), None);
            assert_eq!(attempts.get(), expected);
            input.send_replace(());
        }
    }

    #[tokio::test]
    async fn an_outage_is_retried_within_seconds_however_long_the_back_off() {
        const HOUR: Duration = Duration::from_secs(3600);
        let mut outcomes = [Err(anyhow::Error::new(ApiError::Timeout).context("no"))].into_iter();
        let attempt = || ready(outcomes.next().unwrap_or(Ok(Next::Never)));
        let kept = keep("", Backoff::new(HOUR, HOUR), Vec::new(), attempt);
        timeout(LONGEST_PAUSE_IN_OUTAGE * 4, kept).await.unwrap();
    }

    #[tokio::test]
    async fn the_first_write_after_an_outage_has_the_shortest_pause() {
        let (input, receiver) = watch::channel(());
        let outage = (0..20).map(|_| Err(anyhow::anyhow!("no")));
        let mut outcomes = outage.chain([Ok(Next::AfterPause)]);
        let attempt = || {
            input.send_replace(());
            ready(outcomes.next().unwrap_or(Ok(Next::Never)))
        };
        let backoff = Backoff::new(Duration::from_millis(1), Duration::from_secs(60));
        let kept = keep("", backoff, vec![changes(&receiver)], attempt);
        timeout(Duration::from_secs(10), kept).await.unwrap();
    }
}
