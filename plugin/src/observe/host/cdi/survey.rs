//! Which devices the specs of other tools name, read as a container runtime reads them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::text;
use shardgate_core::vendor::Vendor;
use shardgate_daemon::file::Reloading;

use super::format::{ContainerEdits, DeviceNode, SpecDocument};
use super::freshness::outdated;
use super::strict;
use crate::model::{Device, Edits};
use crate::observe::host::Host;

/// The GPU Operator's spec for its own pods. Its one device, `all`, has every node of the host.
const MANAGEMENT_KIND: &str = "management.nvidia.com/gpu";
/// How the names of our own specs start. One of them changes with every claim.
const OWN_PREFIX: &str = "shardgate.dev-";

#[derive(Clone, Debug, Default)]
pub(crate) struct Specs {
    /// By qualified name.
    definitions: BTreeMap<String, Definition>,
    /// The files and names that container runtimes ignore.
    pub(crate) ignored: Vec<Problem>,
}

/// One file of another tool's, as `check` shows it.
#[derive(Debug, Serialize)]
pub(crate) struct SpecFile {
    pub(crate) kind: String,
    pub(crate) devices: Vec<String>,
    pub(crate) stale: Option<String>,
}

/// One device of one spec.
#[derive(Clone, Debug)]
pub(crate) struct Definition {
    file: String,
    document: Arc<SpecDocument>,
    position: usize,
    /// Why no container could start with it, with the file's name.
    stale: Option<String>,
}

/// Whether a spec can inject some devices.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum SpecCoverage {
    /// No spec names them all.
    Absent,
    /// The spec's file.
    Fresh(String),
    /// Which file is stale, and why.
    Stale(String),
}

pub(crate) struct SpecSurvey {
    host: Host,
    /// Our own path of the directory to which we write specs.
    cdi_dir: PathBuf,
    stamps: Vec<Vec<Stamp>>,
    found: Specs,
}

type Stamp = (PathBuf, u64, Option<SystemTime>);

impl Specs {
    pub(crate) fn is_empty(&self) -> bool {
        self.definitions.is_empty()
    }

    /// By path.
    pub(crate) fn files(&self) -> BTreeMap<String, SpecFile> {
        let mut files = BTreeMap::new();
        for Definition { file, document, position, stale } in self.definitions.values() {
            let empty = SpecFile { kind: document.kind.clone(), devices: Vec::new(), stale: None };
            let entry = files.entry(file.clone()).or_insert(empty);
            entry.devices.push(document.devices[*position].name.clone());
            entry.stale = entry.stale.take().or(stale.clone());
        }
        files
    }

    /// A vendor's name for `device`, or for one of its MIG instances.
    pub(crate) fn entry_for(
        &self,
        device: &Device,
        instance: Option<&str>,
    ) -> Option<(&String, &Definition)> {
        let kind = device.vendor.profile().base;
        let names = instance
            .map_or(vec![device.name(), device.runtime_index().to_string()], |it| vec![it.into()]);
        let entries = names
            .iter()
            .filter_map(|name| self.definitions.get_key_value(&format!("{kind}={name}")));
        let own = entries.filter(|(_, definition)| !definition.is_of_another(device));
        own.min_by_key(|(_, definition)| definition.stale.is_some())
    }

    /// Likewise, but it is an error if there is none or it is stale.
    pub(crate) fn fresh_entry(
        &self,
        device: &Device,
        instance: Option<&str>,
    ) -> Result<(&String, &Definition), Problem> {
        let cause = match self.entry_for(device, instance) {
            Some((_, Definition { stale: Some(why), .. })) => why,
            Some(entry) => return Ok(entry),
            None => "the host has no CDI spec for it",
        };
        Err(unusable_spec(cause, device.vendor))
    }

    /// How the vendor's specs cover these devices and MIG instances.
    pub(crate) fn coverage<'a>(
        &self,
        parts: impl Iterator<Item = (&'a Device, Option<&'a str>)>,
    ) -> SpecCoverage {
        let definitions: Option<Vec<_>> =
            parts.map(|(device, instance)| Some(self.entry_for(device, instance)?.1)).collect();
        let worst = definitions.into_iter().flatten().min_by_key(|it| it.stale.is_none());
        worst.map_or(SpecCoverage::Absent, Definition::coverage)
    }

    pub(crate) fn management_coverage(&self) -> SpecCoverage {
        self.management().map_or(SpecCoverage::Absent, Definition::coverage)
    }

    /// The libraries and hooks of the management spec, if it is fresh.
    pub(crate) fn management_edits(&self) -> Option<&ContainerEdits> {
        let fresh = self.management().filter(|definition| definition.stale.is_none());
        fresh.map(|definition| &definition.document.container_edits)
    }

    fn management(&self) -> Option<&Definition> {
        self.definitions.get(&format!("{MANAGEMENT_KIND}=all"))
    }
}

impl Definition {
    /// All of its edits that the kubelet could apply without CDI.
    pub(crate) fn edits(&self) -> Edits {
        let mut edits = Edits::default();
        self.document.container_edits.add_to(&mut edits);
        self.own().add_to(&mut edits);
        edits
    }

    pub(crate) fn has_node(&self, path: &str) -> bool {
        self.nodes().any(|node| node.path == path)
    }

    fn nodes(&self) -> impl Iterator<Item = &DeviceNode> {
        self.document.container_edits.device_nodes.iter().chain(&self.own().device_nodes)
    }

    fn own(&self) -> &ContainerEdits {
        &self.document.devices[self.position].container_edits
    }

