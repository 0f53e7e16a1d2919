//! `kubectl shardgate`. Each command gathers what it needs, decides in plain functions, and prints.

mod admitted;
mod capacity;
mod clear_fault;
mod cluster;
mod completion;
mod cordon;
mod device;
mod doctor;
mod drain;
mod exit;
mod explain;
mod hook;
mod input;
mod install;
mod output;
mod own;
mod port_forward;
mod pre_uninstall;
mod scheduling;
mod smoke_test;
mod snapshot;
mod status;
mod top;
mod validate;
mod version;

use std::process::ExitCode;

use clap::{CommandFactory as _, Parser, Subcommand};

use self::cluster::ClusterTarget;
use self::cordon::CordonEdit;
use self::exit::Exit;

/// Explains admission, shows who holds which device, and finds what is broken
#[derive(Debug, Parser)]
#[command(version, bin_name = "kubectl shardgate")]
#[command(after_help = "Exits with 1 if it finds a problem, and with 2 if it cannot run.")]
struct KubectlCli {
    #[command(subcommand)]
    command: KubectlCommand,
    #[command(flatten, next_help_heading = "Cluster")]
    target: ClusterTarget,
    /// The name of the chart's hook that runs this command
    #[arg(long, global = true, hide = true, requires = "shardgate_namespace")]
    hook: Option<String>,
}

#[derive(Debug, Subcommand)]
enum KubectlCommand {
    /// Show what would happen to a manifest, or why a pod or workload waits
    Explain(explain::Args),
    /// Show how much room is left, and what waits
    Capacity(capacity::CapacityArgs),
    /// Show who holds which device
    Status(status::StatusArgs),
    /// Show what pods or devices really use
    Top(top::TopArgs),
    /// Check the installation, and suggest a remedy for each problem
    Doctor(doctor::DoctorArgs),
    /// Check a configuration, and show what it would change on which nodes
    Validate(validate::ValidateArgs),
    /// Run a small pod for each resource on offer, and check what it sees
    SmokeTest(smoke_test::SmokeTestArgs),
    /// Stop offering a device; its pods keep running
    Cordon(device::DeviceArgs),
    /// Cordon devices and evict their holders, within their disruption budgets
    Drain(drain::DrainArgs),
    /// Offer a cordoned device again
    Uncordon(device::DeviceArgs),
    /// Offer a device again that needed a reset, and has had one
    ClearFault(device::DeviceArgs),
    /// Delete the plugin and clean up the Nodes, so that Shardgate can be removed
    PreUninstall(pre_uninstall::PreUninstallArgs),
    /// Show the version of this program, and of the servers
    Version(version::VersionArgs),
    /// Print a shell's completions for kubectl-shardgate
    Completion { shell: clap_complete::Shell },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match completion::words_from_kubectl() {
        Some(words) => completion::answer_kubectl(KubectlCli::command(), &words),
        None => run(KubectlCli::parse()).await,
    };
    match outcome {
        Ok(exit) => ExitCode::from(exit as u8),
        Err(error) => {
            output::complain("error", &format!("{error:#}"));
            ExitCode::from(2)
        }
    }
}

async fn run(KubectlCli { command, target, hook }: KubectlCli) -> anyhow::Result<Exit> {
    target.apply_timeout();
    if let Some(name) = hook
        && hook::remove_if_applied(&name, &target).await?
    {
        return Ok(Exit::Fine);
    }
    match command {
        KubectlCommand::Explain(args) => explain::run(args, &target).await,
        KubectlCommand::Capacity(args) => capacity::run(args, &target).await,
        KubectlCommand::Version(args) => version::run(args, &target).await,
        KubectlCommand::Status(args) => status::run(args, &target).await,
        KubectlCommand::Top(args) => top::run(args, &target).await,
        KubectlCommand::Drain(args) => drain::run(args, &target).await,
        KubectlCommand::Doctor(args) => doctor::run(args, &target).await,
        KubectlCommand::Validate(args) => validate::run(args, &target).await,
        KubectlCommand::PreUninstall(args) => pre_uninstall::run(args, &target).await,
        KubectlCommand::Cordon(args) => cordon::run(args, &target, CordonEdit::Cordon(None)).await,
        KubectlCommand::Uncordon(args) => cordon::run(args, &target, CordonEdit::Uncordon).await,
        KubectlCommand::ClearFault(args) => clear_fault::run(args, &target).await,
        KubectlCommand::SmokeTest(args) => smoke_test::run(args, &target).await,
        KubectlCommand::Completion { shell } => completion::script(KubectlCli::command(), shell),
    }
}
