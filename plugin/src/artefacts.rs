//! The files that answers refer to: CDI specs, and what slices mount.
//!
//! The kubelet replays an answer whenever its container restarts, also after a reboot. So a
//! file is there before its share is listed, and stays for as long as the share is.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context as _;
use rustix::fs::XattrFlags;
use rustix::io::Errno;
use shardgate_core::vendor::Vendor;
use shardgate_daemon::file;

use crate::card::Card;
use crate::cdi::{self, Spec};
use crate::enforcer::Files;
use crate::host::Host;
use crate::inject::Injection;
use crate::layout::Cut;
use crate::planner::Needs;
use crate::state::Memory;

/// What SELinux lets any container use. The kubelet does not relabel a device plugin's mounts.
const CONTAINER_LABEL: &str = "system_u:object_r:container_file_t:s0";

pub(crate) struct Artefacts {
    pub(crate) host: Host,
    pub(crate) cdi_dir: PathBuf,
    pub(crate) files_dir: PathBuf,
}

impl Artefacts {
    /// Writes what is missing. A share whose file cannot be written becomes undeliverable.
    pub(crate) fn provide(
        &self,
        cards: &mut [Card],
        needs: &Needs,
        memory: &mut Memory,
        generate_cdi: bool,
    ) {
        if let Err(error) = write_files(&self.host, &self.files_dir, &needs.files) {
            spoil(cards, &error, |cut, _| matches!(cut, Cut::Slice(_)));
        }
        if !generate_cdi {
            return;
        }
        memory.cdi_vendors.extend(&needs.device_specs);
        memory.cdi_slice_vendors.extend(&needs.slice_specs);
        let devices = Spec::per_vendor(cards.iter().map(|it| (&it.layout.device, &it.layout.kit)));
        let devices = devices.into_iter().filter(|(vendor, _)| memory.cdi_vendors.contains(vendor));
        let slices =
            needs.slices.iter().filter(|(vendor, _)| memory.cdi_slice_vendors.contains(vendor));
        let ours = devices.map(|it| it.1);
        let ours =
            Vec::from_iter(ours.chain(slices.map(|(vendor, it)| Spec::of_slices(*vendor, it))));
        memory.derived_spec |= needs.names_derived_spec;
        for spec in ours.iter().chain(needs.derived_spec.iter().filter(|_| memory.derived_spec)) {
            let path = spec.path_in(&self.cdi_dir);
            match file::write_json(&path, spec) {
                Ok(false) => {}
                Ok(true) => tracing::info!(path = %path.display(), "wrote a CDI spec"),
                Err(error) => {
                    spoil(cards, &error, |_, it| it.cdi_devices.iter().any(|it| spec.defines(it)))
                }
            }
        }
    }

    /// Removes what no listed share refers to.
    pub(crate) fn sweep(&self, needs: &Needs) {
        for entry in fs::read_dir(&self.files_dir).into_iter().flatten().flatten() {
            if !needs.files.keys().any(|path| Path::new(path).starts_with(entry.file_name())) {
                drop(fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path())));
            }
        }
        for vendor in Vendor::ALL.iter().filter(|vendor| !needs.slices.contains_key(vendor)) {
            drop(fs::remove_file(self.cdi_dir.join(cdi::slices_file(*vendor))));
        }
        // It would be as stale as its source, and returns with it.
        if needs.derived_spec.is_none() {
            drop(fs::remove_file(self.cdi_dir.join(cdi::DERIVED_FILE)));
        }
    }
}

pub(crate) fn write_files(host: &Host, directory: &Path, files: &Files) -> anyhow::Result<()> {
    for (name, content) in files {
        let path = directory.join(name);
        // Containers run as any user, whatever our umask is.
        let (directory, mode) = match content {
            Some(content) if file::write(&path, content.as_bytes())? => {
                (path.parent().unwrap_or(&path), 0o755)
            }
            None if !path.is_dir() => (&*path, 0o1777),
            _ => continue,
        };
        fs::create_dir_all(directory)
            .and_then(|()| fs::set_permissions(directory, Permissions::from_mode(mode)))
            .with_context(|| format!("cannot create {}", directory.display()))?;
    }
    if host.has_selinux() {
        let mounted = files.keys().flat_map(|name| Path::new(name).ancestors());
        let mut mounted = mounted.filter(|path| path.file_name().is_some());
        mounted.try_for_each(|path| label(&directory.join(path)))?;
    }
    Ok(())
}

fn label(path: &Path) -> anyhow::Result<()> {
    let (name, value) = ("security.selinux", CONTAINER_LABEL.as_bytes());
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

fn spoil(
    cards: &mut [Card],
    error: &anyhow::Error,
    is_affected: impl Fn(&Cut, &Injection) -> bool,
) {
    let spoilt = Arc::new(Err(format!("{error:#}")));
    for served in cards.iter_mut().flat_map(|card| &mut card.shares) {
        if (*served.delivery).as_ref().is_ok_and(|it| is_affected(&served.share.terms.cut, it)) {
            served.delivery = spoilt.clone();
        }
    }
}
