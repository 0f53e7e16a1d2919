//! Which devices the specs of other tools name, read as a container runtime reads them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use shardgate_core::vendor::Vendor;
use shardgate_core::{text, yaml};
use shardgate_daemon::file::Reloading;

use super::foreign::ForeignSpec;
use crate::device::Device;
use crate::edits::Edits;

/// By qualified name.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Foreign(pub(crate) BTreeMap<String, Definition>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Definition {
    pub(crate) file: PathBuf,
    pub(crate) edits: Edits,
}

pub(crate) struct Survey {
    /// In the runtime's order: a later one wins.
    directories: Vec<PathBuf>,
    stamps: Vec<Vec<Stamp>>,
    found: Foreign,
}

type Stamp = (PathBuf, u64, Option<SystemTime>);

impl Foreign {
    /// A vendor's name for `device`, or for one of its MIG instances.
    pub(crate) fn name_of(
        &self,
        device: &Device,
        instance: Option<&str>,
    ) -> Option<(&String, &Definition)> {
        let kind = device.vendor.profile().base;
        let names = instance
            .map_or(vec![device.name(), device.driver_index().to_string()], |it| vec![it.into()]);
        let mut entries =
            names.iter().filter_map(|name| self.0.get_key_value(&format!("{kind}={name}")));
        entries.find(|(_, definition)| !definition.is_of_another(device))
    }
}

impl Definition {
    /// A spec that was written before a card was lost or swapped has other cards' nodes.
    fn is_of_another(&self, device: &Device) -> bool {
        device.vendor.profile().device_nodes.iter().any(|node| {
            let number = |path: &String| path.strip_prefix(node.prefix)?.parse::<u32>().ok();
            let mut numbers = self.edits.nodes.keys().filter_map(number);
            device.number(node.number).is_some_and(|ours| numbers.any(|theirs| theirs != ours))
        })
    }
}

impl Survey {
    pub(crate) fn new(directories: Vec<PathBuf>) -> Self {
        Self { directories, stamps: Vec::new(), found: Foreign::default() }
    }

    /// Looks again, and reads the files if any has changed.
    pub(crate) fn current(&mut self) -> &Foreign {
        let stamps: Vec<_> = self.directories.iter().map(|it| spec_files(it)).collect();
        if stamps != self.stamps {
            self.found = Foreign(stamps.iter().flat_map(|files| names_in(files)).collect());
            self.stamps = stamps;
        }
        &self.found
    }
}

fn spec_files(directory: &Path) -> Vec<Stamp> {
    let stamp = |path: PathBuf| {
        // Runtimes do not read `.yml`.
        path.extension().filter(|it| *it == "json" || *it == "yaml")?;
        let file = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        Some((path, file.len(), file.modified().ok()))
    };
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.filter_map(|entry| stamp(entry.path())).collect();
    files.sort();
    files
}

fn names_in(directory: &[Stamp]) -> impl Iterator<Item = (String, Definition)> {
    let mut names: BTreeMap<String, Vec<Definition>> = BTreeMap::new();
    for (file, ..) in directory {
        match Reloading::open(file, |bytes| yaml::parse::<ForeignSpec>(&text::decode(bytes)?)) {
            Ok((_, Some(spec))) if Vendor::of_resource(&spec.kind).is_some() => {
                for (name, edits) in spec.devices() {
                    names.entry(name).or_default().push(Definition { file: file.clone(), edits });
                }
            }
            Ok(_) => {}
            Err(error) => {
                tracing::warn!(error = format!("{error:#}"), "ignoring a broken CDI spec")
            }
        }
    }
    names.into_iter().filter_map(|(name, all)| match <[Definition; 1]>::try_from(all) {
        Ok([only]) => Some((name, only)),
        Err(all) => {
            let files = Vec::from_iter(all.iter().map(|it| &it.file));
            tracing::warn!(%name, ?files, "runtimes ignore a CDI device defined twice; keep one");
            None
        }
    })
}
