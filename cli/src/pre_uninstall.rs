//! `pre-uninstall` stops the plugin while it still has its permissions, and lifts any taint that
//! is left. The chart runs it as a hook.

use std::time::{Duration, Instant};

use anyhow::Context as _;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::api::DeleteParams;
use kube::{Api, ResourceExt as _};
use shardgate_core::node::TAINT;
use shardgate_k8s::api::call;
use shardgate_k8s::node::{has_taint, set_taint};
use shardgate_k8s::objects::Node;

use crate::cluster::{ClusterTarget, all, get};
use crate::exit::Exit;
use crate::install::{DAEMON_SET, Install};
use crate::output;

/// A little more than the plugin's grace period. The pod of a node that is down never ends.
const EXIT_TIMEOUT: Duration = Duration::from_secs(70);

pub(crate) async fn run(target: &ClusterTarget) -> anyhow::Result<Exit> {
    let client = target.connect().await?;
    if let Some(install) = Install::find(&client, target).await? {
        stop_plugin(Api::namespaced(client.clone(), &install.namespace)).await?;
    }
    for node in all::<Node>(&client).await?.into_iter().filter(has_taint) {
        let name = node.name_any();
        set_taint(&client, &name, false).await.with_context(|| format!("cannot untaint {name}"))?;
        output::print(&format!("node/{name} untainted\n"))?;
    }
    output::print(&format!("No node has the taint {TAINT}. Shardgate can be removed.\n"))?;
    Ok(Exit::Fine)
}

async fn stop_plugin(daemon_sets: Api<DaemonSet>) -> anyhow::Result<()> {
    if get(daemon_sets.clone(), DAEMON_SET).await?.is_none() {
        return Ok(());
    }
    output::progress("Stopping the plugin; this takes about 20 seconds.");
    let deleted = call(daemon_sets.delete(DAEMON_SET, &DeleteParams::foreground())).await;
    deleted.with_context(|| format!("cannot delete DaemonSet {DAEMON_SET}"))?;
    let began = Instant::now();
    while get(daemon_sets.clone(), DAEMON_SET).await?.is_some() {
        if began.elapsed() > EXIT_TIMEOUT {
            output::complain(
                "warning",
                "some of the plugin's pods have not ended; is a node down?",
            );
            break;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}
