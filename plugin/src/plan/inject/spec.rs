//! The specs that we generate.
//!
//! Their kind is ours alone, since a runtime drops a device that two files both name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Serialize;
use shardgate_core::shard::is_device_name;
use shardgate_core::text::short_hash;
use shardgate_core::vendor::Vendor;

use crate::model::{Device, DeviceFiles, Edits, Missing, Mount, Shard};
use crate::observe::host::cdi::Specs;
use crate::observe::host::cdi::format::{
    BindMount, ContainerEdits, DeviceNode, SpecDocument, SpecEntry,
};

/// The lowest version that allows `hostPath` and names like `0`. Every CDI runtime loads it.
const VERSION: &str = "0.5.0";
/// It has a kind of its own, so that a name that the kubelet replays keeps its meaning.
const DERIVED_KIND: &str = "shardgate.dev/nvidia-toolkit";
pub(crate) const DERIVED_FILE: &str = "shardgate.dev-nvidia-toolkit.json";
const CLAIMS_KIND: &str = "shardgate.dev/claim";
pub(crate) const CLAIMS_FILE: &str = "shardgate.dev-claims.json";

#[derive(Debug, Serialize)]
pub(crate) struct OwnSpec {
    #[serde(skip)]
    file: String,
    #[serde(flatten)]
    document: SpecDocument,
}

pub(crate) fn derived_name(name: &str) -> String {
    format!("{DERIVED_KIND}={name}")
}

pub(crate) fn claim_name(uid: &str) -> String {
    format!("{CLAIMS_KIND}={uid}")
}

pub(crate) fn qualified(vendor: Vendor, name: &str) -> String {
    format!("{}={name}", kind(vendor))
}

pub(crate) fn instance_name(uuid: &str) -> String {
    if is_device_name(uuid) { uuid.to_owned() } else { format!("mig-{}", short_hash(uuid, 12)) }
}

pub(crate) fn slice_name(shard: &Shard) -> String {
    format!("slice-{}", short_hash(&format!("{} {}", shard.terms.resource, shard.id), 12))
}

/// Slices have a file of their own, because their device may be injected by the vendor's spec.
pub(crate) fn slices_file(vendor: Vendor) -> String {
    format!("shardgate.dev-{vendor}-slices.json")
}

impl OwnSpec {
    /// A spec for each vendor that has a device whose files are known.
    pub(crate) fn per_vendor<'a>(
        devices: impl Iterator<Item = (&'a Device, &'a Result<DeviceFiles, Missing>)>,
    ) -> BTreeMap<Vendor, Self> {
        let mut all_files: BTreeMap<Vendor, Vec<_>> = BTreeMap::new();
        for (device, files) in
            devices.filter_map(|(device, files)| Some((device, files.as_ref().ok()?)))
        {
            all_files.entry(device.vendor).or_default().push((device, files));
        }
        all_files
            .into_iter()
            .map(|(vendor, all_files)| (vendor, Self::new(vendor, &all_files)))
            .collect()
    }

    fn new(vendor: Vendor, all_files: &[(&Device, &DeviceFiles)]) -> Self {
        let mut common = Edits::default();
        let mut all = Edits::default();
        let mut devices: Vec<SpecEntry> = Vec::new();
        let mut add = |name: String, edits: &Edits| {
            if is_device_name(&name) && devices.iter().all(|entry| entry.name != name) {
                devices.push(SpecEntry { name, container_edits: edits.into() });
            }
        };
        // The names that we give the kubelet come first, so that an index cannot take their place.
        for (device, files) in all_files {
            add(device.name(), &files.own);
            all.merge(&files.own);
            common.merge(&files.common);
            files.instances.iter().for_each(|(uuid, edits)| add(instance_name(uuid), edits));
        }
        for (device, files) in all_files {
            add(device.driver_index().to_string(), &files.own);
            add(device.compact_uuid(), &files.own);
        }
        add("all".to_owned(), &all);
        Self::of(format!("shardgate.dev-{vendor}.json"), kind(vendor), (&common).into(), devices)
    }

    /// The libraries and hooks of the GPU Operator's management spec, with one entry for each
    /// device and MIG instance. Absent unless that spec is fresh.
    pub(crate) fn derived<'a>(
        specs: &Specs,
        devices: impl Iterator<Item = (&'a Device, &'a Result<DeviceFiles, Missing>)>,
    ) -> Option<Self> {
        let management = specs.management_edits()?;
        let mut common = Edits::default();
        let mut entries = BTreeMap::new();
        for (device, files) in devices.filter(|(device, _)| device.vendor == Vendor::Nvidia) {
            let Ok(files) = files else { continue };
            common.merge(&files.common);
            entries.insert(device.name(), files.own.clone());
            entries
                .extend(files.instances.iter().map(|(uuid, it)| (instance_name(uuid), it.clone())));
        }
        let ContainerEdits { mut env, device_nodes, .. } = (&common).into();
        env.retain(|ours| !management.env.contains(ours));
        env.splice(..0, management.env.clone());
        let common = ContainerEdits { env, device_nodes, ..management.clone() };
        (!entries.is_empty())
            .then(|| Self::of(DERIVED_FILE.into(), DERIVED_KIND.into(), common, listed(&entries)))
    }

    pub(crate) fn of_slices(vendor: Vendor, slices: &BTreeMap<String, Edits>) -> Self {
        Self::of(slices_file(vendor), kind(vendor), ContainerEdits::default(), listed(slices))
    }

    /// `claims` has the edits of each claim, by its UID.
    pub(crate) fn of_claims(claims: &BTreeMap<String, Edits>) -> Self {
        Self::of(CLAIMS_FILE.into(), CLAIMS_KIND.into(), ContainerEdits::default(), listed(claims))
    }

    fn of(file: String, kind: String, common: ContainerEdits, devices: Vec<SpecEntry>) -> Self {
        let cdi_version = VERSION.to_owned();
        Self {
            file,
            document: SpecDocument { cdi_version, kind, container_edits: common, devices },
        }
    }

    /// The qualified names of its devices.
    pub(crate) fn names(&self) -> BTreeSet<String> {
        let SpecDocument { kind, devices, .. } = &self.document;
        devices.iter().map(|entry| format!("{kind}={}", entry.name)).collect()
    }

    pub(crate) fn path_in(&self, directory: &Path) -> PathBuf {
        directory.join(&self.file)
    }
}

fn kind(vendor: Vendor) -> String {
    format!("shardgate.dev/{vendor}")
}

fn listed(devices: &BTreeMap<String, Edits>) -> Vec<SpecEntry> {
    let entry = |(name, edits): (&String, &Edits)| SpecEntry {
        name: name.clone(),
        container_edits: edits.into(),
    };
    devices.iter().map(entry).collect()
}

impl From<&Edits> for ContainerEdits {
    fn from(edits: &Edits) -> Self {
        let node = |(path, host): (&String, &String)| DeviceNode {
            path: path.clone(),
            host_path: (host != path).then(|| host.clone()),
            major: None,
            minor: None,
            permissions: Some("rw".to_owned()),
        };
        let mount = |(path, Mount { host_path, read_only }): (&String, &Mount)| BindMount {
            host_path: host_path.clone(),
            container_path: path.clone(),
            file_system: None,
            options: [if *read_only { "ro" } else { "rw" }, "nosuid", "nodev", "rbind", "rprivate"]
                .map(str::to_owned)
                .into(),
        };
        Self {
            mounts: edits.mounts.iter().map(mount).collect(),
            env: edits.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            device_nodes: edits.nodes.iter().map(node).collect(),
            hooks: Vec::new(),
        }
    }
}
