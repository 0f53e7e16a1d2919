//! `version` shows the release of this program, and of each server that runs in the cluster.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardgate_core::text::count;

use crate::cluster::ClusterTarget;
use crate::exit::Exit;
use crate::install::{Install, ServerPod};
use crate::output::{OutputFormat, PLAIN, Page};

const UNKNOWN: &str = "unknown";

#[derive(Debug, clap::Args)]
pub(crate) struct VersionArgs {
    /// Show only this program's version, and ask no cluster
    #[arg(long)]
    client: bool,

    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: OutputFormat,
}

#[derive(Serialize)]
struct Versions {
    client: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    webhook: Option<PodsByVersion>,
    #[serde(skip_serializing_if = "Option::is_none")]
    plugin: Option<PodsByVersion>,
}

type PodsByVersion = BTreeMap<String, usize>;

/// The part of either server's status that we read.
#[derive(Deserialize)]
struct ServerVersion {
    version: String,
}

/// As kubectl does, it prints its own version even if the cluster does not answer.
pub(crate) async fn run(args: VersionArgs, target: &ClusterTarget) -> anyhow::Result<Exit> {
    let mut versions = Versions { client: env!("CARGO_PKG_VERSION"), webhook: None, plugin: None };
    let outcome = if args.client { Ok(()) } else { versions.ask_servers(target).await };
    args.output.print(&versions, Versions::describe)?;
    outcome?;
    let mut servers = versions.webhook.iter().chain(&versions.plugin);
    Ok(Exit::finding_if(servers.any(|pods| pods.contains_key(UNKNOWN))))
}

impl Versions {
    async fn ask_servers(&mut self, target: &ClusterTarget) -> anyhow::Result<()> {
        let install = Install::require(&target.connect().await?, target).await?;
        let (webhooks, plugins) =
            tokio::try_join!(install.pods("webhook", None), install.pods("plugin", None))?;
        self.webhook = Some(by_version(webhooks));
        self.plugin = Some(by_version(plugins));
        Ok(())
    }

    fn describe(&self, page: &mut Page) {
        page.line([(PLAIN, "Client Version: "), (PLAIN, self.client)]);
        for (label, pods) in
            [("Webhook Version: ", &self.webhook), ("Plugin Version: ", &self.plugin)]
        {
            let Some(pods) = pods else { continue };
            let each =
                pods.iter().map(|(version, pods)| format!("{version} ({})", count(*pods, "pod")));
            let text =
                if pods.is_empty() { "none runs".into() } else { Vec::from_iter(each).join(", ") };
            page.line([(PLAIN, label), (PLAIN, &*text)]);
        }
    }
}

fn by_version(pods: Vec<ServerPod<ServerVersion>>) -> PodsByVersion {
    let mut counts = PodsByVersion::new();
    for pod in pods {
        *counts.entry(pod.status.map_or(UNKNOWN.to_owned(), |it| it.version)).or_default() += 1;
    }
    counts
}
