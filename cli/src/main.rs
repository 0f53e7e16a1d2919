//! `kubectl shardgate`. Each command gathers what it needs, decides in plain functions, and prints.

mod cluster;
mod completion;
mod cordon;
mod doctor;
mod explain;
mod install;
mod output;
mod status;

use std::process::ExitCode;

use clap::{CommandFactory as _, Parser, Subcommand};

use self::cluster::Target;

/// Explains admission, shows who holds which card, and finds what is broken
#[derive(Debug, Parser)]
#[command(version, bin_name = "kubectl shardgate")]
#[command(after_help = "Exits with 1 on a finding, and with 2 if it could not look.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Cluster")]
    target: Target,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Show what would happen to a pod, and why
    Explain(explain::Args),
    /// Show who holds which card
    Status(status::Args),
    /// Find out why it does not work
    Doctor(doctor::Args),
    /// Stop offering a card; its pods keep running
    Cordon(cordon::Args),
    /// Offer a cordoned card again
    Uncordon(cordon::Args),
    /// Print a shell's completions for kubectl-shardgate
    Completion { shell: clap_complete::Shell },
}

/// Whether a command found something wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Fine,
    Finding,
}

impl Verdict {
    fn finding_if(found: bool) -> Self {
        if found { Self::Finding } else { Self::Fine }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match completion::words_from_kubectl() {
        Some(words) => completion::answer_kubectl(Cli::command(), &words),
        None => run(Cli::parse()).await,
    };
    match outcome {
        Ok(Verdict::Fine) => ExitCode::SUCCESS,
        Ok(Verdict::Finding) => ExitCode::from(1),
        Err(error) => {
            output::complain("error", &format!("{error:#}"));
            ExitCode::from(2)
        }
    }
}

async fn run(Cli { command, target }: Cli) -> anyhow::Result<Verdict> {
    match command {
        Command::Explain(args) => explain::run(args, &target).await,
        Command::Status(args) => status::run(args, &target).await,
        Command::Doctor(args) => doctor::run(args, &target).await,
        Command::Cordon(args) => cordon::run(args, &target, true).await,
        Command::Uncordon(args) => cordon::run(args, &target, false).await,
        Command::Completion { shell } => completion::script(Cli::command(), shell),
    }
}
