//! Which devices the specs of other tools name, read as a container runtime reads them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Deserialize;
use shardgate_core::vendor::Vendor;
use shardgate_core::{text, yaml};
use shardgate_daemon::file::Reloading;

use crate::device::Device;

/// Qualified names, each with the file that defines it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Foreign(pub(crate) BTreeMap<String, PathBuf>);

pub(crate) struct Survey {
    /// In the runtime's order: a later one wins.
    directories: Vec<PathBuf>,
    stamps: Vec<Vec<Stamp>>,
    found: Foreign,
}

type Stamp = (PathBuf, u64, Option<SystemTime>);

impl Foreign {
    /// A vendor's name for `device`. The UUID is preferred, as indexes shift when a card goes.
    pub(crate) fn name_of(&self, device: &Device) -> Option<(&str, &Path)> {
        let kind = device.vendor.profile().base;
        let entry = |name: String| self.0.get_key_value(&format!("{kind}={name}"));
        let (name, file) = entry(device.name()).or_else(|| entry(device.index.to_string()))?;
        Some((name, file))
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

fn names_in(directory: &[Stamp]) -> impl Iterator<Item = (String, PathBuf)> {
    let mut names: BTreeMap<String, Vec<PathBuf>> = BTreeMap::new();
    for (path, ..) in directory {
        match Reloading::open(path, |bytes| yaml::parse::<Outline>(&text::decode(bytes)?)) {
            Ok((_, Some(Outline { kind, devices }))) if Vendor::of_resource(&kind).is_some() => {
                for Named { name } in devices {
                    names.entry(format!("{kind}={name}")).or_default().push(path.clone());
                }
            }
            Ok(_) => {}
            Err(error) => {
                tracing::warn!(error = format!("{error:#}"), "ignoring a broken CDI spec")
            }
        }
    }
    names.into_iter().filter_map(|(name, files)| match <[PathBuf; 1]>::try_from(files) {
        Ok([file]) => Some((name, file)),
        Err(files) => {
            tracing::warn!(%name, ?files, "runtimes ignore a CDI device defined twice; keep one");
            None
        }
    })
}

#[derive(Deserialize)]
struct Outline {
    kind: String,
    devices: Vec<Named>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}
