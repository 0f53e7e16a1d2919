//! What a container needs in order to use a device, and finding that on the host.

use std::collections::BTreeMap;

use shardgate_core::vendor::{Mounts, Node, Number, Vendor};
use wildmatch::WildMatch;

use crate::device::{Device, MigInstance};
use crate::host::Host;
use crate::inventory;

/// Where GKE installs NVIDIA's driver.
pub(crate) const GKE_DRIVER: &str = "/home/kubernetes/bin/nvidia";
/// Where containers on GKE expect its parts. NVIDIA's images search `/usr/local/nvidia/lib64`.
const GKE_MOUNTS: [(&str, &str); 2] =
    [("/usr/local/nvidia", ""), ("/etc/vulkan/icd.d", "/vulkan/icd.d")];

/// Keyed by what the container sees, so nothing can be named twice.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Edits {
    pub(crate) env: BTreeMap<String, String>,
    /// Container path to host path.
    pub(crate) nodes: BTreeMap<String, String>,
    pub(crate) mounts: BTreeMap<String, Mount>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Mount {
    pub(crate) host_path: String,
    pub(crate) read_only: bool,
}

/// The edits for one device.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Kit {
    /// The same for every device of its model.
    pub(crate) common: Edits,
    pub(crate) own: Edits,
    /// In place of `own`, for each MIG instance whose capability nodes exist.
    pub(crate) instances: BTreeMap<String, Edits>,
    /// Patterns for files that the model needs and the host lacks.
    pub(crate) unmatched: Vec<&'static str>,
}

