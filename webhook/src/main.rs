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
    /// Answer admission reviews at POST /mutate, /validate and /validate-config
    Serve(ServeArgs),
}

fn main() -> ExitCode {
    let WebhookCli { command: WebhookCommand::Serve(args), log } = WebhookCli::parse();
    log.init();
    process::exit(serve(args))
}

fn serve(args: ServeArgs) -> anyhow::Result<()> {
    runtime()?.block_on(async { Webhook::start(args).await?.run().await })
}
