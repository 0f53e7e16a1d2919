//! `pre-uninstall` stops the servers while they still have their permissions, and removes what they
//! have written on the Nodes. The chart runs it as a hook.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use futures_util::{StreamExt as _, TryStreamExt as _, stream};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt as _};
use serde_json::json;
use shardgate_core::hold::HOLDS;
use shardgate_core::node::{INJECTION, TAINT, is_device_label};
use shardgate_core::reservation::DYNAMIC_DEVICES;
use shardgate_core::resource::MEMORY_COUNTER;
use shardgate_k8s::api::{call, merge_patch};
use shardgate_k8s::claims::stranded;
use shardgate_k8s::node::{has_taint, set_taint};
use shardgate_k8s::objects::Node;
use shardgate_k8s::watch::ApiObject;

use crate::cluster::{ClusterTarget, all, get};
use crate::exit::Exit;
use crate::install::{DAEMON_SET, Install};
use crate::output;

const DEPLOYMENT: &str = "shardgate-webhook";
/// A little more than each server's grace period. The pod of a node that is down never ends.
const PLUGIN_TIMEOUT: Duration = Duration::from_secs(70);
const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(150);
const PARALLEL_CALLS: usize = 16;

#[derive(Debug, clap::Args)]
pub(crate) struct PreUninstallArgs {
    /// Also delete the webhook, and remove what it has written on the Nodes
    #[arg(long)]
    all: bool,
}

pub(crate) async fn run(args: PreUninstallArgs, target: &ClusterTarget) -> anyhow::Result<Exit> {
    let client = target.connect().await?;
    if let Some(install) = Install::find(&client, target).await? {
        let daemon_sets = Api::<DaemonSet>::namespaced(client.clone(), &install.namespace);
        if get(daemon_sets.clone(), DAEMON_SET).await?.is_some() {
            let found = stranded(&client, |_| true).await.context("cannot look for claims")?;
            if let Some(problem) = found {
                output::complain("error", &problem.context("nothing was removed").to_string());
                return Ok(Exit::Finding);
            }
            output::progress("Stopping the plugin; this takes about 20 seconds.");
            stop(daemon_sets, DAEMON_SET, PLUGIN_TIMEOUT).await?;
        }
        if args.all {
            stop(
                Api::<Deployment>::namespaced(client.clone(), &install.namespace),
                DEPLOYMENT,
                WEBHOOK_TIMEOUT,
            )
            .await?;
        }
    }
    let cleanings = stream::iter(all::<Node>(&client).await?).map(async |node| {
        let name = node.name_any();
        clean(&client, node, args.all).await.with_context(|| format!("cannot clean node/{name}"))
    });
    cleanings.buffer_unordered(PARALLEL_CALLS).try_collect::<()>().await?;
    output::print(&format!("No node has the taint {TAINT}. Shardgate can be removed.\n"))?;
    Ok(Exit::Fine)
}

async fn stop<K: ApiObject>(api: Api<K>, name: &str, limit: Duration) -> anyhow::Result<()> {
    if let Err(error) = call(api.delete(name, &DeleteParams::foreground())).await
        && error.code() != Some(404)
    {
        return Err(error).with_context(|| format!("cannot delete {} {name}", K::kind(&())));
    }
    let began = Instant::now();
    while get(api.clone(), name).await?.is_some() {
        if began.elapsed() > limit {
            output::complain(
                "warning",
                &format!("some pods of {name} have not ended; is a node down?"),
            );
            break;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}

/// Cordons stay, so that a later installation does not offer a device that was taken out.
async fn clean(client: &Client, node: Node, without_webhook: bool) -> anyhow::Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let name = node.name_any();
    if has_taint(&node) {
        set_taint(client, &name, false).await?;
        output::print(&format!("node/{name} untainted\n"))?;
    }
    let labels = removal(node.labels(), is_device_label);
    let annotations = removal(node.annotations(), |key| {
        [INJECTION, DYNAMIC_DEVICES].contains(&key) || without_webhook && key == HOLDS
    });
    if !labels.is_empty() || !annotations.is_empty() {
        let patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
        merge_patch(&nodes, &name, patch).await?;
    }
    if without_webhook && node.status.capacity.contains_key(MEMORY_COUNTER) {
        let none = json!({MEMORY_COUNTER: null});
        let patch = Patch::Merge(json!({"status": {"capacity": none, "allocatable": none}}));
        call(nodes.patch_status(&name, &PatchParams::default(), &patch)).await?;
    }
    Ok(())
}

/// The merge patch that removes some keys of a map.
fn removal(map: &BTreeMap<String, String>, is_ours: impl Fn(&str) -> bool) -> BTreeMap<&str, ()> {
    map.keys().filter(|key| is_ours(key)).map(|key| (key.as_str(), ())).collect()
}
