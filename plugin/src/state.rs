//! The state directory. Every later release must read what is written here.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context as _;
use serde::{Deserialize, Serialize};
use shardgate_core::vendor::Vendor;
use shardgate_daemon::file;

use crate::node::NodeFacts;

const MEMORY: &str = "memory.json";
const LOCK_POLL: Duration = Duration::from_millis(20);

/// Held by one instance at a time. The kernel releases it, however the process ends.
pub(crate) struct StateDir {
    path: PathBuf,
    _lock: File,
}

/// What must outlast a reboot, since we register before anyone else can tell us.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Memory {
    pub(crate) node: Option<NodeFacts>,
    /// Vendors whose generated spec an answer has named. The kubelet replays old answers.
    pub(crate) cdi_vendors: BTreeSet<Vendor>,
}

impl StateDir {
    /// Waits for any other instance to end.
    pub(crate) async fn lock(path: &Path) -> anyhow::Result<Self> {
        let name = path.join("lock");
        let fault = || format!("cannot lock {}; choose another --state-dir", name.display());
        // A lock needs no write access, so a disk that has turned read-only does not stop us.
        let lock = File::open(&name)
            .or_else(|_| fs::create_dir_all(path).and_then(|()| File::create(&name)))
            .with_context(fault)?;
        let mut reported = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path: path.to_owned(), _lock: lock }),
                Err(TryLockError::Error(error)) => return Err(error).with_context(fault),
                Err(TryLockError::WouldBlock) if reported => tokio::time::sleep(LOCK_POLL).await,
                Err(TryLockError::WouldBlock) => {
                    tracing::info!(lock = %name.display(), "waiting for another instance to end");
                    reported = true;
                }
            }
        }
    }

    pub(crate) fn recall(&self) -> Memory {
        let path = self.path.join(MEMORY);
        if !path.exists() {
            return Memory::default();
        }
        let memory = file::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
        memory.unwrap_or_else(|error| {
            tracing::warn!(path = %path.display(), %error, "starting without the remembered state");
            Memory::default()
        })
    }

    pub(crate) fn remember(&self, memory: &Memory) -> anyhow::Result<()> {
        file::write_json(&self.path.join(MEMORY), memory).map(drop)
    }
}
