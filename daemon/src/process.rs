//! Sets up a process's log, handles its signals and reports its exit.

use std::io::IsTerminal as _;
use std::process::ExitCode;

use anyhow::Context as _;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::Layer as _;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt as _;
use tracing_subscriber::util::SubscriberInitExt as _;

#[derive(Debug, clap::Args)]
pub struct LogArgs {
    /// The least severe messages to log: error, warn, info or debug
    #[arg(
        long,
        global = true,
        env = "SHARDGATE_LOG_LEVEL",
        default_value = "info",
        value_name = "LEVEL"
    )]
    log_level: LevelFilter,

    /// The form of log lines
    #[arg(
        long,
        global = true,
        env = "SHARDGATE_LOG_FORMAT",
        default_value = "text",
        value_name = "FORMAT"
    )]
    log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogArgs {
    /// Sends the log to standard error.
    pub fn init(&self) {
        // Libraries stay silent: we report their errors once, with a remedy, and their
        // debug output can hold request bodies.
        let ours = Targets::new().with_target("shardgate", self.log_level);
        let lines =
            tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
        let lines = match self.log_format {
            LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines.with_filter(ours)).init();
    }
}

/// Returns a token that is cancelled by SIGTERM or SIGINT.
pub fn shutdown_token() -> anyhow::Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot handle SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot handle SIGINT")?;
    let token = CancellationToken::new();
    let cancel = token.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("shutting down");
        cancel.cancel();
    });
    Ok(token)
}

/// Returns a token that is cancelled by a panic in any task, which tokio would otherwise outlive.
pub fn panic_token() -> CancellationToken {
    let token = CancellationToken::new();
    let cancel = token.clone();
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        cancel.cancel();
    }));
    token
}

/// Prints an error with its causes on one line, and never a backtrace.
pub fn exit(result: anyhow::Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn a_panic_in_a_detached_task_is_noticed() {
        let panicked = super::panic_token();
        assert!(tokio::spawn(async { panic!("out of bounds") }).await.is_err());
        assert!(panicked.is_cancelled());
    }
}
