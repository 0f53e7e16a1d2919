//! What a container needs in order to use a device, and finding that on the host.

use std::collections::BTreeMap;

use shardgate_core::vendor::{Number, Vendor};

use crate::device::Device;
use crate::host::Host;
use crate::inventory;

/// Keyed by what the container sees, so nothing can be named twice.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Edits {
    pub(crate) env: BTreeMap<String, String>,
    /// Container path to host path.
    pub(crate) nodes: BTreeMap<String, String>,
}

/// The edits for one device.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Kit {
    /// The same for every device of the vendor.
    pub(crate) common: Edits,
    pub(crate) own: Edits,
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

impl Edits {
    pub(crate) fn merge(&mut self, other: &Self) {
        self.env.extend(other.env.clone());
        self.nodes.extend(other.nodes.clone());
    }
}

impl Kit {
    pub(crate) fn gather(host: &Host, device: &Device) -> Result<Self, Lack> {
        let own = own(host, device)?;
        Ok(Self { common: common(host, device.vendor)?, own })
    }

    pub(crate) fn merged(&self) -> Edits {
        let mut edits = self.common.clone();
        edits.merge(&self.own);
        edits
    }
}

fn common(host: &Host, vendor: Vendor) -> Result<Edits, Lack> {
    let profile = vendor.profile();
    let mut edits = Edits::default();
    for node in profile.control_nodes {
        let mut sources = node.preferred_source.into_iter().chain([node.path]);
        if let Some(source) = sources.find(|source| host.has_file(source)) {
            edits.nodes.insert(node.path.to_owned(), source.to_owned());
        }
    }
    if let Some(main) = profile.control_nodes.first().filter(|_| edits.nodes.is_empty()) {
        return Err(Lack::Node(main.path.to_owned()));
    }
    // Otherwise the vendor's runtime would add whatever the image asks for.
    if let Some(off) = profile.runtime_env_off {
        edits.env.insert(profile.runtime_env.to_owned(), off.to_owned());
    }
    Ok(edits)
}

fn own(host: &Host, device: &Device) -> Result<Edits, Lack> {
    let mut edits = Edits::default();
    let mut absent = None;
    for node in device.vendor.profile().device_nodes {
        match device.number(node.number).map(|number| format!("{}{number}", node.prefix)) {
            Some(path) if host.has_file(&path) => drop(edits.nodes.insert(path.clone(), path)),
            _ if !node.required => {}
            Some(path) => absent = absent.or(Some(path)),
            None => return Err(Lack::Number { number: node.number, prefix: node.prefix }),
        }
    }
    match absent {
        Some(path) => Err(Lack::Node(path)),
        None if edits.nodes.is_empty() => Err(Lack::Knowledge(device.vendor)),
        None => Ok(edits),
    }
}
