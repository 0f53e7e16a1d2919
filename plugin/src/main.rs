use std::process::ExitCode;

use clap::Parser;
use shardgate_daemon::process::{self, LogArgs};
use shardgate_plugin::Command;

/// Offers a node's GPUs and NPUs to the kubelet, whole or shared
#[derive(Debug, Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    log: LogArgs,
}

// The main thread reads files and may block, so a separate worker answers the kubelet.
#[tokio::main(worker_threads = 1)]
async fn main() -> ExitCode {
    let Cli { command, log } = Cli::parse();
    log.init();
    process::exit(command.run().await)
}
