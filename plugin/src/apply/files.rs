//! Writes the files that containers refer to: our CDI specs, and what slices mount.
//!
//! The kubelet replays an answer whenever its container restarts, also after a reboot. So a file
//! is written before its shard is listed, and stays for as long as the shard is.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt as _, PermissionsExt as _};
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use rustix::fs::XattrFlags;
use rustix::io::Errno;
use shardgate_core::problem::{Code, Problem};
use shardgate_daemon::file;

use super::writable;
use crate::model::WriteFailure;
use crate::observe::host::Host;
use crate::plan::inject::RequiredFiles;
use crate::plan::inject::enforcer::{Files, LIBRARY_NAME, SHARED_PREFIXES};
use crate::plan::inject::spec::OwnSpec;
use crate::store::limits_dir;

/// What SELinux lets any container use. The kubelet does not relabel a device plugin's mounts.
const CONTAINER_LABEL: &str = "system_u:object_r:container_file_t:s0";

pub(crate) struct Writer {
    pub(crate) host: Host,
    pub(crate) cdi_dir: PathBuf,
    pub(crate) slices_dir: PathBuf,
}

impl Writer {
    /// Writes each file that is missing or different.
    pub(crate) fn write(&self, files: &RequiredFiles) -> Vec<WriteFailure> {
        let mut failures = Vec::new();
        let mut note = |spec: Option<&OwnSpec>, outcome: anyhow::Result<()>| {
            if let Err(error) = outcome {
                let problem = Problem::usual(Code::FileUnwritable, format!("{error:#}"));
                failures.push(WriteFailure { cdi_devices: spec.map(OwnSpec::names), problem });
            }
        };
        let of_slices = write_files(&self.host, &self.slices_dir, &files.of_slices);
        note(None, of_slices.and(self.write_limits(&files.limits)));
        for spec in &files.specs {
            note(Some(spec), self.write_spec(spec));
        }
        failures
    }

    /// Removes the files that no listed shard refers to.
    pub(crate) fn remove_others(&self, files: &RequiredFiles) {
        remove_unlisted(&self.slices_dir, &files.of_slices);
        remove_unlisted(&limits_dir(&self.slices_dir), &files.limits);
        files.obsolete_specs.iter().for_each(|name| drop(fs::remove_file(self.cdi_dir.join(name))));
    }

    fn write_limits(&self, files: &Files) -> anyhow::Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let directory = limits_dir(&self.slices_dir);
        // The host's users must not reach what a container's root puts there, such as a setuid file.
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
        created.with_context(|| format!("cannot create {}", directory.display()))?;
        let library = directory.join(&*LIBRARY_NAME);
        file::write(&library, shardgate_limits::LIBRARY)?;
        if self.host.has_selinux() {
            label(&library)?;
        }
        write_files(&self.host, &directory, files)
    }

    fn write_spec(&self, spec: &OwnSpec) -> anyhow::Result<()> {
        let path = spec.path_in(&self.cdi_dir);
        if file::write_json(&path, spec)? {
            tracing::info!(path = %path.display(), "wrote a CDI spec");
        }
        Ok(())
    }
}

fn remove_unlisted(directory: &Path, files: &Files) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let is_listed = files.keys().any(|path| Path::new(path).starts_with(&name));
        // A holder's answer may be that of an earlier release, whose files had other names.
        let is_shared = |prefix: &&str| name.to_string_lossy().starts_with(prefix);
        let may_be_replayed = !files.is_empty() && SHARED_PREFIXES.iter().any(is_shared);
        if !is_listed && !may_be_replayed && fs::remove_file(entry.path()).is_err() {
            writable::remove(&entry.path());
        }
    }
}

pub(crate) fn write_files(host: &Host, directory: &Path, files: &Files) -> anyhow::Result<()> {
    for (name, content) in files {
        let path = directory.join(name);
        let failure = || format!("cannot create {}", path.display());
        match content {
            Some(content) => {
                let is_new = file::write(&path, content.as_bytes())?;
                // Containers mount such a subdirectory, and run as any user, whatever our umask is.
                if let Some(parent) = path.parent().filter(|parent| is_new && *parent != directory)
                {
                    fs::set_permissions(parent, Permissions::from_mode(0o755))
                        .with_context(failure)?;
                }
            }
            None if path.is_dir() => writable::trim(&path),
            None => writable::create(&path).with_context(failure)?,
        }
    }
    if host.has_selinux() {
        let mounted = files.keys().flat_map(|name| Path::new(name).ancestors());
        let mut mounted = mounted.filter(|path| path.file_name().is_some());
        mounted.try_for_each(|path| label(&directory.join(path)))?;
    }
    Ok(())
}

fn label(path: &Path) -> anyhow::Result<()> {
    let name = writable::SELINUX_LABEL;
    let value = CONTAINER_LABEL.as_bytes();
    let mut current = [0; 64];
    let length = rustix::fs::getxattr(path, name, &mut current).unwrap_or(0);
    if current[..length].starts_with(value) {
        return Ok(());
    }
    match rustix::fs::setxattr(path, name, value, XattrFlags::empty()) {
        // Some policies, such as Bottlerocket's, have no such type, and some mounts one fixed label.
        Ok(()) | Err(Errno::INVAL | Errno::NOTSUP) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot label {}", path.display())),
    }
}
