//! `cordon` and `uncordon` edit the Node annotation that the plugin follows.

use anyhow::{bail, ensure};
use kube::ResourceExt as _;
use serde_json::json;
use shardgate_core::node::{CORDON, cordoned};
use shardgate_core::resource::{is_dns_subdomain, is_name_part};
use shardgate_core::status::{Device, Plugin};
use shardgate_core::text::{printable, quoted};
use shardgate_daemon::node;
use shardgate_daemon::objects::Node;

use crate::cluster::Target;
use crate::install::Install;
use crate::outcome::Outcome;
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The node that has the device
    node: String,
    /// A UUID, an index, or <vendor>/<index>
    device: String,
}

pub(crate) async fn run(args: Args, target: &Target, cordon: bool) -> anyhow::Result<Outcome> {
    let Args { node, device: typed } = &args;
    ensure!(is_dns_subdomain(node), "{} is not a valid node name", quoted(node));
    let install = Install::require(&target.connect().await?, target).await?;
    let pod = install.pods::<Plugin>("plugin", Some(node)).await?.pop();
    let devices = pod.and_then(|it| it.status.ok()).map(|it| it.devices);
    let decide = |found: Node| {
        let before = cordoned(found.annotations().get(CORDON).map_or("", String::as_str));
        let after = edit(&before, devices.as_deref(), typed, cordon)?;
        let value = Some(after.join(",")).filter(|it| !it.is_empty());
        Ok((after != before).then(|| json!({"metadata": {"annotations": {CORDON: value}}})))
    };
    let changed = node::edit(&install.client, node, decide).await?;
    if devices.is_none() {
        let warning = format!("no plugin on {node} answers, so the device's name was not checked");
        output::complain("warning", &warning);
    }
    let already = if changed { "" } else { "already " };
    let state = if cordon { "cordoned" } else { "uncordoned" };
    output::print(&format!("node/{node} device {} {already}{state}\n", printable(typed)))?;
    Ok(Outcome::Fine)
}

/// Returns the annotation's new entries, with a device as its UUID because indexes can change.
/// `devices` is `None` if the plugin did not answer.
fn edit(
    entries: &[String],
    devices: Option<&[Device]>,
    typed: &str,
    cordon: bool,
) -> anyhow::Result<Vec<String>> {
    let mut entries = entries.to_vec();
    let is_entry = entries.iter().any(|it| it.eq_ignore_ascii_case(typed));
    let all = devices.unwrap_or_default();
    let is_meant = |device: &&Device| names(device, typed) || qualified_name(device) == typed;
    let device = match Vec::from_iter(all.iter().filter(is_meant))[..] {
        [device] => device,
        _ if is_entry && !cordon => {
            entries.retain(|it| !it.eq_ignore_ascii_case(typed));
            return Ok(entries);
        }
        [] if devices.is_none() && is_name_part(typed) => {
            ensure!(
                cordon || entries.is_empty(),
                "no plugin can say which device that is; name one of: {}",
                entries.join(", ")
            );
            entries.extend((cordon && !is_entry).then(|| typed.to_owned()));
            return Ok(entries);
        }
        [] => {
            let known = all.iter().map(|it| format!("{} ({})", qualified_name(it), it.uuid));
            let known = Vec::from_iter(known).join(", ");
            let known = if known.is_empty() { "none that is known" } else { &known };
            bail!("{} is not a device of this node, which has {known}", quoted(typed))
        }
        [first, ..] => bail!(
            "several vendors have a device {typed}; write {}/{typed}, or a UUID",
            first.vendor
        ),
    };
    if !cordon {
        // An index also stands for other vendors' devices, which stay cordoned.
        let dropped = Vec::from_iter(entries.extract_if(.., |entry| names(device, entry)));
        let others = all
            .iter()
            .filter(|other| *other != device && dropped.iter().any(|name| names(other, name)));
        entries.extend(others.map(|it| it.uuid.clone()));
    } else if !entries.iter().any(|entry| names(device, entry)) {
        entries.push(device.uuid.clone());
    }
    Ok(entries)
}

fn qualified_name(device: &Device) -> String {
    format!("{}/{}", device.vendor, device.index)
}

fn names(device: &Device, name: &str) -> bool {
    shardgate_core::node::names_device(name, device.index, &device.uuid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edits_only_the_device_that_is_meant() {
        let device = |(vendor, index, uuid): (&str, u32, &str)| Device {
            vendor: vendor.into(),
            index,
            uuid: uuid.into(),
            ..Device::default()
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
            match edit(&cordoned(before), answers.then_some(&devices), typed, cordon) {
                Ok(after) => assert_eq!(after.join(","), expected),
                Err(error) => assert!(
                    expected.contains(' ') && error.to_string().contains(expected),
                    "{error}"
                ),
            }
        }
    }
}