/// Why a device has no [`Kit`].
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Lack {
    #[error("only {0}'s container runtime knows its device nodes")]
    Knowledge(Vendor),
    #[error("its `{}` is unknown, which names {prefix}<N>", inventory::field(*.number))]
    Number { number: Number, prefix: &'static str },
    /// Unlike the others, this can pass: drivers make their nodes late.
    #[error("the host has no {0}")]
    Node(String),
}

pub(crate) type Equipped = (Device, Result<Kit, Lack>);

/// Finds each device's kit.
pub(crate) fn equip(host: &Host, devices: Vec<Device>) -> Vec<Equipped> {
    let has_nvidia = devices.iter().any(|device| device.vendor == Vendor::Nvidia);
    let mut by_model = BTreeMap::new();
    let equip = |device: Device| {
        let kit = own(host, &device).and_then(|own| {
            let model = by_model.entry((device.vendor, device.model.clone()));
            let mut kit = model.or_insert_with(|| common(host, &device)).clone()?;
            kit.common.env.extend(runtime_off(device.vendor, has_nvidia));
            Ok(Kit { instances: instances(host, &device, &own), own, ..kit })
        });
        (device, kit)
    };
    devices.into_iter().map(equip).collect()
}

/// The variable that keeps a vendor's runtime from adding whatever the image asks for.
pub(crate) fn runtime_off(vendor: Vendor, has_nvidia: bool) -> Option<(String, String)> {
    let profile = vendor.profile();
    // T-Head's runtime reads NVIDIA's variable, which must not lose its value to ours.
    let is_nvidias = profile.runtime_env == Vendor::Nvidia.profile().runtime_env;
    let off = profile
        .runtime_env_off
        .filter(|_| vendor == Vendor::Nvidia || !has_nvidia || !is_nvidias)?;
    Some((profile.runtime_env.to_owned(), off.to_owned()))
}

impl Edits {
    pub(crate) fn merge(&mut self, other: &Self) {
        self.env.extend(other.env.clone());
        self.nodes.extend(other.nodes.clone());
        self.mounts.extend(other.mounts.clone());
    }
}

impl Mount {
    pub(crate) fn read_only(host_path: impl Into<String>) -> Self {
        Self { host_path: host_path.into(), read_only: true }
    }
}

impl Kit {
    /// All that the device, or one of its MIG instances, needs.
    pub(crate) fn merged(&self, instance: Option<&str>) -> Result<Edits, Lack> {
        let missing = |uuid| Lack::Node(format!("/dev/nvidia-caps nodes for {uuid}"));
        let own = instance
            .map_or(Ok(&self.own), |uuid| self.instances.get(uuid).ok_or_else(|| missing(uuid)))?;
        let mut edits = self.common.clone();
        edits.merge(own);
        Ok(edits)
    }

    /// What a container that is given this kit will lack.
    pub(crate) fn advice(&self, vendor: Vendor) -> Vec<String> {
        let unmatched =
            self.unmatched.iter().map(|it| format!("{vendor}: nothing on the host matches {it}"));
        let lacks_libraries = vendor.profile().needs_toolkit && self.common.mounts.is_empty();
        let toolkit = lacks_libraries.then(|| {
            format!(
                "{vendor}: containers get device nodes only, so their image must bring the \
                 driver's libraries; `nvidia-ctk cdi generate` writes a spec that has them"
            )
        });
        unmatched.chain(toolkit).collect()
    }
}

fn common(host: &Host, device: &Device) -> Result<Kit, Lack> {
    let profile = device.vendor.profile();
    let mut kit = Kit::default();
    for Node { path, preferred_source } in profile.control_nodes {
        let source = preferred_source.iter().chain([path]).find_map(|it| host.node(it));
        kit.common.nodes.extend(source.map(|source| (path.to_string(), source)));
        kit.common.nodes.extend(host.nodes_in(path).into_iter().map(|node| (node.clone(), node)));
    }
    if let Some(main) = profile.control_nodes.first().filter(|_| kit.common.nodes.is_empty()) {
        return Err(Lack::Node(main.path.to_owned()));
    }
    if device.vendor == Vendor::Nvidia {
        for (target, part) in GKE_MOUNTS {
            let source = host.glob(&format!("{GKE_DRIVER}{part}")).pop();
            kit.common.mounts.extend(source.map(|it| (target.to_owned(), Mount::read_only(it))));
        }
    }
    let applies =
        |it: &&Mounts| it.models.iter().any(|glob| WildMatch::new(glob).matches(&device.model));
    for Mounts { paths, expected, .. } in profile.mounts.iter().filter(applies) {
        for pattern in *paths {
            let found = host.glob(pattern);
            kit.unmatched.extend((found.is_empty() && *expected).then_some(pattern));
            kit.common
                .mounts
                .extend(found.into_iter().map(|it| (it.clone(), Mount::read_only(it))));
        }
    }
    Ok(kit)
}

fn own(host: &Host, device: &Device) -> Result<Edits, Lack> {
    let profile = device.vendor.profile();
    let mut edits = Edits::default();
    let mut absent = None;
    for node in profile.device_nodes {
        let path = device.number(node.number).map(|number| format!("{}{number}", node.prefix));
        match (path.as_ref().and_then(|path| host.node(path)), path) {
            (Some(source), Some(path)) => drop(edits.nodes.insert(path, source)),
            _ if !node.required => {}
            (_, Some(path)) => absent = absent.or(Some(path)),
            (_, None) => return Err(Lack::Number { number: node.number, prefix: node.prefix }),
        }
    }
    // Where the library's order is not the kernel's, the node would be another card's.
    if let Some(minor) = device.minor.filter(|_| profile.verify_minor) {
        let wrong = edits
            .nodes
            .values()
            .find(|it| host.device_numbers(it).is_some_and(|(_, it)| it != minor));
        absent = absent.or(wrong.map(|path| format!("{path} with the minor number {minor}")));
    }
    match absent {
        Some(path) => Err(Lack::Node(path)),
        None if edits.nodes.is_empty() => Err(Lack::Knowledge(device.vendor)),
        None => Ok(edits),
    }
}

/// An instance needs its card's node, and one capability node for each of its two levels.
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
