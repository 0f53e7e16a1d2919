//! Which resources of a node get a test pod, by what its plugin reports.

use std::collections::BTreeSet;

use shardgate_core::config::ModeName;
use shardgate_core::dra::DRIVER;
use shardgate_core::problem::Code;
use shardgate_core::status::{DeviceStatus, PluginStatus};
use shardgate_core::vendor::Vendor;

use super::pod::Paths;
use super::verdict::TrialVerdict;
use crate::install::ServerPod;

pub(super) struct Trial {
    pub(super) node: String,
    pub(super) resource: String,
    /// What the pod should look for, or the verdict if no pod is needed.
    pub(super) plan: Result<Paths, TrialVerdict>,
}

pub(super) fn of_node(plugin: &ServerPod<PluginStatus>) -> Vec<Trial> {
    let case = |resource: &str, plan| Trial {
        node: plugin.node.clone(),
        resource: resource.to_owned(),
        plan,
    };
    let devices = match &plugin.status {
        Ok(status) => &status.devices,
        Err(error) => {
            return vec![case("any", Err(TrialVerdict::failed(&error.cause, &error.remedy)))];
        }
    };
    let resources = BTreeSet::from_iter(devices.iter().flat_map(|device| device.resources.keys()));
    let listed = resources.into_iter().filter(|resource| *resource != DRIVER);
    let mut cases = Vec::from_iter(listed.map(|resource| case(resource, plan(devices, resource))));
    for vendor in Vendor::ALL {
        let is_dynamic = |device: &&DeviceStatus| {
            device.known_vendor() == Some(*vendor) && offers(device, DRIVER)
        };
        let members = Vec::from_iter(devices.iter().filter(is_dynamic).cloned());
        if !members.is_empty() {
            let claim = Some((*vendor, members.iter().map(|device| device.uuid.clone()).collect()));
            cases.push(case(DRIVER, plan(&members, DRIVER).map(|paths| Paths { claim, ..paths })));
        }
    }
    cases
}

fn plan(devices: &[DeviceStatus], resource: &str) -> Result<Paths, TrialVerdict> {
    let members = Vec::from_iter(devices.iter().filter(|it| offers(it, resource)));
    let is_foreign = |device: &DeviceStatus| {
        Code::known(device.fault_code.as_deref()) == Some(Code::HeldByOtherPlugin)
    };
    if members.iter().all(|device| !is_usable(device, resource) && !is_foreign(device)) {
        return Err(match members.iter().find_map(|device| device.fault()) {
            Some(fault) => TrialVerdict::failed(
                &format!("no device is healthy: {}", fault.cause),
                &fault.remedy,
            ),
            None => TrialVerdict::failed("no device is healthy", "run `kubectl shardgate doctor`"),
        });
    }
    if resource == DRIVER
        && let Some(problem) = members.iter().find_map(|device| device.claim_problem())
    {
        return Err(TrialVerdict::skipped(&format!("no slices: {problem}")));
    }
    if members.iter().any(|device| device.mode == ModeName::Scheduled) {
        return Err(TrialVerdict::skipped("only Volcano can place its pods"));
    }
    if is_busy(devices, resource) {
        return Err(TrialVerdict::busy());
    }
    let mut paths = Paths::default();
    for device in members {
        let libraries =
            device.known_vendor().map_or(&[][..], |it| it.profile().container_libraries);
        paths.libraries.extend(libraries);
        if let Some(files) = device.files.get(resource) {
            paths.mounts.extend(files.mounts.iter().cloned());
            paths.nodes.extend(files.nodes.iter().cloned());
        }
    }
    Ok(paths)
}

/// A `dynamic` device is reserved for a claim when one needs it.
fn offers(device: &DeviceStatus, resource: &str) -> bool {
    device.resources.contains_key(resource)
        || resource == DRIVER && device.mode == ModeName::Dynamic && !device.resources.is_empty()
}

/// A fault of one MIG instance makes its device unhealthy, though the others are still served.
fn is_usable(device: &DeviceStatus, resource: &str) -> bool {
    device.healthy || device.files.contains_key(resource)
}

/// Whether pods hold every usable shard of the resource.
pub(super) fn is_busy(devices: &[DeviceStatus], resource: &str) -> bool {
    let is_taken = |device: &DeviceStatus| match device.resources.get(resource) {
        // The pod may ask for all of a dynamic device.
        _ if resource == DRIVER => !device.holders.is_empty(),
        Some(offered) => {
            let holders = device.holders.iter().filter(|holder| holder.resource == resource);
            holders.map(|holder| holder.ids.len()).sum::<usize>() >= *offered
        }
        None => true,
    };
    devices.iter().filter(|it| offers(it, resource) && is_usable(it, resource)).all(is_taken)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_resource_with_room_gets_a_pod() {
        let held = |resource| json!({"holders": [{"resource": resource, "ids": ["1", "2"]}]});
        let sick = json!({"healthy": false, "fault": "no toolkit", "faultRemedy": "install it"});
        let cases = [
            (vec![json!({})], "pod"),
            (vec![held("other")], "pod"),
            (vec![sick.clone(), held("r"), json!({})], "pod"),
            (vec![json!({"healthy": false, "files": {"r": {"nodes": [], "mounts": []}}})], "pod"),
            (vec![held("r")], "skipped: every shard is busy"),
            (vec![sick.clone(), held("r")], "skipped: every shard is busy"),
            (
                vec![json!({"healthy": false, "faultCode": "held-by-other-plugin"})],
                "skipped: every shard is busy",
            ),
            (vec![json!({"mode": "scheduled"})], "skipped: only Volcano can place its pods"),
            (vec![sick], "failed: no device is healthy: no toolkit"),
        ];
        for (changes, expected) in cases {
            let device = |change| {
                let mut device = json!({"healthy": true, "resources": {"r": 2}});
                json_patch::merge(&mut device, change);
                serde_json::from_value(device).unwrap()
            };
            let outcome = plan(&Vec::from_iter(changes.iter().map(device)), "r");
            assert_eq!(
                outcome.map_or_else(|it| format!("{}: {}", it.result, it.detail), |_| "pod".into()),
                expected
            );
        }
    }
}
