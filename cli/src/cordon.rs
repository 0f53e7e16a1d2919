//! `cordon` and `uncordon` edit the Node annotation that the plugin follows.

use std::collections::BTreeMap;

use anyhow::ensure;
use kube::ResourceExt as _;
use serde_json::json;
use shardgate_core::node::{CORDON, CORDON_REASONS, entries};
use shardgate_core::resource::is_name_part;
use shardgate_core::status::{DeviceStatus, PluginStatus};
use shardgate_core::text::{clipped, printable};
use shardgate_k8s::node;
use shardgate_k8s::objects::Node;

use crate::cluster::ClusterTarget;
use crate::device::{DeviceArgs, check_node_name, find, is_called};
use crate::exit::Exit;
use crate::install::Install;
use crate::output;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CordonEdit<'a> {
    /// With the reason to record, if any.
    Cordon(Option<&'a str>),
    Uncordon,
}

pub(crate) async fn run(
    args: DeviceArgs,
    target: &ClusterTarget,
    change: CordonEdit<'_>,
) -> anyhow::Result<Exit> {
    let DeviceArgs { node, device: typed } = &args;
    check_node_name(node)?;
    let install = Install::require(&target.connect().await?, target).await?;
    let pod = install.pods::<PluginStatus>("plugin", Some(node)).await?.pop();
    let devices = pod.and_then(|it| it.status.ok()).map(|it| it.devices);
    let changed = apply(&install, node, devices.as_deref(), typed, change).await?;
    if devices.is_none() {
        let warning = format!("no plugin on {node} answers, so the device's name was not checked");
        output::complain("warning", &warning);
    }
    let already = if changed { "" } else { "already " };
    let state = if change == CordonEdit::Uncordon { "uncordoned" } else { "cordoned" };
    output::print(&format!("node/{node} device {} {already}{state}\n", printable(typed)))?;
    Ok(Exit::Fine)
}

/// Returns whether that changed the Node. `devices` is `None` if the plugin did not answer.
pub(crate) async fn apply(
    install: &Install,
    node: &str,
    devices: Option<&[DeviceStatus]>,
    typed: &str,
    change: CordonEdit<'_>,
) -> anyhow::Result<bool> {
    let decide = |found: Node| {
        let before = entries(found.annotations().get(CORDON).map_or("", String::as_str));
        let after = edit(&before, devices, typed, change != CordonEdit::Uncordon)?;
        let earlier = reasons(found.annotations());
        let mut reasons = earlier.clone();
        let uuid = find(devices.unwrap_or_default(), typed).map_or(typed, |device| &device.uuid);
        match change {
            CordonEdit::Cordon(None) => {}
            CordonEdit::Cordon(Some(reason)) => {
                _ = reasons.insert(uuid.to_owned(), clipped(reason, 1000).to_owned())
            }
            CordonEdit::Uncordon => reasons.retain(|key, _| !key.eq_ignore_ascii_case(uuid)),
        }
        let annotations = json!({
            CORDON: (!after.is_empty()).then(|| after.join(",")),
            CORDON_REASONS: (!reasons.is_empty()).then(|| json!(reasons).to_string()),
        });
        Ok((after != before || reasons != earlier)
            .then(|| json!({"metadata": {"annotations": annotations}})))
    };
    node::edit(&install.client, node, decide).await
}

/// Why each of a Node's devices was drained, by UUID.
pub(crate) fn reasons(annotations: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    annotations
        .get(CORDON_REASONS)
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default()
}

/// Returns the annotation's new entries, with a device as its UUID because indexes can change.
/// `devices` is `None` if the plugin did not answer.
fn edit(
    entries: &[String],
    devices: Option<&[DeviceStatus]>,
    typed: &str,
    cordon: bool,
) -> anyhow::Result<Vec<String>> {
    let mut entries = entries.to_vec();
    let is_entry = entries.iter().any(|it| it.eq_ignore_ascii_case(typed));
    let all = devices.unwrap_or_default();
    let device = match find(all, typed) {
        Ok(device) => device,
        _ if is_entry && !cordon => {
            entries.retain(|it| !it.eq_ignore_ascii_case(typed));
            return Ok(entries);
        }
        _ if devices.is_none() && is_name_part(typed) => {
            ensure!(
                cordon || entries.is_empty(),
                "no plugin can say which device that is; name one of: {}",
                entries.join(", ")
            );
            entries.extend((cordon && !is_entry).then(|| typed.to_owned()));
            return Ok(entries);
        }
        Err(error) => return Err(error),
    };
    if !cordon {
        // An index also stands for other vendors' devices, which stay cordoned.
        let dropped = Vec::from_iter(entries.extract_if(.., |entry| is_called(device, entry)));
        let others = all
            .iter()
            .filter(|other| *other != device && dropped.iter().any(|name| is_called(other, name)));
        entries.extend(others.map(|it| it.uuid.clone()));
    } else if !entries.iter().any(|entry| is_called(device, entry)) {
        entries.push(device.uuid.clone());
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edits_only_the_device_that_is_meant() {
        let device = |(vendor, index, uuid): (&str, u32, &str)| DeviceStatus {
            vendor: vendor.into(),
            index,
            uuid: uuid.into(),
            ..DeviceStatus::default()
        };
        let devices = [("nvidia", 0, "A"), ("nvidia", 1, "B"), ("amd", 0, "C")].map(device);
        let cases = [
            ("", true, "1", true, "B"),
            ("C", true, "nvidia/0", true, "C,A"),
            ("1", true, "b", true, "1"),
            ("1,A", true, "B", false, "A"),
            ("0", true, "amd/0", false, "A"),
            ("gone,B", true, "gone", false, "B"),
            ("", true, "0", true, "write nvidia/0"),
            ("", true, "7", true, "which has nvidia/0 (A), nvidia/1 (B), amd/0 (C)"),
            ("A", false, "7", true, "A,7"),
            ("A", false, "0", false, "name one of: A"),
            ("", false, "1,2", true, "none that is known"),
        ];
        for (before, answers, typed, cordon, expected) in cases {
            match edit(&entries(before), answers.then_some(&devices), typed, cordon) {
                Ok(after) => assert_eq!(after.join(","), expected),
                Err(error) => assert!(
                    expected.contains(' ') && error.to_string().contains(expected),
                    "{error}"
                ),
            }
        }
    }
}
