//! `clear-fault` tells the plugin that a device which needed a reset has had one.

use anyhow::bail;
use kube::ResourceExt as _;
use serde_json::json;
use shardgate_core::node::{CLEARED_FAULTS, entries};
use shardgate_core::status::DeviceStatus;
use shardgate_core::text::printable;
use shardgate_k8s::node;
use shardgate_k8s::objects::Node;

use crate::cluster::ClusterTarget;
use crate::device::{DeviceArgs, check_node_name, find, qualified_name};
use crate::exit::Exit;
use crate::install::Install;
use crate::output;

pub(crate) async fn run(
    DeviceArgs { node, device }: DeviceArgs,
    target: &ClusterTarget,
) -> anyhow::Result<Exit> {
    check_node_name(&node)?;
    let install = Install::require(&target.connect().await?, target).await?;
    let devices = install.devices(&node).await?;
    let device = find(&devices, &device)?;
    let name = printable(&qualified_name(device));
    let id = match device {
        DeviceStatus { fault_id: Some(id), .. } => id,
        DeviceStatus { fault: Some(fault), .. } => {
            bail!(
                "{name} has no fault that can be cleared; it returns by itself once this has passed: {fault}"
            )
        }
        DeviceStatus { .. } => {
            output::print(&format!("node/{node} device {name} has no fault\n"))?;
            return Ok(Exit::Fine);
        }
    };
    let decide = |found: Node| {
        let mut cleared =
            entries(found.annotations().get(CLEARED_FAULTS).map_or("", String::as_str));
        // An ID that the plugin no longer reports has done its work.
        cleared
            .retain(|old| old != id && devices.iter().any(|it| it.fault_id.as_ref() == Some(old)));
        cleared.push(id.clone());
        Ok(Some(json!({"metadata": {"annotations": {CLEARED_FAULTS: cleared.join(",")}}})))
    };
    node::edit(&install.client, &node, decide).await?;
    output::print(&format!("node/{node} device {name} cleared\n"))?;
    Ok(Exit::Fine)
}
