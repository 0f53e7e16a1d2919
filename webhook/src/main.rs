use std::process::ExitCode;

use clap::{Parser, Subcommand};
use shardgate_daemon::process::{self, LogArgs};
use shardgate_webhook::{ServeArgs, Webhook, runtime};

/// Gives accelerator pods their runtime class and grace period, and drops their privilege
#[derive(Debug, Parser)]
#[command(version)]
struct WebhookCli {
    #[command(subcommand)]
    command: WebhookCommand,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(Debug, Subcommand)]
enum WebhookCommand {
    /// Answer admission reviews at POST /mutate, /validate, /validate-config and /validate-departure
    Serve(Box<ServeArgs>),
    /// Do nothing until killed; this is what a reservation runs
    #[command(hide = true)]
    Hold,
}

fn main() -> ExitCode {
    let WebhookCli { command, log } = WebhookCli::parse();
    log.init();
    process::exit(match command {
        WebhookCommand::Serve(args) => serve(*args),
        WebhookCommand::Hold => hold(),
    })
}

fn serve(args: ServeArgs) -> anyhow::Result<()> {
    runtime()?.block_on(async { Webhook::start(args).await?.run().await })
}

/// It outlasts SIGTERM, so that an evicted reservation keeps its device while the plugin retires it.
#[tokio::main(flavor = "current_thread")]
async fn hold() -> anyhow::Result<()> {
    process::shutdown_token()?;
    std::future::pending().await
}
