//! Finds the device nodes and mounts of each device on the host.

use std::collections::BTreeMap;

use shardgate_core::vendor::{ControlNode, Mounts, Vendor};
use wildmatch::WildMatch;

use super::{GKE_DRIVER, Host};
use crate::model::{Device, DeviceFiles, DeviceWithFiles, Edits, MigInstance, Missing, Mount};

/// Where containers on GKE expect the driver's parts. NVIDIA's images search `/usr/local/nvidia/lib64`.
const GKE_MOUNTS: [(&str, &str); 2] =
    [("/usr/local/nvidia", ""), ("/etc/vulkan/icd.d", "/vulkan/icd.d")];

pub(crate) fn find_device_files(host: &Host, devices: Vec<Device>) -> Vec<DeviceWithFiles> {
    let has_nvidia = devices.iter().any(|device| device.vendor == Vendor::Nvidia);
    let mut by_model = BTreeMap::new();
    let with_files = |device: Device| {
        let files = own(host, &device).and_then(|own| {
            let model = by_model.entry((device.vendor, device.model.clone()));
            let mut files = model.or_insert_with(|| common(host, &device)).clone()?;
            files.common.env.extend(runtime_off(device.vendor, has_nvidia));
            Ok(DeviceFiles { instances: instances(host, &device, &own), own, ..files })
        });
        (device, files)
    };
    devices.into_iter().map(with_files).collect()
}

/// The variable that keeps a vendor's runtime from adding whatever the image asks for.
pub(crate) fn runtime_off(vendor: Vendor, has_nvidia: bool) -> Option<(String, String)> {
    let profile = vendor.profile();
    // T-Head's runtime reads NVIDIA's variable, which must not lose its value to ours.
    let is_nvidias = profile.runtime_env == Vendor::Nvidia.profile().runtime_env;
    if vendor != Vendor::Nvidia && has_nvidia && is_nvidias {
        return None;
    }
    Some((profile.runtime_env.to_owned(), profile.runtime_env_off?.to_owned()))
}

fn common(host: &Host, device: &Device) -> Result<DeviceFiles, Missing> {
    let profile = device.vendor.profile();
    let mut files = DeviceFiles::default();
    for ControlNode { path, preferred_source } in profile.control_nodes {
        let source = preferred_source.iter().chain([path]).find_map(|it| host.node(it));
        files.common.nodes.extend(source.map(|source| (path.to_string(), source)));
        files.common.nodes.extend(host.nodes_in(path).into_iter().map(|node| (node.clone(), node)));
    }
    if let Some(main) = profile.control_nodes.first()
        && files.common.nodes.is_empty()
    {
        return Err(Missing::Node(main.path.to_owned()));
    }
    if device.vendor == Vendor::Nvidia {
        for (target, part) in GKE_MOUNTS {
            let source = host.glob(&format!("{GKE_DRIVER}{part}")).pop();
            files.common.mounts.extend(source.map(|it| (target.to_owned(), Mount::read_only(it))));
        }
    }
    let applies =
        |it: &&Mounts| it.models.iter().any(|glob| WildMatch::new(glob).matches(&device.model));
    for Mounts { paths, expected, .. } in profile.mounts.iter().filter(applies) {
        for pattern in *paths {
            let found = host.glob(pattern);
            files.unmatched.extend((found.is_empty() && *expected).then_some(pattern));
            files
                .common
                .mounts
                .extend(found.into_iter().map(|it| (it.clone(), Mount::read_only(it))));
        }
    }
    Ok(files)
}

fn own(host: &Host, device: &Device) -> Result<Edits, Missing> {
    let profile = device.vendor.profile();
    let mut edits = Edits::default();
    let mut absent = None;
    for node in profile.device_nodes {
        let path = device.number(node.number).map(|number| format!("{}{number}", node.prefix));
        match (path.as_ref().and_then(|path| host.node(path)), path) {
            (Some(source), Some(path)) => drop(edits.nodes.insert(path, source)),
            _ if !node.required => {}
            (_, Some(path)) => absent = absent.or(Some(path)),
            _ if host.platform().hides_nodes_of(device.vendor) => {}
            (_, None) => return Err(Missing::Number { number: node.number, prefix: node.prefix }),
        }
    }
    // If the library numbered the devices unlike the kernel, this node would be another device's.
    if let Some(minor) = device.minor
        && profile.verify_minor
    {
        let wrong = edits
            .nodes
            .values()
            .find(|it| host.device_numbers(it).is_some_and(|(_, it)| it != minor));
        absent = absent.or(wrong.map(|path| format!("{path} with the minor number {minor}")));
    }
    match absent {
        Some(path) => Err(Missing::Node(path)),
        None if edits.nodes.is_empty() => Err(Missing::Knowledge(device.vendor)),
        None => Ok(edits),
    }
}

/// A MIG instance needs its device's node, and the capability nodes of its GPU and compute instance.
fn instances(host: &Host, device: &Device, own: &Edits) -> BTreeMap<String, Edits> {
    let (Some(instances), Some(minor)) = (&device.mig, device.minor) else {
        return BTreeMap::new();
    };
    let minors = host.read("/proc/driver/nvidia-caps/mig-minors").unwrap_or_default();
    let edits = |it: &MigInstance| {
        let mut edits = own.clone();
        let gpu_instance = format!("gpu{minor}/gi{}", it.gpu_instance);
        for level in [format!("{gpu_instance}/ci{}", it.compute_instance), gpu_instance] {
            let number = minors
                .lines()
                .find_map(|line| line.strip_prefix(&level)?.strip_prefix("/access "))?;
            let path = format!("/dev/nvidia-caps/nvidia-cap{}", number.trim());
            edits.nodes.insert(path.clone(), host.node(&path)?);
        }
        Some((it.uuid.clone(), edits))
    };
    instances.iter().filter_map(edits).collect()
}
