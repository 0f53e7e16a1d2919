//! Zeroes the counts that a Node has kept from before its machine was reimaged.
//!
//! A kubelet with a fresh disk leaves those counts alone. It takes a resource that no plugin has
//! listed for a plain number, and so starts the pods that ask for it without a device.
//!
//! Registering such a name with no devices would zero it too. But if its real plugin were just
//! starting, the kubelet would drop that plugin along with us. A count that we write by mistake
//! lasts only until the kubelet's next report, and we write only once.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::FileTypeExt as _;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, ensure};
use kube::api::{Patch, PatchParams};
use serde_json::json;
use shardgate_core::resource::Kind;
use shardgate_core::vendor::Vendor;
use shardgate_k8s::api::call;
use shardgate_k8s::retry::{Backoff, Next, keep};
use shardgate_proto::KUBELET_SOCKET;
use tokio::sync::watch;

use crate::observe::assignments::known_resources;
use crate::observe::cluster::NodeAccess;
use crate::plan::{self, Plan};

/// Ends once it has succeeded, since a machine cannot be reimaged under a running plugin.
pub(crate) async fn zero_counts(
    access: NodeAccess,
    plugin_dir: PathBuf,
    mut plans: watch::Receiver<Arc<Plan>>,
) {
    if plans.wait_for(|plan| plan.is_complete).await.is_err() {
        return;
    }
    let failure = "cannot make sure that the Node counts only devices that are served";
    keep(failure, Backoff::default(), Vec::new(), || async {
        let ours = plan::resources(&plans.borrow().devices).into_keys().collect();
        attempt(&access, &plugin_dir, &ours).await?;
        Ok(Next::Never)
    })
    .await;
}

async fn attempt(
    access: &NodeAccess,
    plugin_dir: &Path,
    ours: &BTreeSet<String>,
) -> anyhow::Result<()> {
    let nodes = access.nodes();
    let Some(node) = call(nodes.get_opt(&access.node)).await? else { return Ok(()) };
    let mut stale = node.status.allocatable;
    stale.retain(|name, count| count.0 != "0" && counts_devices(name) && !ours.contains(name));
    if stale.is_empty() {
        return Ok(());
    }
    // The kubelet records a plugin's list before it reports the count, so we read in the other order.
    let served = served_resources(plugin_dir)?;
    stale.retain(|name, _| !served.contains(name));
    if stale.is_empty() {
        return Ok(());
    }
    // The kubelet would ignore a request for a name that the Node lacks, so the names stay.
    let zeroes = BTreeMap::from_iter(stale.keys().map(|name| (name, "0")));
    let patch = Patch::Merge(json!({
        "metadata": {"resourceVersion": node.metadata.resource_version},
        "status": {"capacity": zeroes, "allocatable": zeroes},
    }));
    call(nodes.patch_status(&access.node, &PatchParams::default(), &patch)).await?;
    tracing::info!(resources = ?stale.keys(), "zeroed the Node's counts that no plugin serves");
    Ok(())
}

/// Amounts such as `.sliced.units` are plain numbers, which some controller may have put there.
fn counts_devices(name: &str) -> bool {
    Vendor::of_resource(name).is_some_and(|vendor| {
        let kind = Kind::of(vendor.profile().base, name);
        !matches!(kind, Some(Kind::Need(_) | Kind::AnyPartition("units")))
    })
}

/// The resources whose counts the kubelet keeps up to date. It is an error if they are unknown.
fn served_resources(plugin_dir: &Path) -> anyhow::Result<BTreeSet<String>> {
    let shown = plugin_dir.display();
    let entries = fs::read_dir(plugin_dir).with_context(|| format!("cannot read {shown}"))?;
    let sockets =
        entries.flatten().filter(|entry| entry.file_type().is_ok_and(|it| it.is_socket()));
    let sockets = Vec::from_iter(sockets.map(|entry| entry.file_name()));
    ensure!(sockets.iter().any(|name| name == KUBELET_SOCKET), "no kubelet listens in {shown}");
    let known = known_resources(plugin_dir)?;
    ensure!(
        known.is_some() || sockets.len() == 1,
        "the kubelet has not yet recorded what the plugins in {shown} serve"
    );
    Ok(known.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn nothing_counts_as_unserved_while_a_plugin_could_be_serving_it() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path();
        assert!(served_resources(path).is_err());
        let _kubelet = UnixListener::bind(path.join(KUBELET_SOCKET)).unwrap();
        assert_eq!(served_resources(path).unwrap(), BTreeSet::new());
        let _other = UnixListener::bind(path.join("other.sock")).unwrap();
        assert!(served_resources(path).is_err());

        let checkpoint = path.join("kubelet_internal_checkpoint");
        fs::write(&checkpoint, "garbage").unwrap();
        assert!(served_resources(path).is_err());
        let data = json!({"PodDeviceEntries": null, "RegisteredDevices": {"amd.com/gpu": null}});
        fs::write(&checkpoint, json!({"Data": data}).to_string()).unwrap();
        assert_eq!(served_resources(path).unwrap(), ["amd.com/gpu".to_owned()].into());
    }
}
