//! What a container needs in order to use a device, and finding that on the host.

use std::collections::BTreeMap;

use shardgate_core::vendor::{Mounts, Node, Number, Vendor};
use wildmatch::WildMatch;

use crate::device::Device;
use crate::host::Host;
use crate::inventory;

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
    let mut by_model = BTreeMap::new();
    let equip = |device: Device| {
        let kit = own(host, &device).and_then(|own| {
            let model = by_model.entry((device.vendor, device.model.clone()));
            Ok(Kit { own, ..model.or_insert_with(|| common(host, &device)).clone()? })
        });
        (device, kit)
    };
    devices.into_iter().map(equip).collect()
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
    pub(crate) fn merged(&self) -> Edits {
        let mut edits = self.common.clone();
        edits.merge(&self.own);
        edits
    }

    /// What a container that is given this kit will lack.
    pub(crate) fn advice(&self, vendor: Vendor) -> Vec<String> {
        let unmatched =
            self.unmatched.iter().map(|it| format!("{vendor}: nothing on the host matches {it}"));
        let toolkit = vendor.profile().needs_toolkit.then(|| {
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
    // Otherwise the vendor's runtime would add whatever the image asks for.
    if let Some(off) = profile.runtime_env_off {
        kit.common.env.insert(profile.runtime_env.to_owned(), off.to_owned());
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
        let wrong = edits.nodes.values().find(|it| host.minor(it).is_some_and(|it| it != minor));
        absent = absent.or(wrong.map(|path| format!("{path} with the minor number {minor}")));
    }
    match absent {
        Some(path) => Err(Lack::Node(path)),
        None if edits.nodes.is_empty() => Err(Lack::Knowledge(device.vendor)),
        None => Ok(edits),
    }
}