    fn coverage(&self) -> SpecCoverage {
        self.stale
            .clone()
            .map_or_else(|| SpecCoverage::Fresh(self.file.clone()), SpecCoverage::Stale)
    }

    /// A spec that was written before a device was lost or swapped has other devices' nodes.
    fn is_of_another(&self, device: &Device) -> bool {
        device.vendor.profile().device_nodes.iter().any(|numbered| {
            let number = |node: &DeviceNode| node.path.strip_prefix(numbered.prefix)?.parse().ok();
            let mut numbers = self.nodes().filter_map(number);
            device
                .number(numbered.number)
                .is_some_and(|ours| numbers.any(|theirs: u32| theirs != ours))
        })
    }
}

impl SpecSurvey {
    pub(crate) fn new(host: Host, cdi_dir: PathBuf) -> Self {
        Self { host, cdi_dir, stamps: Vec::new(), found: Specs::default() }
    }

    /// The host path of the directory to which we write specs.
    pub(crate) fn our_directory(&self) -> String {
        self.host.host_path(&self.cdi_dir)
    }

    /// Follows links, since `/var/run` is usually one to `/run`.
    pub(crate) fn is_our_directory(&self, directory: &str) -> bool {
        self.host.locate(directory) == self.host.locate(self.our_directory())
    }

    /// Reads the files again if any has changed. A spec also goes stale while its file stays
    /// the same, so each call checks that anew.
    ///
    /// `configured` has the runtime's directories, if they are not the usual ones. A later one wins.
    pub(crate) fn current(&mut self, configured: Option<&[String]>) -> Specs {
        let locate = |directory: &String| {
            if self.is_our_directory(directory) {
                self.cdi_dir.clone()
            } else {
                self.host.locate(directory)
            }
        };
        let directories = match configured {
            Some(directories) => directories.iter().map(locate).collect(),
            None => vec![self.host.locate("/etc/cdi"), self.cdi_dir.clone()],
        };
        let stamps: Vec<_> = directories.iter().map(|it| spec_files(it)).collect();
        if stamps != self.stamps {
            let mut found = Specs::default();
            stamps.iter().for_each(|directory| self.add_directory(directory, &mut found));
            found.ignored.iter().for_each(|problem| tracing::warn!("{problem}"));
            self.found = found;
            self.stamps = stamps;
        }
        let mut specs = self.found.clone();
        let mut by_file = BTreeMap::new();
        for definition in specs.definitions.values_mut() {
            let Definition { file, document, .. } = &*definition;
            let common = by_file.entry(file.clone());
            let common = common.or_insert_with(|| outdated(&self.host, &document.container_edits));
            // We take no node from the management spec.
            let own = || outdated(&self.host, definition.own());
            let cause = common.clone().or_else(|| (document.kind != MANAGEMENT_KIND).then(own)?);
            definition.stale =
                cause.map(|cause| format!("{file} is stale ({})", text::printable(&cause)));
        }
        specs
    }

    fn add_directory(&self, directory: &[Stamp], specs: &mut Specs) {
        let mut names: BTreeMap<String, Vec<Definition>> = BTreeMap::new();
        for (path, ..) in directory {
            let document = read(path).unwrap_or_else(|error| {
                let cause = format!("ignoring a broken CDI spec ({error:#})");
                specs.ignored.push(Problem::advice(cause, "write it anew"));
                None
            });
            let Some(document) = document else { continue };
            let file = self.host.host_path(path);
            let document = Arc::new(document);
            for (position, entry) in document.devices.iter().enumerate() {
                let definition = Definition {
                    file: file.clone(),
                    document: document.clone(),
                    position,
                    stale: None,
                };
                names
                    .entry(format!("{}={}", document.kind, entry.name))
                    .or_default()
                    .push(definition);
            }
        }
        for (name, all) in names {
            match <[_; 1]>::try_from(all) {
                Ok([only]) => _ = specs.definitions.insert(name, only),
                Err(all) => {
                    let files = Vec::from_iter(all.iter().map(|it| it.file.as_str())).join(", ");
                    let cause =
                        format!("runtimes ignore a CDI device defined twice: {name}, in {files}");
                    specs.ignored.push(Problem::advice(text::printable(&cause), "keep one"));
                }
            }
        }
    }
}

/// A vendor's spec that is missing or stale.
pub(crate) fn unusable_spec(cause: &str, vendor: Vendor) -> Problem {
    let tool = match vendor {
        Vendor::Nvidia => "`nvidia-ctk cdi generate`, or restart the GPU Operator's toolkit pod",
        _ => "the vendor's tool",
    };
    Problem::new(Code::SpecUnusable, cause, format!("write it anew with {tool}"))
}

fn spec_files(directory: &Path) -> Vec<Stamp> {
    let stamp = |path: PathBuf| {
        // Runtimes do not read `.yml`.
        path.extension().filter(|it| *it == "json" || *it == "yaml")?;
        let file = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        Some((path, file.len(), file.modified().ok()))
    };
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let others = entries.filter(|it| !it.file_name().to_string_lossy().starts_with(OWN_PREFIX));
    let mut files: Vec<_> = others.filter_map(|entry| stamp(entry.path())).collect();
    files.sort();
    files
}

/// The spec in a file, if it is about accelerators.
fn read(path: &Path) -> anyhow::Result<Option<SpecDocument>> {
    let (_, document) = Reloading::open(path, strict::parse)?;
    Ok(document.filter(|it| it.kind == MANAGEMENT_KIND || Vendor::of_resource(&it.kind).is_some()))
}
