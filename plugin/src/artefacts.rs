//! The files that answers refer to: CDI specs, and what slices mount.
//!
//! The kubelet replays an answer whenever its container restarts, also after a reboot. So a
//! file is there before its share is listed, and stays for as long as the share is.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context as _;
use shardgate_core::vendor::Vendor;
use shardgate_daemon::file;

use crate::card::Card;
use crate::cdi::{self, Spec};
use crate::enforcer::Files;
use crate::handover::Delivery;
use crate::layout::Cut;
use crate::planner::Needs;
use crate::state::Memory;

pub(crate) struct Artefacts {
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
        if let Err(error) = write_files(&self.files_dir, &needs.files) {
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
        for spec in devices
            .map(|it| it.1)
            .chain(slices.map(|(vendor, edits)| Spec::of_slices(*vendor, edits)))
        {
            let path = spec.path_in(&self.cdi_dir);
            match file::write_json(&path, &spec) {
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
    }
}

pub(crate) fn write_files(directory: &Path, files: &Files) -> anyhow::Result<()> {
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
    Ok(())
}

fn spoil(cards: &mut [Card], error: &anyhow::Error, is_affected: impl Fn(&Cut, &Delivery) -> bool) {
    let spoilt = Arc::new(Err(format!("{error:#}")));
    for served in cards.iter_mut().flat_map(|card| &mut card.shares) {
        if (*served.delivery).as_ref().is_ok_and(|it| is_affected(&served.share.terms.cut, it)) {
            served.delivery = spoilt.clone();
        }
    }
}
