//! The specs that we generate.
//!
//! Their kind is ours alone, since a runtime drops a device that two files both name.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;
use shardgate_core::shard::is_device_name;
use shardgate_core::text::short_hash;
use shardgate_core::vendor::Vendor;

use crate::device::Device;
use crate::edits::{Edits, Kit, Lack, Mount};
use crate::layout::Share;

/// The lowest that allows `hostPath` and names like `0`. Every CDI runtime loads it.
const VERSION: &str = "0.5.0";

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Spec {
    #[serde(skip)]
    file: String,
    cdi_version: &'static str,
    kind: String,
    container_edits: ContainerEdits,
    devices: Vec<Entry>,
}

pub(crate) fn qualified(vendor: Vendor, name: &str) -> String {
    format!("{}={name}", kind(vendor))
}

pub(crate) fn instance_name(uuid: &str) -> String {
    if is_device_name(uuid) { uuid.to_owned() } else { format!("mig-{}", short_hash(uuid, 12)) }
}

pub(crate) fn slice_name(share: &Share) -> String {
    format!("slice-{}", short_hash(&format!("{} {}", share.terms.resource, share.id), 12))
}

/// Slices have a file apart, since the devices' may be the vendor's.
pub(crate) fn slices_file(vendor: Vendor) -> String {
    format!("shardgate.dev-{vendor}-slices.json")
}

impl Spec {
    /// A spec for each vendor that has a device with a kit.
    pub(crate) fn per_vendor<'a>(
        devices: impl Iterator<Item = (&'a Device, &'a Result<Kit, Lack>)>,
    ) -> BTreeMap<Vendor, Self> {
        let mut kits: BTreeMap<Vendor, Vec<_>> = BTreeMap::new();
        for (device, kit) in devices.filter_map(|(device, kit)| Some((device, kit.as_ref().ok()?)))
        {
            kits.entry(device.vendor).or_default().push((device, kit));
        }
        kits.into_iter().map(|(vendor, kits)| (vendor, Self::new(vendor, &kits))).collect()
    }

    fn new(vendor: Vendor, kits: &[(&Device, &Kit)]) -> Self {
        let (mut common, mut all) = (Edits::default(), Edits::default());
        let mut devices: Vec<Entry> = Vec::new();
        let mut add = |name: String, edits: &Edits| {
            if is_device_name(&name) && devices.iter().all(|entry| entry.name != name) {
                devices.push(Entry { name, container_edits: edits.into() });
            }
        };
        // The names that we hand out come first, so that an alias can never displace one.
        for (device, kit) in kits {
            add(device.name(), &kit.own);
            all.merge(&kit.own);
            common.merge(&kit.common);
            kit.instances.iter().for_each(|(uuid, edits)| add(instance_name(uuid), edits));
        }
        for (device, kit) in kits {
            add(device.driver_index().to_string(), &kit.own);
            add(device.compact_uuid(), &kit.own);
        }
        add("all".to_owned(), &all);
        Self {
            file: format!("shardgate.dev-{vendor}.json"),
            cdi_version: VERSION,
            kind: kind(vendor),
            container_edits: (&common).into(),
            devices,
        }
    }

    pub(crate) fn of_slices(vendor: Vendor, slices: &BTreeMap<String, Edits>) -> Self {
        let entry = |(name, edits): (&String, &Edits)| Entry {
            name: name.clone(),
            container_edits: edits.into(),
        };
        Self {
            file: slices_file(vendor),
            devices: slices.iter().map(entry).collect(),
            ..Self::new(vendor, &[])
        }
    }

    pub(crate) fn defines(&self, qualified: &str) -> bool {
        let name = qualified.strip_prefix(&self.kind).and_then(|it| it.strip_prefix('='));
        self.devices.iter().any(|entry| Some(&*entry.name) == name)
    }

    pub(crate) fn path_in(&self, directory: &Path) -> PathBuf {
        directory.join(&self.file)
    }
}

fn kind(vendor: Vendor) -> String {
    format!("shardgate.dev/{vendor}")
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    name: String,
    container_edits: ContainerEdits,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct ContainerEdits {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    env: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    device_nodes: Vec<DeviceNode>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    mounts: Vec<BindMount>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct BindMount {
    host_path: String,
    container_path: String,
    options: [&'static str; 5],
}

/// Without numbers, which the runtime looks up: some majors change when a driver reloads.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    host_path: Option<String>,
    permissions: &'static str,
}

impl From<&Edits> for ContainerEdits {
    fn from(edits: &Edits) -> Self {
        let node = |(path, host): (&String, &String)| DeviceNode {
            path: path.clone(),
            host_path: (host != path).then(|| host.clone()),
            permissions: "rw",
        };
        let mount = |(path, Mount { host_path, read_only }): (&String, &Mount)| BindMount {
            host_path: host_path.clone(),
            container_path: path.clone(),
            options: [if *read_only { "ro" } else { "rw" }, "nosuid", "nodev", "rbind", "rprivate"],
        };
        Self {
            mounts: edits.mounts.iter().map(mount).collect(),
            env: edits.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            device_nodes: edits.nodes.iter().map(node).collect(),
        }
    }
}
